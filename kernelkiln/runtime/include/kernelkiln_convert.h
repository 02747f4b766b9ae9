// Conversions of packed values. T is __half or __nv_bfloat16, and the first value lies in the lowest bits.
// Architectures: all.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_fp8.h>
#include <kernelkiln_shared.h>

namespace kiln {

// UNIT_STEP is the number whose last bit is worth 1, so that or-ing a small integer into it adds that integer.
template <class T> struct Pair;
template <> struct Pair<__half> {
    using Type = __half2;
    static constexpr bool IS_HALF = true;
    static constexpr unsigned UNIT_STEP = 0x64006400;  // 1024
};
template <> struct Pair<__nv_bfloat16> {
    using Type = __nv_bfloat162;
    static constexpr bool IS_HALF = false;
    static constexpr unsigned UNIT_STEP = 0x43004300;  // 128
};

/// The same bits as another type of that size, such as a register as a __half2.
template <class To, class From> KILN_INLINE To bits_as(const From& value) {
    static_assert(sizeof(To) == sizeof(From), "the two types differ in size");
    To result;
    memcpy(&result, &value, sizeof(To));
    return result;
}

/// Rounds to nearest.
template <class T> KILN_INLINE unsigned pack2(float first, float second) {
    if constexpr (Pair<T>::IS_HALF) return bits_as<unsigned>(__floats2half2_rn(first, second));
    else return bits_as<unsigned>(__floats2bfloat162_rn(first, second));
}

///
template <class T> KILN_INLINE float2 unpack2(unsigned pair) {
    using Type = typename Pair<T>::Type;
    if constexpr (Pair<T>::IS_HALF) return __half22float2(bits_as<Type>(pair));
    else return {__uint_as_float(pair << 16), __uint_as_float(pair & 0xffff0000)};
}

/// Gives eight unsigned 4-bit values less ZERO, exactly. `pairs[i]` holds values i and i + 4, so pack weights to suit.
template <class T, int ZERO = 8> KILN_INLINE void unpack_int4(unsigned (&pairs)[4], unsigned word) {
    static_assert(0 <= ZERO && ZERO < 16, "the zero point is a 4-bit value");
    using Type = typename Pair<T>::Type;
    const Type offset = bits_as<Type>(Pair<T>::UNIT_STEP | ZERO * 0x10001u);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
        pairs[i] = bits_as<unsigned>(__hsub2(bits_as<Type>(word >> 4 * i & 0x000f000f | Pair<T>::UNIT_STEP), offset));
    }
}

/// Rounds to float8_e4m3fn. It saturates at 448, where torch's cast may give NaN.
KILN_INLINE unsigned pack4_e4m3(float4 values) { return __nv_fp8x4_e4m3(values).__x; }

/// Gives four float8_e4m3fn values as two pairs of T, exactly.
template <class T> KILN_INLINE void unpack_e4m3(unsigned (&pairs)[2], unsigned word) {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
        const __half2 halves = __nv_cvt_fp8x2_to_halfraw2(__nv_fp8x2_storage_t(word >> 16 * i), __NV_E4M3);
        pairs[i] = Pair<T>::IS_HALF ? bits_as<unsigned>(halves) : pack2<T>(__low2float(halves), __high2float(halves));
    }
}

}  // namespace kiln
