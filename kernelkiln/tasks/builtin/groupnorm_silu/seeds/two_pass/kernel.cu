// One block a group, which is read twice: for its mean and variance, and to write the result. Sums are
// taken about the group's first value, so that a large mean does not cancel the variance.

#include <cuda_bf16.h>

// One load or store. WIDTH is 8 where sizes and addresses allow it, and 1 elsewhere.
template <int WIDTH>
struct alignas(2 * WIDTH) Pack {
    __nv_bfloat16 at[WIDTH];
};

__device__ float warp_sum(float value) {
    for (int step = 16; step; step /= 2) value += __shfl_xor_sync(~0u, value, step);
    return value;
}

// Every thread gets the total. Each call needs `warps` of its own.
__device__ float block_sum(float value, float* warps) {
    int lane = threadIdx.x % 32;
    value = warp_sum(value);
    if (lane == 0) warps[threadIdx.x / 32] = value;
    __syncthreads();
    return warp_sum(lane < blockDim.x / 32 ? warps[lane] : 0.f);
}

// PLANE is the packs in one channel, and `channels` those in one group.
template <int WIDTH, int PLANE>
__global__ void groupnorm_silu(const __nv_bfloat16* __restrict__ x, const __nv_bfloat16* __restrict__ gain,
                               const __nv_bfloat16* __restrict__ bias, __nv_bfloat16* __restrict__ y, int groups,
                               int channels, float epsilon) {
    __shared__ float warps[2][32];
    int packs = channels * PLANE;
    auto in = reinterpret_cast<const Pack<WIDTH>*>(x) + int64_t(blockIdx.x) * packs;
    auto out = reinterpret_cast<Pack<WIDTH>*>(y) + int64_t(blockIdx.x) * packs;
    float origin = in[0].at[0], sum = 0.f, squares = 0.f;
#pragma unroll 4
    for (int i = threadIdx.x; i < packs; i += blockDim.x) {
        Pack<WIDTH> pack = in[i];
        for (int j = 0; j < WIDTH; ++j) {
            float value = float(pack.at[j]) - origin;
            sum += value;
            squares += value * value;
        }
    }
    float offset = block_sum(sum, warps[0]) / (packs * WIDTH), mean = origin + offset;
    float variance = block_sum(squares, warps[1]) / (packs * WIDTH) - offset * offset;
    float scale = rsqrtf(fmaxf(variance, 0.f) + epsilon);
#pragma unroll 4
    for (int i = threadIdx.x; i < packs; i += blockDim.x) {
        Pack<WIDTH> pack = in[i];
        int channel = blockIdx.x % groups * channels + i / PLANE;
        float factor = scale * float(gain[channel]), shift = bias[channel];
        for (int j = 0; j < WIDTH; ++j) {
            float value = (float(pack.at[j]) - mean) * factor + shift;
            pack.at[j] = __float2bfloat16(__fdividef(value, 1.f + __expf(-value)));
        }
        out[i] = pack;
    }
}
