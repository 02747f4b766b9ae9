// A thread computes ROWS outputs down one column, so each input that it loads serves three of them.
// A warp's lanes are side by side, and the cache serves their overlap.

template <int HEIGHT, int WIDTH, int ROWS>
__global__ void depthwise_conv(const float* __restrict__ x, const float* __restrict__ filters, float* __restrict__ y,
                               unsigned strips, unsigned channels) {
    constexpr int BANDS = (HEIGHT + ROWS - 1) / ROWS;
    unsigned strip = blockIdx.x * blockDim.x + threadIdx.x;
    if (strip >= strips) return;
    int col = strip % WIDTH, top = strip / WIDTH % BANDS * ROWS;
    unsigned plane = strip / (WIDTH * BANDS);
    x += int64_t(plane) * HEIGHT * WIDTH;
    y += int64_t(plane) * HEIGHT * WIDTH;
    float filter[9], patch[ROWS + 2][3];
#pragma unroll
    for (int i = 0; i < 9; ++i) filter[i] = filters[plane % channels * 9 + i];
#pragma unroll
    for (int i = 0; i < 3 * (ROWS + 2); ++i) {
        int r = top - 1 + i / 3, c = col - 1 + i % 3;
        patch[i / 3][i % 3] = r >= 0 && r < HEIGHT && c >= 0 && c < WIDTH ? x[r * WIDTH + c] : 0.f;
    }
#pragma unroll
    for (int row = 0; row < ROWS; ++row) {
        float sum = 0.f;
#pragma unroll
        for (int i = 0; i < 9; ++i) sum += filter[i] * patch[row + i / 3][i % 3];
        if (top + row < HEIGHT) y[(top + row) * WIDTH + col] = sum;
    }
}
