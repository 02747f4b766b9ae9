// Dropout's mask, as runtime/dropout.py defines it. `state` is the tensor that philox_state() gave the launcher.
#pragma once

#include <kernelkiln_philox.h>

namespace kiln {

class Dropout {
  public:
    // `p` is the chance that an element is dropped. `draw` numbers the reference's dropouts within a call, from 0.
    __device__ Dropout(const int64_t* state, float p, int draw = 0)
        : seed_(state[0]), offset_(state[1] + draw), threshold_(unsigned(rintf(p * 65536.f))) {}

    // Bit j is set if the element at row-major index 8 * group + j is kept. It costs one Philox4x32-10.
    __device__ unsigned keep8(int64_t group) const {
        const uint4 words = philox(seed_, offset_, group);
        return pair(words.x) | pair(words.y) << 2 | pair(words.z) << 4 | pair(words.w) << 6;
    }

    // Whether the element at this row-major index is kept.
    __device__ bool keep(int64_t index) const { return keep8(index >> 3) >> (index & 7) & 1; }

  private:
    __device__ unsigned pair(unsigned word) const {
        return unsigned((word & 0xFFFF) >= threshold_) | unsigned((word >> 16) >= threshold_) << 1;
    }

    int64_t seed_, offset_;
    unsigned threshold_;
};

}  // namespace kiln
