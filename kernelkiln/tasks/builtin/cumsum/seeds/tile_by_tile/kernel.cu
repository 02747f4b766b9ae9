// One block a row, a tile at a time: each thread sums its own values, warps scan those sums by shuffles,
// and the tile's total is carried to the next. The next tile is loaded while this one is scanned.

// One load or store. WIDTH is 4 where sizes and addresses allow it, and 1 elsewhere.
template <int WIDTH>
struct alignas(4 * WIDTH) Pack {
    float at[WIDTH];
};

__device__ float warp_scan(float value) {
    for (int step = 1; step < 32; step *= 2) {
        float earlier = __shfl_up_sync(~0u, value, step);
        if (threadIdx.x % 32 >= step) value += earlier;
    }
    return value;
}

template <int THREADS, int WIDTH>
__global__ void __launch_bounds__(THREADS) cumsum(const float* __restrict__ x, float* __restrict__ y, int packs) {
    using P = Pack<WIDTH>;
    constexpr int WARPS = THREADS / 32;
    // Tiles use the two in turn, so that one barrier a tile is enough.
    __shared__ float totals[2][WARPS];
    auto in = reinterpret_cast<const P*>(x) + int64_t(blockIdx.x) * packs;
    auto out = reinterpret_cast<P*>(y) + int64_t(blockIdx.x) * packs;
    int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
    float carry = 0.f;
    P next = {};
    if (threadIdx.x < packs) next = in[threadIdx.x];
    for (int tile = 0; tile * THREADS < packs; ++tile) {
        int place = tile * THREADS + threadIdx.x;
        P own = next;
        next = {};
        if (place + THREADS < packs) next = in[place + THREADS];
        for (int j = 1; j < WIDTH; ++j) own.at[j] += own.at[j - 1];
        float through_lane = warp_scan(own.at[WIDTH - 1]);
        if (lane == 31) totals[tile % 2][warp] = through_lane;
        __syncthreads();
        float through_warp = warp_scan(lane < WARPS ? totals[tile % 2][lane] : 0.f);
        float earlier_warps = __shfl_sync(~0u, through_warp, max(warp - 1, 0));
        float earlier_lanes = __shfl_up_sync(~0u, through_lane, 1);
        float before = (warp ? earlier_warps : 0.f) + (lane ? earlier_lanes : 0.f);
        for (int j = 0; j < WIDTH; ++j) own.at[j] = carry + (before + own.at[j]);
        if (place < packs) out[place] = own;
        carry += __shfl_sync(~0u, through_warp, WARPS - 1);
    }
}
