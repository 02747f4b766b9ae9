// Dropout's mask, as runtime/dropout.py defines it. `state` is the tensor that philox_state() gave the launcher.
#pragma once

namespace kiln {

class Dropout {
  public:
    // `p` is the chance that an element is dropped. `draw` numbers the reference's dropouts within a call, from 0.
    __device__ Dropout(const int64_t* state, float p, int draw = 0)
        : seed_(state[0]), offset_(state[1] + draw), threshold_(unsigned(rintf(p * 65536.f))) {}

    // Bit j is set if the element at row-major index 8 * group + j is kept. It costs one Philox4x32-10.
    __device__ unsigned keep8(int64_t group) const {
        unsigned c0 = unsigned(group), c1 = unsigned(group >> 32), c2 = unsigned(offset_), c3 = unsigned(offset_ >> 32);
        unsigned k0 = unsigned(seed_), k1 = unsigned(seed_ >> 32);
#pragma unroll
        for (int round = 0; round < 10; ++round) {
            unsigned long long first = 0xD2511F53ull * c0, second = 0xCD9E8D57ull * c2;
            c0 = unsigned(second >> 32) ^ c1 ^ k0, c1 = unsigned(second);
            c2 = unsigned(first >> 32) ^ c3 ^ k1, c3 = unsigned(first);
            k0 += 0x9E3779B9u, k1 += 0xBB67AE85u;
        }
        return pair(c0) | pair(c1) << 2 | pair(c2) << 4 | pair(c3) << 6;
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
