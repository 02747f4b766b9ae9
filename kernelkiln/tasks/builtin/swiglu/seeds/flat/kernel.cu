// The tensors as flat arrays: a thread takes eight values with one load of each, and the first few
// threads also take those that are left over.

#include <cuda_bf16.h>

struct alignas(16) Pack {
    __nv_bfloat16 at[8];
};

__device__ __nv_bfloat16 gated(float gate, float up) {
    return __float2bfloat16(__fdividef(gate, 1.f + __expf(-gate)) * up);
}

__global__ void swiglu(const __nv_bfloat16* __restrict__ gate, const __nv_bfloat16* __restrict__ up,
                       __nv_bfloat16* __restrict__ y, int64_t packs, int64_t count) {
    int64_t i = int64_t(blockIdx.x) * blockDim.x + threadIdx.x;
    if (i < packs) {
        Pack a = reinterpret_cast<const Pack*>(gate)[i], b = reinterpret_cast<const Pack*>(up)[i];
        for (int j = 0; j < 8; ++j) a.at[j] = gated(a.at[j], b.at[j]);
        reinterpret_cast<Pack*>(y)[i] = a;
    }
    if (int64_t rest = 8 * packs + i; rest < count) y[rest] = gated(gate[rest], up[rest]);
}
