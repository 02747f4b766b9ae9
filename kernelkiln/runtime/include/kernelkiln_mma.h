// One warp's tensor-core products (mma.sync). Below, g is lane / 4 and t is lane % 4.
// Architectures: 8.0 and newer.
#pragma once

#include <kernelkiln_convert.h>

#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ < 800
#error "kernelkiln_mma.h needs compute capability 8.0"
#endif

namespace kiln {

/// Loads four 8x8 matrices of 16-bit values from shared memory. Lanes 8i to 8i + 7 give the 16-byte rows of matrix i,
/// and `fragment[i]` gets its row g, columns 2t and 2t + 1; or with TRANSPOSED, those of its transpose.
/// For A, or a transposed B of [k][n], point at row lane % 16, column lane / 16 * 8.
/// For B of [n][k], point at row lane / 16 * 8 + lane % 8, column lane / 8 % 2 * 8.
/// Either B then has n from 0 to 7 in fragments 0 and 1, and from 8 to 15 in 2 and 3.
template <bool TRANSPOSED = false> KILN_INLINE void ldmatrix(unsigned (&fragment)[4], const void* row) {
#define KILN_LDMATRIX(OPTION)                                                                            \
    asm volatile("ldmatrix.sync.aligned.m8n8.x4" OPTION ".shared.b16 {%0, %1, %2, %3}, [%4];"            \
                 : "=r"(fragment[0]), "=r"(fragment[1]), "=r"(fragment[2]), "=r"(fragment[3])            \
                 : "r"(shared_address(row)) : "memory")
    if constexpr (TRANSPOSED) KILN_LDMATRIX(".trans");
    else KILN_LDMATRIX("");
#undef KILN_LDMATRIX
}

/// d (16x8) += a (16x16) times b (16x8), for T of __half or __nv_bfloat16. Each register holds two neighbours in k.
/// a[i] is row g + 8 * (i % 2), from k = 2t + 8 * (i / 2). b0 and b1 are column g, from k = 2t and k = 2t + 8.
/// d[i] is row g + 8 * (i / 2), column 2t + i % 2.
template <class T> KILN_INLINE void mma(float (&d)[4], const unsigned (&a)[4], unsigned b0, unsigned b1) {
#define KILN_MMA(TYPES)                                                                                  \
    asm volatile("mma.sync.aligned.m16n8k16.row.col.f32" TYPES ".f32 "                                   \
                 "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"                       \
                 : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])                                        \
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))
    if constexpr (Pair<T>::IS_HALF) KILN_MMA(".f16.f16");
    else KILN_MMA(".bf16.bf16");
#undef KILN_MMA
}

}  // namespace kiln
