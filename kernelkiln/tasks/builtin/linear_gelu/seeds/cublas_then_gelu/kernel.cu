// cuBLAS does the product and the bias, which no plain kernel would match. GELU then works in place on
// its result: a thread takes eight values, and the first few also take those that are left over.

#include <cuda_bf16.h>

struct alignas(16) Pack {
    __nv_bfloat16 at[8];
};

__device__ __nv_bfloat16 gelu(float value) {
    return __float2bfloat16(0.5f * value * (1.f + erff(value * 0.70710678f)));
}

__global__ void gelu_in_place(__nv_bfloat16* y, int64_t count) {
    int64_t i = int64_t(blockIdx.x) * blockDim.x + threadIdx.x, packs = count / 8;
    if (i < packs) {
        Pack pack = reinterpret_cast<Pack*>(y)[i];
        for (int j = 0; j < 8; ++j) pack.at[j] = gelu(pack.at[j]);
        reinterpret_cast<Pack*>(y)[i] = pack;
    }
    if (int64_t rest = 8 * packs + i; rest < count) y[rest] = gelu(y[rest]);
}
