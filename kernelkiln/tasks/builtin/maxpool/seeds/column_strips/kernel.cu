// A thread computes ROWS outputs down one column, and windows share the row between them. Coordinates
// are clamped to the image in place of padding: a value that is seen twice changes no maximum.

// Unlike fmaxf it keeps a NaN, as PyTorch does.
__device__ float larger(float a, float b) { return a > b || a != a ? a : b; }

template <int HEIGHT, int WIDTH, int ROWS>
__global__ void maxpool(const float* __restrict__ x, float* __restrict__ y, unsigned strips) {
    constexpr int OUT_HEIGHT = (HEIGHT + 1) / 2, OUT_WIDTH = (WIDTH + 1) / 2, BANDS = (OUT_HEIGHT + ROWS - 1) / ROWS;
    unsigned strip = blockIdx.x * blockDim.x + threadIdx.x;
    if (strip >= strips) return;
    int col = strip % OUT_WIDTH, top = strip / OUT_WIDTH % BANDS * ROWS;
    int64_t plane = strip / (OUT_WIDTH * BANDS);
    x += plane * HEIGHT * WIDTH;
    y += plane * OUT_HEIGHT * OUT_WIDTH;
    int left = max(2 * col - 1, 0), right = min(2 * col + 1, WIDTH - 1);
    float across[2 * ROWS + 1];
#pragma unroll
    for (int i = 0; i <= 2 * ROWS; ++i) {
        const float* row = x + min(max(2 * top - 1 + i, 0), HEIGHT - 1) * WIDTH;
        across[i] = larger(larger(row[left], row[2 * col]), row[right]);
    }
#pragma unroll
    for (int i = 0; i < ROWS; ++i)
        if (top + i < OUT_HEIGHT)
            y[(top + i) * OUT_WIDTH + col] = larger(larger(across[2 * i], across[2 * i + 1]), across[2 * i + 2]);
}
