// Work across blocks and kernels. Each `counter` is an int32 of its own in kernels.workspace(count). A launch leaves it
// ready for the next one, also in a CUDA graph. Blocks have one dimension.
// Architectures: all.
#pragma once

#include <kernelkiln_reduce.h>

namespace kiln {

/// The {row, column} of number `index` among rows x columns tiles. They go down `group` rows at a time, so that the
/// tiles in flight share their operands in L2. A persistent block takes blockIdx.x, and then every gridDim.x-th.
KILN_INLINE int2 grouped_tile(int index, int rows, int columns, int group) {
    const int first = index / (group * columns) * group, within = index - first * columns;
    const int height = min(group, rows - first);
    return {first + within % height, within / height};
}

/// For tiles of uneven cost. A block starts with tile blockIdx.x, and one of its threads calls this once after each
/// tile, until it gives `tiles` or more.
KILN_INLINE int next_tile(int* counter, int tiles) {
    return gridDim.x + atomicInc(reinterpret_cast<unsigned*>(counter), tiles - 1);
}

/// Whether this block is the last of `blocks` to call it, with all its threads. It can then read what the others wrote
/// before their calls, by __ldcg, as in adding up a split k.
KILN_INLINE bool is_last_block(int* counter, int blocks) {
    __threadfence();
    __syncthreads();
    bool is_last = false;
    if (threadIdx.x == 0) is_last = atomicInc(reinterpret_cast<unsigned*>(counter), blocks - 1) == blocks - 1;
    __threadfence();
    return __syncthreads_or(is_last);
}

/// Reduces over all threads of a grid of one dimension. Only the last block gets true, with the result in `value`.
/// `partials` has room for a T from each block.
template <class T, class Combine> KILN_INLINE bool grid_reduce(T& value, Combine combine, T* partials, int* counter) {
    value = block_reduce(value, combine);
    if (threadIdx.x == 0) partials[blockIdx.x] = value;
    if (!is_last_block(counter, gridDim.x)) return false;
    struct Partial {
        T value;
        int exists;
    };
    const auto both = [&](Partial a, Partial b) {
        return !b.exists ? a : !a.exists ? b : Partial{combine(a.value, b.value), true};
    };
    Partial own = {value, false};
    for (unsigned block = threadIdx.x; block < gridDim.x; block += blockDim.x) {
        unsigned words[sizeof(T) / 4];
        for (int i = 0; i < sizeof(T) / 4; ++i) words[i] = __ldcg(reinterpret_cast<unsigned*>(partials + block) + i);
        memcpy(&value, words, sizeof(T));
        own = both(own, {value, true});
    }
    value = block_reduce(own, both).value;
    return true;
}

/// __syncthreads() for a grid of one dimension that was launched with `cooperative=True`. Read others' writes by
/// __ldcg.
KILN_INLINE void grid_sync(int* counter) {
    __syncthreads();
    if (threadIdx.x == 0) {
        // The blocks' shares add up to 2^31, so the top bit flips with the last one and the other bits are 0 again.
        unsigned* const word = reinterpret_cast<unsigned*>(counter);
        __threadfence();
        const unsigned before = atomicAdd(word, blockIdx.x ? 1 : (1u << 31) - (gridDim.x - 1));
        wait_until([&] { return (*static_cast<volatile unsigned*>(word) ^ before) >> 31; });
        __threadfence();
    }
    __syncthreads();
}

/// In a kernel launched with `dependent=True`, each thread calls it before it reads or writes any tensor, weights
/// aside. It waits until the kernel ahead in the stream has ended.
KILN_INLINE void wait_for_previous_kernel() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

/// Lets a dependent kernel start, once every block of this one has called it or ended. It publishes no writes.
KILN_INLINE void let_next_kernel_start() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

}  // namespace kiln
