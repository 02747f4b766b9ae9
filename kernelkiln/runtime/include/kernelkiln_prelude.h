// Included before every source: what nvcc declares without being asked, and NVRTC does not.
#pragma once

#include <cuda/std/cfloat>
#include <cuda/std/climits>
#include <cuda/std/cstdint>
#include <kernelkiln_half_constants.h>

typedef unsigned int uint;
typedef unsigned short ushort;
typedef unsigned long ulong;

// Bit casts, because these must work in constant expressions.
#ifndef INFINITY
#define INFINITY __builtin_bit_cast(float, 0x7f800000u)
#endif
#ifndef NAN
#define NAN __builtin_bit_cast(float, 0x7fc00000u)
#endif
#ifndef HUGE_VALF
#define HUGE_VALF INFINITY
#endif
#ifndef HUGE_VAL
#define HUGE_VAL __builtin_bit_cast(double, 0x7ff0000000000000ull)
#endif

// Older libcu++ releases leave these to a host header.
#ifndef FLT_MAX
#define FLT_MAX 3.40282346638528859812e+38f
#define FLT_MIN 1.17549435082228750797e-38f
#define FLT_EPSILON 1.1920928955078125e-7f
#define DBL_MAX 1.79769313486231570815e+308
#define DBL_MIN 2.22507385850720138309e-308
#define DBL_EPSILON 2.22044604925031308085e-16
#endif

#define M_E 2.7182818284590452354
#define M_LOG2E 1.4426950408889634074
#define M_LOG10E 0.43429448190325182765
#define M_LN2 0.69314718055994530942
#define M_LN10 2.30258509299404568402
#define M_PI 3.14159265358979323846
#define M_PI_2 1.57079632679489661923
#define M_PI_4 0.78539816339744830962
#define M_1_PI 0.31830988618379067154
#define M_2_PI 0.63661977236758134308
#define M_2_SQRTPI 1.12837916709551257390
#define M_SQRT2 1.41421356237309504880
#define M_SQRT1_2 0.70710678118654752440

// int64_t is long under nvcc and long long here, so min(int64_t, long) needs overloads of its own.
#define KERNELKILN_MIXED(A, B)                                   \
    __device__ inline A min(A a, B b) { return a < b ? a : b; }  \
    __device__ inline A min(B a, A b) { return a < b ? a : b; }  \
    __device__ inline A max(A a, B b) { return a < b ? b : a; }  \
    __device__ inline A max(B a, A b) { return a < b ? b : a; }
KERNELKILN_MIXED(long long, long)
KERNELKILN_MIXED(unsigned long long, unsigned long)
#undef KERNELKILN_MIXED

// NVRTC declares a few names in std by itself; a qualified lookup falls through to libcu++ for the rest.
namespace std {
using namespace ::cuda::std;
}
