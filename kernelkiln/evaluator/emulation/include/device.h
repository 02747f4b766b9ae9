// Defines CUDA's device language for a host compiler. NVRTC has accepted the source, so this need refuse nothing.
#pragma once

#include <float.h>
#include <limits.h>
#include <stdio.h>
#include <string.h>

#include <type_traits>

#include "device_math.h"
#include "machine.h"

#define __CUDACC__ 1
#define __CUDACC_RTC__ 1
#define __global__
#define __device__
#define __host__
#define __constant__
#define __grid_constant__
#define __forceinline__
#define __noinline__
#define __restrict__
#define __launch_bounds__(...)
#define __maxnreg__(...)
#define __builtin_assume(...)
#define __align__(BYTES) __attribute__((aligned(BYTES)))
// All fibers share one thread's storage. No variable is larger than this alignment, so an overrun meets no other.
#define __shared__ thread_local __align__(65536)

#undef assert
#define assert(HOLDS) ((HOLDS) ? void() : kiln::stop(kiln::kTrap, "assert(" #HOLDS ") failed"))
#define __trap() kiln::stop(kiln::kTrap, "__trap() was called")
#define KILN_PTX(...) kiln::stop(kiln::kUnsupported, "inline PTX")
#define __nanosleep(...) kiln::stop(kiln::kUnsupported, "waiting for another block or warp")

typedef unsigned int uint;
typedef unsigned short ushort;
typedef unsigned long ulong;

// ---- Vectors

#define KILN_VECTOR(NAME, T)                                                            \
    struct alignas(2 * sizeof(T)) NAME##2 { T x, y; };                                  \
    struct alignas(sizeof(T) < 4 ? 4 * sizeof(T) : 16) NAME##4 { T x, y, z, w; };       \
    inline NAME##2 make_##NAME##2(T x, T y) { return {x, y}; }                          \
    inline NAME##3 make_##NAME##3(T x, T y, T z) { return {x, y, z}; }                  \
    inline NAME##4 make_##NAME##4(T x, T y, T z, T w) { return {x, y, z, w}; }
#define KILN_VECTORS(NAME, T) struct NAME##3 { T x, y, z; }; KILN_VECTOR(NAME, T)
KILN_VECTOR(uint, unsigned)
KILN_VECTORS(char, signed char) KILN_VECTORS(uchar, unsigned char)
KILN_VECTORS(short, short) KILN_VECTORS(ushort, unsigned short)
KILN_VECTORS(int, int) KILN_VECTORS(long, long) KILN_VECTORS(ulong, unsigned long)
KILN_VECTORS(longlong, long long) KILN_VECTORS(ulonglong, unsigned long long)
KILN_VECTORS(float, float) KILN_VECTORS(double, double)

struct dim3 {
    unsigned x, y, z;
    constexpr dim3(unsigned x = 1, unsigned y = 1, unsigned z = 1) : x(x), y(y), z(z) {}
    constexpr dim3(uint3 sides) : dim3(sides.x, sides.y, sides.z) {}
};
extern const uint3 threadIdx, blockIdx, blockDim, gridDim;
constexpr int warpSize = 32;

namespace kiln {

template <class T> using Same = typename std::remove_cv<T>::type;

// translate() in program.py turns each `extern __shared__` array into a pointer initialised from this.
struct DynamicShared {
    template <class T> operator T*() const { return reinterpret_cast<T*>(dynamic_arena + kDynamicBytes); }
};

template <class T> int64_t to_word(T value) {
    int64_t word = 0;
    __builtin_memcpy(&word, &value, sizeof value);
    return word;
}

template <class T> T shuffle(unsigned mask, T value, int source, int width) {
    int own = lane(), first = own & -width;
    int64_t word = warp(kShuffle, mask, to_word(value), source < 0 || source >= first + width ? own : source);
    __builtin_memcpy(&value, &word, sizeof value);
    return value;
}

template <class T, class Change> Same<T> atomically(T* address, Change change) {
    Same<T> before, after;
    atomic_read((void*)address, &before, sizeof before);
    after = change(before);
    atomic_write((void*)address, &after, sizeof after);
    return before;
}

template <class T> T polled(const T* address) {
    T value = *address;
    poll(address, sizeof value);
    return value;
}

}  // namespace kiln

// ---- Barriers and warps

inline void __syncthreads(int line = __builtin_LINE()) { kiln::barrier(false, line); }
inline int __syncthreads_count(int vote, int line = __builtin_LINE()) { return kiln::barrier(vote, line); }
inline int __syncthreads_or(int vote, int line = __builtin_LINE()) { return kiln::barrier(vote, line) > 0; }
inline int __syncthreads_and(int vote, int line = __builtin_LINE()) { return kiln::barrier(!vote, line) == 0; }
inline void __threadfence() { kiln::fence(); }
inline void __threadfence_block() { kiln::fence(); }
inline void __threadfence_system() { kiln::fence(); }

inline unsigned __ballot_sync(unsigned mask, int vote) { return kiln::warp(kiln::kBallot, mask, vote); }
inline int __any_sync(unsigned mask, int vote) { return __ballot_sync(mask, vote) != 0; }
inline int __all_sync(unsigned mask, int vote) { return __ballot_sync(mask, !vote) == 0; }
inline void __syncwarp(unsigned mask = ~0u) { __ballot_sync(mask, 0); }
inline unsigned __activemask(int line = __builtin_LINE()) { return kiln::warp(kiln::kActive, ~0u, line); }
template <class T> unsigned __match_any_sync(unsigned mask, T value) {
    return kiln::warp(kiln::kMatch, mask, kiln::to_word(value));
}

template <class T> T __shfl_sync(unsigned mask, T value, int source, int width = warpSize) {
    return kiln::shuffle(mask, value, (kiln::lane() & -width) + (source & (width - 1)), width);
}
template <class T> T __shfl_up_sync(unsigned mask, T value, unsigned step, int width = warpSize) {
    return kiln::shuffle(mask, value, (kiln::lane() & (width - 1)) < step % 32 ? -1 : kiln::lane() - step % 32, width);
}
template <class T> T __shfl_down_sync(unsigned mask, T value, unsigned step, int width = warpSize) {
    return kiln::shuffle(mask, value, kiln::lane() + step % 32, width);
}
template <class T> T __shfl_xor_sync(unsigned mask, T value, int bits, int width = warpSize) {
    return kiln::shuffle(mask, value, kiln::lane() ^ (bits & 31), width);
}

#define KILN_REDUCE(NAME, OP) \
    template <class T> auto __reduce_##NAME##_sync(unsigned mask, T value) { \
        return decltype(+value)(kiln::warp(kiln::OP, mask, value)); \
    }
KILN_REDUCE(add, kAdd) KILN_REDUCE(min, kMin) KILN_REDUCE(max, kMax)
KILN_REDUCE(and, kAnd) KILN_REDUCE(or, kOr) KILN_REDUCE(xor, kXor)

// ---- Memory

#define KILN_ATOMIC_AS(NAME, NEW)                                                      \
    template <class T> T NAME(T* address, kiln::Same<T> value) {                       \
        return kiln::atomically(address, [=](T old) { return T(NEW); });               \
    }
#define KILN_ATOMIC(NAME, NEW) \
    KILN_ATOMIC_AS(NAME, NEW) KILN_ATOMIC_AS(NAME##_block, NEW) KILN_ATOMIC_AS(NAME##_system, NEW)
KILN_ATOMIC(atomicAdd, old + value) KILN_ATOMIC(atomicSub, old - value) KILN_ATOMIC(atomicExch, value)
KILN_ATOMIC(atomicMin, min(old, value)) KILN_ATOMIC(atomicMax, max(old, value))
KILN_ATOMIC(atomicAnd, old & value) KILN_ATOMIC(atomicOr, old | value) KILN_ATOMIC(atomicXor, old ^ value)
KILN_ATOMIC(atomicInc, old >= value ? 0 : old + 1) KILN_ATOMIC(atomicDec, old == 0 || old > value ? value : old - 1)
template <class T> T atomicCAS(T* address, kiln::Same<T> expected, kiln::Same<T> value) {
    return kiln::atomically(address, [=](T old) { return old == expected ? value : old; });
}
inline float2 atomicAdd(float2* address, float2 v) {
    return kiln::atomically(address, [=](float2 old) { return float2{old.x + v.x, old.y + v.y}; });
}
inline float4 atomicAdd(float4* address, float4 v) {
    return kiln::atomically(address, [=](float4 old) {
        return float4{old.x + v.x, old.y + v.y, old.z + v.z, old.w + v.w};
    });
}

#define KILN_LOAD(NAME, READ) template <class T> T NAME(const T* address) { return READ; }
KILN_LOAD(__ldg, *address) KILN_LOAD(__ldca, *address) KILN_LOAD(__ldcs, *address) KILN_LOAD(__ldlu, *address)
KILN_LOAD(__ldcg, kiln::polled(address)) KILN_LOAD(__ldcv, kiln::polled(address))
#define KILN_STORE(NAME) template <class T> void NAME(T* address, kiln::Same<T> value) { *address = value; }
KILN_STORE(__stwb) KILN_STORE(__stcg) KILN_STORE(__stcs) KILN_STORE(__stwt)
