// cuBLAS does the product with scales of 1, into float32. One block then scales and rounds each row.

#include <cuda_bf16.h>

__global__ void scale_rows_and_columns(const float* __restrict__ product, const float* __restrict__ row_scales,
                                       const float* __restrict__ column_scales, __nv_bfloat16* __restrict__ y, int cols) {
    int64_t start = int64_t(blockIdx.x) * cols;
    for (int col = threadIdx.x; col < cols; col += blockDim.x) {
        y[start + col] = __float2bfloat16(product[start + col] * row_scales[blockIdx.x] * column_scales[col]);
    }
}
