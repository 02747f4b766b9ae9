// Defines CUDA's math functions and intrinsics on the C library's. The fast approximations are exact here.
#pragma once

// libstdc++'s Bessel functions and the like, which device code lacks, would take half of each build's time.
#define _GLIBCXX_BITS_SPECFUN_H
#include <math.h>
#include <stdlib.h>

#include <limits>
#include <type_traits>

namespace kiln {

template <class T> concept Number = std::is_arithmetic_v<T> || std::is_enum_v<T>;

template <class T> T saturate(double value) {
    using Limits = std::numeric_limits<T>;
    return value != value ? 0
        : value <= Limits::min() ? Limits::min() : value >= Limits::max() ? Limits::max() : T(value);
}

}  // namespace kiln

// As on a GPU, a NaN loses to any number.
template <kiln::Number A, kiln::Number B> constexpr auto min(A a, B b) { return b < a || a != a ? +b : +a; }
template <kiln::Number A, kiln::Number B> constexpr auto max(A a, B b) { return b > a || a != a ? +b : +a; }
inline unsigned umin(unsigned a, unsigned b) { return min(a, b); }
inline unsigned umax(unsigned a, unsigned b) { return max(a, b); }
inline long long llmin(long long a, long long b) { return min(a, b); }
inline long long llmax(long long a, long long b) { return max(a, b); }

// The C library has declared these names for itself.
#define gamma kiln_gamma
#define __expf expf
#define __exp10f exp10f
#define __logf logf
#define __log2f log2f
#define __log10f log10f
#define __powf powf
#define __sinf sinf
#define __cosf cosf
#define __tanf tanf
#define __tanhf tanhf
#define __sincosf sincosf

#define KILN_UNARY(NAME, RESULT)                                  \
    inline double NAME(double x) noexcept { return RESULT; }      \
    inline float NAME##f(float x) noexcept { return RESULT; }     \
    inline float NAME(float x) noexcept { return RESULT; }
// Newer C libraries declare rsqrt, sinpi and cospi themselves, so ours are renamed.
#define rsqrt kiln_rsqrt
#define rsqrtf kiln_rsqrtf
#define sinpi kiln_sinpi
#define sinpif kiln_sinpif
#define cospi kiln_cospi
#define cospif kiln_cospif
KILN_UNARY(kiln_rsqrt, 1 / sqrt(x)) KILN_UNARY(kiln_sinpi, sin(M_PI * x)) KILN_UNARY(kiln_cospi, cos(M_PI * x))
KILN_UNARY(rcbrt, 1 / cbrt(x)) KILN_UNARY(normcdf, erfc(-x * M_SQRT1_2) / 2)
inline void sincospif(float x, float* sine, float* cosine) { *sine = sinpif(x), *cosine = cospif(x); }
inline float fdividef(float a, float b) { return a / b; }
inline float __fdividef(float a, float b) { return a / b; }
inline float __saturatef(float x) { return fminf(fmaxf(x, 0), 1); }
inline float __frsqrt_rn(float x) { return rsqrtf(x); }
inline float __fmaf_rn(float a, float b, float c) { return fmaf(a, b, c); }
inline double __fma_rn(double a, double b, double c) { return fma(a, b, c); }

#define KILN_ROUNDED(LETTER, T)                                  \
    inline T __##LETTER##add_rn(T a, T b) { return a + b; }      \
    inline T __##LETTER##sub_rn(T a, T b) { return a - b; }      \
    inline T __##LETTER##mul_rn(T a, T b) { return a * b; }      \
    inline T __##LETTER##div_rn(T a, T b) { return a / b; }      \
    inline T __##LETTER##rcp_rn(T x) { return 1 / x; }           \
    inline T __##LETTER##sqrt_rn(T x) { return sqrt(x); }
KILN_ROUNDED(f, float) KILN_ROUNDED(d, double)

#define KILN_CONVERT(REAL, NAME, T)                                                         \
    inline T __##REAL##2##NAME##_rn(REAL x) { return kiln::saturate<T>(nearbyint(x)); }     \
    inline T __##REAL##2##NAME##_rz(REAL x) { return kiln::saturate<T>(trunc(x)); }         \
    inline T __##REAL##2##NAME##_ru(REAL x) { return kiln::saturate<T>(ceil(x)); }          \
    inline T __##REAL##2##NAME##_rd(REAL x) { return kiln::saturate<T>(floor(x)); }         \
    inline REAL __##NAME##2##REAL##_rn(T x) { return x; }
#define KILN_CONVERTS(NAME, T) KILN_CONVERT(float, NAME, T) KILN_CONVERT(double, NAME, T)
KILN_CONVERTS(int, int) KILN_CONVERTS(uint, unsigned) KILN_CONVERTS(ll, long long)
KILN_CONVERTS(ull, unsigned long long)
inline float __double2float_rn(double x) { return x; }

#define KILN_REINTERPRET(REAL, NAME, T)                                                \
    inline T __##REAL##_as_##NAME(REAL x) { return __builtin_bit_cast(T, x); }         \
    inline REAL __##NAME##_as_##REAL(T x) { return __builtin_bit_cast(REAL, x); }
KILN_REINTERPRET(float, int, int) KILN_REINTERPRET(float, uint, unsigned) KILN_REINTERPRET(double, longlong, long long)
inline int __double2hiint(double x) { return __double_as_longlong(x) >> 32; }
inline int __double2loint(double x) { return __double_as_longlong(x); }
inline double __hiloint2double(int high, int low) {
    return __longlong_as_double((unsigned long long)high << 32 | unsigned(low));
}

inline int __popc(unsigned x) { return __builtin_popcount(x); }
inline int __popcll(unsigned long long x) { return __builtin_popcountll(x); }
inline int __ffs(int x) { return __builtin_ffs(x); }
inline int __ffsll(long long x) { return __builtin_ffsll(x); }
inline int __clz(int x) { return x ? __builtin_clz(x) : 32; }
inline int __clzll(long long x) { return x ? __builtin_clzll(x) : 64; }
inline int __mul24(int a, int b) { return (a << 8 >> 8) * (b << 8 >> 8); }
inline unsigned __umul24(unsigned a, unsigned b) { return (a & 0xFFFFFF) * (b & 0xFFFFFF); }
inline int __mulhi(int a, int b) { return (long long)a * b >> 32; }
inline unsigned __umulhi(unsigned a, unsigned b) { return (unsigned long long)a * b >> 32; }
inline unsigned long long __umul64hi(unsigned long long a, unsigned long long b) {
    return (unsigned __int128)a * b >> 64;
}
inline unsigned __funnelshift_l(unsigned low, unsigned high, unsigned by) {
    return (1ull * high << 32 | low) << by % 32 >> 32;
}
inline unsigned __funnelshift_r(unsigned low, unsigned high, unsigned by) {
    return (1ull * high << 32 | low) >> by % 32;
}

inline unsigned __brev(unsigned x) {
    unsigned reversed = 0;
    for (int bit = 0; bit < 32; ++bit) reversed = reversed << 1 | (x >> bit & 1);
    return reversed;
}

inline unsigned __byte_perm(unsigned low, unsigned high, unsigned selector) {
    unsigned result = 0;
    for (int i = 0; i < 4; ++i) result |= ((1ull * high << 32 | low) >> 8 * (selector >> 4 * i & 7) & 0xFF) << 8 * i;
    return result;
}

template <class T> T __dp4a(T a, T b, T sum) {
    for (int shift = 0; shift < 32; shift += 8) sum += (a << shift >> 24) * (b << shift >> 24);
    return sum;
}
