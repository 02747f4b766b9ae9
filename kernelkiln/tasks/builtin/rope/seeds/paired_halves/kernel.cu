// A thread takes a pack from the first half of a head and its partner from the second, so each value is
// read once. The tables are small, and come from the cache.

#include <cuda_bf16.h>

// One load or store. WIDTH is 8 where sizes and addresses allow it, and 1 elsewhere.
template <int WIDTH>
struct alignas(2 * WIDTH) Pack {
    __nv_bfloat16 at[WIDTH];
};

// HALF is the packs in half a head, and `pairs` the pairs of packs in all.
template <int WIDTH, int HALF>
__global__ void rope(const __nv_bfloat16* __restrict__ x, const __nv_bfloat16* __restrict__ cosines,
                     const __nv_bfloat16* __restrict__ sines, __nv_bfloat16* __restrict__ y, unsigned pairs,
                     unsigned positions) {
    using P = Pack<WIDTH>;
    unsigned pair = blockIdx.x * blockDim.x + threadIdx.x;
    if (pair >= pairs) return;
    unsigned head = pair / HALF, place = pair % HALF;
    unsigned own = head * 2 * HALF + place, angle = head % positions * 2 * HALF + place;
    auto in = reinterpret_cast<const P*>(x) + own;
    auto cos = reinterpret_cast<const P*>(cosines) + angle, sin = reinterpret_cast<const P*>(sines) + angle;
    P a = in[0], b = in[HALF], cos_a = cos[0], cos_b = cos[HALF], sin_a = sin[0], sin_b = sin[HALF];
    for (int j = 0; j < WIDTH; ++j) {
        float first = a.at[j], second = b.at[j];
        a.at[j] = __float2bfloat16(first * float(cos_a.at[j]) - second * float(sin_a.at[j]));
        b.at[j] = __float2bfloat16(second * float(cos_b.at[j]) + first * float(sin_b.at[j]));
    }
    auto out = reinterpret_cast<P*>(y) + own;
    out[0] = a;
    out[HALF] = b;
}
