// Defines half and bfloat16, and their pairs. Each operation is done in float and rounded once.
#pragma once

#include <kernelkiln_half_constants.h>

#define KILN_OPERATOR(T, SIGN)                                                              \
    friend T operator SIGN(T a, T b) { return kiln::each([](float x, float y) { return x SIGN y; }, a, b); } \
    friend T& operator SIGN##=(T& a, T b) { return a = a SIGN b; }
#define KILN_OPERATORS(T)                                                                   \
    KILN_OPERATOR(T, +) KILN_OPERATOR(T, -) KILN_OPERATOR(T, *) KILN_OPERATOR(T, /)         \
    friend T operator-(T a) { return kiln::each([](float x) { return -x; }, a); }

namespace kiln {

template <class T> concept Pair = requires(T pair) { pair.y.__x; };
template <class T> concept Half = requires(T half) { half.__x; };
template <class T> concept Halves = Half<T> || Pair<T>;

template <class Function, class T, class... Others> T each(Function function, T first, Others... others) {
    if constexpr (Pair<T>) return T(each(function, first.x, others.x...), each(function, first.y, others.y...));
    else return T(function(float(first), float(others)...));
}

}  // namespace kiln

#define KILN_HALF(T, NAME, BFLOAT)                                                          \
    struct T##_raw { unsigned short x; };                                                   \
    struct T {                                                                              \
        unsigned short __x;                                                                 \
        T() = default;                                                                      \
        constexpr T(T##_raw raw) : __x(raw.x) {}                                            \
        template <kiln::Number N> T(N value) : __x(kiln::narrow(value, BFLOAT)) {}          \
        operator float() const { return kiln::widen(__x, BFLOAT); }                         \
        operator T##_raw() const { return {__x}; }                                          \
        KILN_OPERATORS(T)                                                                   \
    };                                                                                      \
    struct alignas(4) T##2_raw { unsigned short x, y; };                                    \
    struct alignas(4) T##2 {                                                                \
        T x, y;                                                                             \
        T##2() = default;                                                                   \
        T##2(T x, T y) : x(x), y(y) {}                                                      \
        T##2(T##2_raw raw) : x(T##_raw{raw.x}), y(T##_raw{raw.y}) {}                        \
        operator T##2_raw() const { return {x.__x, y.__x}; }                                \
        friend bool operator==(T##2 a, T##2 b) { return a.x == b.x && a.y == b.y; }         \
        KILN_OPERATORS(T##2)                                                                \
    };                                                                                      \
    inline T __float2##NAME(float x) { return x; }                                          \
    inline T __float2##NAME##_rn(float x) { return x; }                                     \
    inline T __double2##NAME(double x) { return x; }                                        \
    inline T __int2##NAME##_rn(int x) { return x; }                                         \
    inline T __uint2##NAME##_rn(unsigned x) { return x; }                                   \
    inline float __##NAME##2float(T x) { return x; }                                        \
    inline int __##NAME##2int_rn(T x) { return __float2int_rn(x); }                         \
    inline int __##NAME##2int_rz(T x) { return __float2int_rz(x); }                         \
    inline unsigned short __##NAME##_as_ushort(T x) { return x.__x; }                       \
    inline short __##NAME##_as_short(T x) { return x.__x; }                                 \
    inline T __ushort_as_##NAME(unsigned short bits) { return T##_raw{bits}; }              \
    inline T __short_as_##NAME(short bits) { return __ushort_as_##NAME(bits); }             \
    inline T##2 make_##NAME##2(T x, T y) { return {x, y}; }                                 \
    inline T##2 __halves2##NAME##2(T x, T y) { return {x, y}; }                             \
    inline T##2 __##NAME##2##NAME##2(T x) { return {x, x}; }                                \
    inline T##2 __float2##NAME##2_rn(float x) { return {x, x}; }                            \
    inline T##2 __floats2##NAME##2_rn(float x, float y) { return {x, y}; }                  \
    inline T##2 __float22##NAME##2_rn(float2 pair) { return {pair.x, pair.y}; }             \
    inline float2 __##NAME##22float2(T##2 pair) { return {pair.x, pair.y}; }                \
    inline T __low2##NAME(T##2 pair) { return pair.x; }                                     \
    inline T __high2##NAME(T##2 pair) { return pair.y; }                                    \
    inline T##2 __low2##NAME##2(T##2 pair) { return {pair.x, pair.x}; }                     \
    inline T##2 __high2##NAME##2(T##2 pair) { return {pair.y, pair.y}; }                    \
    inline T##2 __lows2##NAME##2(T##2 a, T##2 b) { return {a.x, b.x}; }                     \
    inline T##2 __highs2##NAME##2(T##2 a, T##2 b) { return {a.y, b.y}; }
KILN_HALF(__half, half, false)
KILN_HALF(__nv_bfloat16, bfloat16, true)
typedef __half half, __nv_half;
typedef __half2 half2, __nv_half2;
typedef __nv_bfloat16 nv_bfloat16;
typedef __nv_bfloat162 nv_bfloat162;

template <kiln::Pair T> float __low2float(T pair) { return pair.x; }
template <kiln::Pair T> float __high2float(T pair) { return pair.y; }
template <kiln::Pair T> T __lowhigh2highlow(T pair) { return {pair.y, pair.x}; }

// Defines an element-wise function. RESULT is an expression in x, y and z, for as many arguments as it takes.
#define KILN_EACH(NAME, RESULT)                                                             \
    template <kiln::Halves T, class... Others> T NAME(T first, Others... others) {          \
        return kiln::each([](float x, float y = 0, float z = 0) { return RESULT; }, first, T(others)...); \
    }
#define KILN_INTRINSIC(NAME, SUFFIX, RESULT) \
    KILN_EACH(__h##NAME##SUFFIX, RESULT) KILN_EACH(__h##NAME##2##SUFFIX, RESULT)
#define KILN_ARITHMETIC(NAME, RESULT) \
    KILN_INTRINSIC(NAME, , RESULT) KILN_INTRINSIC(NAME, _rn, RESULT) KILN_INTRINSIC(NAME, _sat, __saturatef(RESULT))
KILN_ARITHMETIC(add, x + y) KILN_ARITHMETIC(sub, x - y) KILN_ARITHMETIC(mul, x * y) KILN_ARITHMETIC(fma, fmaf(x, y, z))
KILN_INTRINSIC(fma, _relu, fmaxf(fmaf(x, y, z), 0)) KILN_INTRINSIC(neg, , -x) KILN_INTRINSIC(abs, , fabsf(x))
KILN_INTRINSIC(min, , fminf(x, y)) KILN_INTRINSIC(max, , fmaxf(x, y)) KILN_EACH(__hdiv, x / y) KILN_EACH(__h2div, x / y)
KILN_INTRINSIC(min, _nan, x != x || y != y ? NAN : fminf(x, y))
KILN_INTRINSIC(max, _nan, x != x || y != y ? NAN : fmaxf(x, y))

#define KILN_FUNCTION(NAME, RESULT) KILN_EACH(h##NAME, RESULT) KILN_EACH(h2##NAME, RESULT)
KILN_FUNCTION(exp, expf(x)) KILN_FUNCTION(exp2, exp2f(x)) KILN_FUNCTION(exp10, exp10f(x))
KILN_FUNCTION(log, logf(x)) KILN_FUNCTION(log2, log2f(x)) KILN_FUNCTION(log10, log10f(x))
KILN_FUNCTION(sin, sinf(x)) KILN_FUNCTION(cos, cosf(x)) KILN_FUNCTION(tanh, tanhf(x))
KILN_FUNCTION(tanh_approx, tanhf(x))
KILN_FUNCTION(sqrt, sqrtf(x)) KILN_FUNCTION(rsqrt, rsqrtf(x)) KILN_FUNCTION(rcp, 1 / x)
KILN_FUNCTION(floor, floorf(x)) KILN_FUNCTION(ceil, ceilf(x)) KILN_FUNCTION(trunc, truncf(x))
KILN_FUNCTION(rint, rintf(x))

#define KILN_COMPARISON(NAME, SIGN)                                                                       \
    template <kiln::Half T> bool __h##NAME(T a, kiln::Same<T> b) { return float(a) SIGN float(b); }       \
    template <kiln::Pair T> bool __hb##NAME##2(T a, T b) { return __h##NAME(a.x, b.x) && __h##NAME(a.y, b.y); } \
    KILN_EACH(__h##NAME##2, x SIGN y)
KILN_COMPARISON(eq, ==) KILN_COMPARISON(lt, <) KILN_COMPARISON(le, <=) KILN_COMPARISON(gt, >) KILN_COMPARISON(ge, >=)
template <kiln::Half T> bool __hne(T a, kiln::Same<T> b) { return __hlt(a, b) || __hgt(a, b); }
template <kiln::Half T> bool __hisnan(T x) { return isnan(float(x)); }
template <kiln::Half T> int __hisinf(T x) { return __builtin_isinf_sign(float(x)); }
