// One warp for each output feature and ROWS rows of x. A lane takes eight weights at a time, and uses no tensor cores.

#include <cuda_bf16.h>

struct alignas(16) Pack {
    __nv_bfloat16 at[8];
};

template <int ROWS>
__global__ void int4_linear(const Pack* __restrict__ x, const uchar4* __restrict__ qweight,
                            const __nv_bfloat16* __restrict__ scales, const __nv_bfloat16* __restrict__ zeros,
                            __nv_bfloat16* __restrict__ y, int rows, int features, int packs, int groups) {
    int lane = threadIdx.x % 32, first_row = blockIdx.y * ROWS;
    int64_t feature = blockIdx.x * (blockDim.x / 32) + threadIdx.x / 32;
    if (feature >= features) return;
    float sums[ROWS] = {};
    for (int i = lane; i < packs; i += 32) {
        uchar4 four = qweight[feature * packs + i];
        int bytes[4] = {four.x, four.y, four.z, four.w};
        int64_t group = feature * groups + i / (packs / groups);
        float scale = scales[group], zero = zeros[group], weights[8];
        for (int j = 0; j < 8; ++j) weights[j] = ((j % 2 ? bytes[j / 2] & 15 : bytes[j / 2] >> 4) - 8) * scale + zero;
        for (int row = 0; row < ROWS; ++row) {
            Pack pack = x[int64_t(min(first_row + row, rows - 1)) * packs + i];
            for (int j = 0; j < 8; ++j) sums[row] += weights[j] * float(pack.at[j]);
        }
    }
    for (int row = 0; row < ROWS; ++row) {
        for (int step = 16; step; step /= 2) sums[row] += __shfl_xor_sync(~0u, sums[row], step);
        if (lane == 0 && first_row + row < rows) y[int64_t(first_row + row) * features + feature] = sums[row];
    }
}
