// Reductions. T is a number, or a struct of whole words. `combine` is commutative, and the order is the same in each
// run.
// Architectures: all.
#pragma once

#include <kernelkiln_shared.h>

namespace kiln {

/// Sum{}, Max{} and Min{} are such functions. Max and Min keep a NaN, as PyTorch does.
struct Sum {
    template <class T> KILN_INLINE T operator()(T a, T b) const { return a + b; }
};
struct Max {
    template <class T> KILN_INLINE T operator()(T a, T b) const { return a > b || a != a ? a : b; }
};
struct Min {
    template <class T> KILN_INLINE T operator()(T a, T b) const { return a < b || a != a ? a : b; }
};

template <class T> KILN_INLINE T shuffled_xor(T value, int distance) {
    static_assert(sizeof(T) % 4 == 0, "reduce 16-bit values as float");
    unsigned words[sizeof(T) / 4];
    memcpy(words, &value, sizeof(T));
#pragma unroll
    for (unsigned& word : words) word = __shfl_xor_sync(0xffffffff, word, distance);
    memcpy(&value, words, sizeof(T));
    return value;
}

/// Gives each lane the result of its group of LANES neighbours, a power of two. All 32 lanes call it.
template <int LANES = 32, class T, class Combine> KILN_INLINE T warp_reduce(T value, Combine combine) {
#pragma unroll
    for (int distance = LANES / 2; distance; distance /= 2) value = combine(value, shuffled_xor(value, distance));
    return value;
}

/// Gives every thread the block's result. All call it, and the block has one dimension and whole warps.
template <class T, class Combine> KILN_INLINE T block_reduce(T value, Combine combine) {
    __shared__ T of_warp[32];
    const unsigned lane = threadIdx.x % 32, warps = blockDim.x / 32;
    value = warp_reduce(value, combine);
    if (lane == 0) of_warp[threadIdx.x / 32] = value;
    __syncthreads();
    value = of_warp[min(lane, warps - 1)];
    __syncthreads();  // or a later call could overwrite what a slower warp has yet to read
#pragma unroll
    for (unsigned distance = 1; distance < 32; distance *= 2) {
        // A lane without a warp of its own takes its partner's value, so that no neutral element is needed.
        const T other = shuffled_xor(value, distance);
        const bool has_own = (lane & -distance) < warps, has_other = ((lane ^ distance) & -distance) < warps;
        value = has_own && has_other ? combine(value, other) : has_own ? value : other;
    }
    return value;
}

}  // namespace kiln
