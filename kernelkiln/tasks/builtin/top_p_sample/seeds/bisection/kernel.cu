// One block a row, with no sort. A bisection over a probability's bits finds where the sorted running sum passes a
// target: first top_p, and then the draw's share of what that keeps. Tokens that tie go in the order of their indices.

__device__ float block_reduce(float value, bool is_max) {
    __shared__ float parts[32];
    for (int round = 0; round < 2; ++round) {
        for (int step = 16; step; step /= 2) {
            float other = __shfl_xor_sync(~0u, value, step);
            value = is_max ? fmaxf(value, other) : value + other;
        }
        if (round) break;
        __syncthreads();
        if (threadIdx.x % 32 == 0) parts[threadIdx.x / 32] = value;
        __syncthreads();
        value = threadIdx.x % 32 < blockDim.x / 32 ? parts[threadIdx.x % 32] : is_max ? -INFINITY : 0.f;
    }
    return value;
}

// The sum of the weights that are at least `least`.
__device__ float mass_from(const float* weights, int count, float least) {
    float sum = 0.f;
    for (int i = threadIdx.x; i < count; i += blockDim.x) sum += weights[i] >= least ? weights[i] : 0.f;
    return block_reduce(sum, false);
}

// The token at which the running sum reaches a target: the `rank`-th, from 1, of those with this weight.
struct Crossing {
    float weight, mass_above, rank;
};

__device__ Crossing find(const float* weights, int count, float target) {
    unsigned bits = 0;
    for (unsigned bit = 1u << 29; bit; bit /= 2) {  // no weight is above 1
        if (mass_from(weights, count, __uint_as_float(bits | bit)) >= fmaxf(target, FLT_MIN)) bits |= bit;
    }
    float weight = __uint_as_float(bits), above = mass_from(weights, count, __uint_as_float(bits + 1));
    return {weight, above, fmaxf(1.f, ceilf((target - above) / weight))};
}

__global__ void top_p_sample(const float* __restrict__ logits, const float* __restrict__ uniforms, float* weights,
                             int64_t* __restrict__ tokens, int count, float top_p) {
    logits += int64_t(blockIdx.x) * count, weights += int64_t(blockIdx.x) * count;
    float top = -INFINITY;
    for (int i = threadIdx.x; i < count; i += blockDim.x) top = fmaxf(top, logits[i]);
    top = block_reduce(top, true);
    // A thread reads back only the weights that it wrote.
    for (int i = threadIdx.x; i < count; i += blockDim.x) weights[i] = expf(logits[i] - top);
    Crossing last = find(weights, count, top_p * mass_from(weights, count, 0.f));
    Crossing drawn = find(weights, count, uniforms[blockIdx.x] * (last.mass_above + last.rank * last.weight));
    // The largest index with fewer than `rank` ties before it and one at it or after. Rounding may give too high a rank.
    auto ties_below = [&](int end) {
        float ties = 0.f;
        for (int i = threadIdx.x; i < min(end, count); i += blockDim.x) ties += weights[i] == drawn.weight;
        return block_reduce(ties, false);
    };
    float rank = fminf(drawn.rank, ties_below(count));
    int token = 0;
    for (int bit = 1 << (31 - __clz(count)); bit; bit /= 2) {
        if (ties_below(token | bit) < rank) token |= bit;
    }
    if (threadIdx.x == 0) tokens[blockIdx.x] = token;
}
