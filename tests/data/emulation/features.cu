// Each kernel takes [rows, 64] values, a block of 64 threads a row. Its test has the same result in PyTorch.

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <limits>

#define KERNEL(NAME) extern "C" __global__ void __launch_bounds__(64) NAME(const float* __restrict__ x, float* y)
#define AT (blockIdx.x * 64 + threadIdx.x)

KERNEL(shuffles) {
    float value = x[AT];
    y[AT] = __shfl_up_sync(~0u, value, 3, 8) + 2 * __shfl_down_sync(~0u, value, 5, 16) +
            4 * __shfl_xor_sync(~0u, value, 9) + 8 * float(__shfl_sync(~0u, double(value), 6, 4));
}

KERNEL(votes) {
    bool high = x[AT] > 0.5f;
    unsigned group = __ballot_sync(~0u, high);
    int count = __popc(group) + 100 * __syncthreads_count(high) + __any_sync(~0u, high) + __all_sync(~0u, high);
    if (high) count += __reduce_add_sync(group, 2);
    y[AT] = count + __popc(__match_any_sync(~0u, int(high)));
}

KERNEL(atomics) {
    __shared__ struct { float sum; int top; } all;
    if (threadIdx.x == 0) all = {0.f, 0};
    __syncthreads();
    atomicAdd(&all.sum, fabsf(x[AT]));
    for (int seen = 0, wanted = __float_as_int(fabsf(x[AT])); seen < wanted;) seen = atomicCAS(&all.top, seen, wanted);
    __syncthreads();
    y[AT] = all.sum + __int_as_float(all.top);
}

template <class T, int SIDE> __device__ T transposed(T value) {
    extern __shared__ __align__(16) unsigned char bytes[];
    auto tile = reinterpret_cast<T(*)[SIDE + 1]>(bytes);
    tile[threadIdx.x / SIDE][threadIdx.x % SIDE] = value;
    __syncthreads();
    return tile[threadIdx.x % SIDE][threadIdx.x / SIDE];
}

KERNEL(dynamic_shared) { y[AT] = transposed<float, 8>(x[AT]); }

KERNEL(vectors) {
    if (threadIdx.x >= 16) return;
    float4 four = __ldg(reinterpret_cast<const float4*>(x + blockIdx.x * 64) + threadIdx.x);
    float local[4] = {four.w, four.z, four.y, four.x};
    __stcs(reinterpret_cast<float4*>(y + blockIdx.x * 64) + threadIdx.x,
           make_float4(local[0], local[1], local[2], local[3]));
}

KERNEL(halves) {
    __half2 pair = __floats2half2_rn(x[AT], 0.25f);
    __nv_bfloat16 other = __float2bfloat16(x[AT]);
    pair = __hmax2(pair, __lowhigh2highlow(pair));
    y[AT] = __low2float(__hneg2(pair)) + __bfloat162float(__habs(other));
}

typedef long long int64_t;
constexpr float gamma = 1.f;
// extern arrays of shared memory may be declared here too
extern __shared__ float outer[], same[];

KERNEL(declarations) {
    __shared__ alignas(16) half narrow[64];
    narrow[threadIdx.x] = __hadd(__float2half(x[AT]), CUDART_ZERO_FP16);
    outer[threadIdx.x] = x[AT];
    __syncthreads();
    y[AT] = gamma * __half2float(narrow[63 - threadIdx.x]) + same[(threadIdx.x + 1) % 64];
}

__constant__ float kFactors[2] = {0.5f, 2.f};

KERNEL(mathematics) {
    float value = std::clamp(x[AT], -3.f, 3.f);
    value = __hiloint2double(__double2hiint(value), __double2loint(value)) * __hiloint2double(0x3ff00000, -1 << 31) /
            (1 + 0x1p-21);
    y[AT] = kFactors[1] * erff(value) + rsqrtf(1 + value * value) + __fdividef(tanhf(value), 4.f) +
            __saturatef(value) + std::exp(min(value, 1.f)) + __logf(4 + value);
}
