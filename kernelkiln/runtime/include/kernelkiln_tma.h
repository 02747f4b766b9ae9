// Bulk and tensor copies (TMA). One thread issues each.
// Architectures: 9.0 and newer.
#pragma once

#include <cuda.h>
#include <kernelkiln_barrier.h>

namespace kiln {

/// Loads contiguous bytes. Both addresses and `bytes` are multiples of 16.
KILN_INLINE void bulk_load(void* shared, const void* global, unsigned bytes, Barrier& barrier) {
    asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];"
                 ::"r"(shared_address(shared)), "l"(global), "r"(bytes), "r"(shared_address(&barrier)) : "memory");
}

///
KILN_INLINE void bulk_store(void* global, const void* shared, unsigned bytes) {
    asm volatile("cp.async.bulk.global.shared::cta.bulk_group [%0], [%1], %2;"
                 ::"l"(global), "r"(shared_address(shared)), "r"(bytes) : "memory");
}

/// Starts to bring bytes into L2.
KILN_INLINE void bulk_prefetch(const void* global, unsigned bytes) {
    asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(global), "r"(bytes) : "memory");
}

// Operands 0 to 4 are the coordinates, of which the instruction names the first RANK.
#define KILN_TENSOR_COPY(BEFORE, AFTER, ...)                                                                   \
    constexpr int RANK = sizeof...(at);                                                                        \
    static_assert(1 <= RANK && RANK <= 5, "give one coordinate for each of the tensor's 1 to 5 dimensions");   \
    const int index[5] = {int(at)...};                                                                         \
    if constexpr (RANK == 1) KILN_TENSOR_ASM("1d", BEFORE "{%0}" AFTER, __VA_ARGS__);                          \
    if constexpr (RANK == 2) KILN_TENSOR_ASM("2d", BEFORE "{%0, %1}" AFTER, __VA_ARGS__);                      \
    if constexpr (RANK == 3) KILN_TENSOR_ASM("3d", BEFORE "{%0, %1, %2}" AFTER, __VA_ARGS__);                  \
    if constexpr (RANK == 4) KILN_TENSOR_ASM("4d", BEFORE "{%0, %1, %2, %3}" AFTER, __VA_ARGS__);              \
    if constexpr (RANK == 5) KILN_TENSOR_ASM("5d", BEFORE "{%0, %1, %2, %3, %4}" AFTER, __VA_ARGS__)
#define KILN_TENSOR_ASM(RANK, REST, ...)                                                                       \
    asm volatile("cp.async.bulk.tensor." RANK REST                                                             \
                 ::"r"(index[0]), "r"(index[1]), "r"(index[2]), "r"(index[3]), "r"(index[4]), "l"(&map),       \
                 "r"(shared_address(shared)), __VA_ARGS__ : "memory")

/// Loads the box that starts at these element coordinates, innermost first: the reverse of torch's order. What lies
/// outside the tensor is zeros, and the barrier gets the whole box's bytes. `shared` is aligned to 128 bytes, or to 8
/// rows of a swizzle. The innermost coordinate is at a multiple of 16 bytes.
template <class... Int> KILN_INLINE void tma_load(void* shared, const CUtensorMap& map, Barrier& barrier, Int... at) {
    KILN_TENSOR_COPY(".shared::cluster.global.mbarrier::complete_tx::bytes [%6], [%5, ", "], [%7];",
                     "r"(shared_address(&barrier)));
}

/// Loads to the same place, and signals the same barrier, in each block whose bit is set in `ranks`.
template <class... Int>
KILN_INLINE void tma_multicast(void* shared, const CUtensorMap& map, Barrier& barrier, uint16_t ranks, Int... at) {
    KILN_TENSOR_COPY(".shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster [%6], [%5, ",
                     "], [%7], %8;", "r"(shared_address(&barrier)), "h"(ranks));
}

/// Stores the part of a box that lies inside the tensor. No coordinate is negative.
template <class... Int> KILN_INLINE void tma_store(const CUtensorMap& map, const void* shared, Int... at) {
    KILN_TENSOR_COPY(".global.shared::cta.bulk_group [%5, ", "], [%6];", "n"(0));
}

#undef KILN_TENSOR_COPY
#undef KILN_TENSOR_ASM

/// Closes a group of this thread's bulk and TMA stores.
KILN_INLINE void store_commit() { asm volatile("cp.async.bulk.commit_group;" ::: "memory"); }

/// Waits until all but the newest PENDING groups have read their shared memory. Call it before reusing that, or
/// exiting.
template <int PENDING> KILN_INLINE void store_wait() {
    asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(PENDING) : "memory");
}

/// The reverse of ldmatrix, with the same `row` and fragment.
KILN_INLINE void stmatrix(void* row, const unsigned (&fragment)[4]) {
    asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(shared_address(row)),
                 "r"(fragment[0]), "r"(fragment[1]), "r"(fragment[2]), "r"(fragment[3]) : "memory");
}

}  // namespace kiln
