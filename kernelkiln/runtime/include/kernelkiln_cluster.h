// Thread block clusters.
// Architectures: 9.0 and newer.
#pragma once

#include <kernelkiln_reduce.h>

#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ < 900
#error "kernelkiln_cluster.h needs compute capability 9.0"
#endif

namespace kiln {

///
KILN_INLINE int cluster_rank() { return __clusterRelativeBlockRank(); }

/// __syncthreads() for the whole cluster. Call it before the first access to another block, and after the last.
KILN_INLINE void cluster_sync() { asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory"); }

/// The same place in the shared memory of the block `rank`.
template <class T> KILN_INLINE T* in_block(T* shared, int rank) {
    return static_cast<T*>(__cluster_map_shared_rank(shared, rank));
}

/// As block_reduce, over all threads of the cluster.
template <class T, class Combine> KILN_INLINE T cluster_reduce(T value, Combine combine) {
    __shared__ T of_block;
    value = block_reduce(value, combine);
    if (threadIdx.x == 0) of_block = value;
    cluster_sync();
    value = *in_block(&of_block, 0);
    for (unsigned rank = 1; rank < __clusterSizeInBlocks(); ++rank) value = combine(value, *in_block(&of_block, rank));
    cluster_sync();
    return value;
}

}  // namespace kiln
