// A warpgroup's tensor-core products. All of its 128 threads, from a multiple of 128, make each call together.
// Architectures: 9.0 only.
#pragma once

#include <kernelkiln_convert.h>
#include <kernelkiln_wgmma_shapes.h>

#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ != 900
#error "kernelkiln_wgmma.h needs compute capability 9.0 exactly"
#endif

namespace kiln {

// A matrix descriptor. Its fields count 16 bytes, and are: the address; from bit 16, the stride between blocks of a
// swizzle's width; from bit 32, that between groups of 8 rows. Bits 62 and 63 name the swizzle.
template <int SWIZZLE, bool TRANSPOSED> struct Operand {
    static_assert(SWIZZLE == 32 || SWIZZLE == 64 || SWIZZLE == 128, "a swizzle is of 32, 64 or 128 bytes");

    KILN_INLINE Operand(const void* tile, int k, unsigned block_bytes) {
        const unsigned address = shared_address(tile) + k * (TRANSPOSED ? 16 * SWIZZLE : 32);
        const uint64_t mode = SWIZZLE == 128 ? 1 : SWIZZLE == 64 ? 2 : 3, high = mode << 30 | 8 * SWIZZLE >> 4;
        bits = high << 32 | (block_bytes >> 4 << 16 | (address & 0x3ffff) >> 4);
    }

    static constexpr bool IS_TRANSPOSED = TRANSPOSED;
    uint64_t bits;
};

/// An operand in shared memory that is [m][k] or [n][k], as a TensorMap with this swizzle loads it: rows of SWIZZLE
/// bytes, aligned to 8 rows. One wgmma takes 32 bytes of each row, and `k` numbers those, below SWIZZLE / 32.
template <int SWIZZLE = 128> KILN_INLINE auto k_major(const void* tile, int k) {
    return Operand<SWIZZLE, false>(tile, k, 16);
}

/// The same for one that is [k][m] or [k][n], such as attention's V, in 16-bit types only. One wgmma takes 16 rows,
/// which `k` numbers. A wider operand is several such tiles, `tile_bytes` apart.
template <int SWIZZLE = 128> KILN_INLINE auto mn_major(const void* tile, int k, unsigned tile_bytes = 16) {
    return Operand<SWIZZLE, true>(tile, k, tile_bytes);
}

template <class T> struct WgmmaTypes;
template <> struct WgmmaTypes<__half> { static constexpr char TYPES[] = "k16.f32.f16.f16"; };
template <> struct WgmmaTypes<__nv_bfloat16> { static constexpr char TYPES[] = "k16.f32.bf16.bf16"; };
template <> struct WgmmaTypes<__nv_fp8_e4m3> { static constexpr char TYPES[] = "k32.f32.e4m3.e4m3"; };
template <> struct WgmmaTypes<float> { static constexpr char TYPES[] = "k8.f32.tf32.tf32"; };

// The tail is the signs of A and B and then, for 16-bit types, whether each operand in shared memory is transposed.
template <class T, bool... TRANSPOSED> struct WgmmaText : WgmmaTypes<T> {
    static_assert(sizeof(T) == 2 || !(TRANSPOSED || ...), "only 16-bit operands can be mn_major");
    static constexpr bool FLAGS[2] = {TRANSPOSED...};
    static constexpr int COUNT = sizeof(T) == 2 ? sizeof...(TRANSPOSED) : 0;
    static constexpr char TAIL[] = {
        '1', ',', '1', COUNT > 0 ? ',' : ' ', COUNT > 0 ? '0' + FLAGS[0] : ' ',
        COUNT > 1 ? ',' : ' ', COUNT > 1 ? '0' + FLAGS[1] : ' ', 0};
};

/// Starts d (64xN) = a (64xK) times b (KxN), plus d if `adds`. N is 2 * COUNT: 8, or a multiple of 16 up to 256. K is
/// 32 bytes of T: __half, __nv_bfloat16, __nv_fp8_e4m3 (whose sums keep only about 14 bits) or float (as TF32). `a` and
/// `b` come from k_major or mn_major. `a` may also be `unsigned[4]`, with the warp's 16 rows laid out as for mma.
/// Warp w has rows 16w to 16w + 15, and d[i] is its
/// row lane / 4 + 8 * (i / 2 % 2), column 8 * (i / 4) + 2 * (lane % 4) + i % 2.
/// So pack2 of d[8j] to d[8j + 7], in order, is the `a` for columns 16j to 16j + 15, and a fragment for stmatrix.
template <class T, int COUNT, class A, class B>
KILN_INLINE void wgmma(float (&d)[COUNT], const A& a, B b, bool adds = true) {
    using Shape = WgmmaShape<2 * COUNT>;
    if constexpr (requires { a.bits; }) {
        Shape::template issue<WgmmaText<T, A::IS_TRANSPOSED, B::IS_TRANSPOSED>>(d, a.bits, b.bits, adds);
    } else {
        Shape::template issue<WgmmaText<T, B::IS_TRANSPOSED>>(d, a, b.bits, adds);
    }
}

// Keeps the compiler from moving reads and writes of these registers across the neighbouring asm statements.
KILN_INLINE void pin(float& value) { asm volatile("" : "+f"(value)::"memory"); }
KILN_INLINE void pin(unsigned& value) { asm volatile("" : "+r"(value)::"memory"); }
template <class T, int COUNT> KILN_INLINE void pin(T (&values)[COUNT]) {
#pragma unroll
    for (int i = 0; i < COUNT; ++i) pin(values[i]);
}

/// Comes before each batch of wgmmas. Name the arrays that they use as `d` or `a` and that other code has written.
template <class... Arrays> KILN_INLINE void wgmma_fence(Arrays&... registers) {
    (pin(registers), ...);
    asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}

/// Closes a batch.
KILN_INLINE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

/// Waits for all but the newest PENDING batches. Until then, leave their `d`, `a` and shared memory alone. Name the
/// arrays that are free after it.
template <int PENDING, class... Arrays> KILN_INLINE void wgmma_wait(Arrays&... registers) {
    asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
    (pin(registers), ...);
}

/// Sets each thread's registers, to a multiple of 8 from 24 to 256, first in its role's branch of one if/else. The
/// block needs __launch_bounds__(threads, 1), and the warpgroups' counts must add up to no more than they began with:
/// 504 for three (40 + 232 + 232), or 512 for four.
template <int COUNT> KILN_INLINE void lower_registers() {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(COUNT));
}

///
template <int COUNT> KILN_INLINE void raise_registers() {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(COUNT));
}

}  // namespace kiln
