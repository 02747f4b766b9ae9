// torch sorts the tokens and does the grouped matmuls. These kernels do what lies between and after them, a block a row.

#include <cuda_bf16.h>

using bf16 = __nv_bfloat16;

__global__ void swiglu(const bf16* __restrict__ gate_up, bf16* __restrict__ hidden, int width) {
    int64_t start = int64_t(blockIdx.x) * width;
    for (int i = threadIdx.x; i < width; i += blockDim.x) {
        float gate = gate_up[2 * start + i], up = gate_up[2 * start + width + i];
        hidden[start + i] = __float2bfloat16(gate / (1.f + __expf(-gate)) * up);
    }
}

// `places` says which row of y each of a token's experts gave.
__global__ void combine(const bf16* __restrict__ y, const int64_t* __restrict__ places, const bf16* __restrict__ gates,
                        bf16* __restrict__ out, int width, int top_k) {
    int64_t token = blockIdx.x;
    for (int i = threadIdx.x; i < width; i += blockDim.x) {
        float sum = 0.f;
        for (int64_t j = token * top_k; j < (token + 1) * top_k; ++j) sum += float(gates[j]) * float(y[places[j] * width + i]);
        out[token * width + i] = __float2bfloat16(sum);
    }
}
