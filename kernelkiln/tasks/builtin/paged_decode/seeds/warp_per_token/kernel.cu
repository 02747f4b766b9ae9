// One block for each query head of a sequence. Its warps take the tokens in turn, each with an online softmax of its
// own, and merge through shared memory. A lane holds four of the head's 128 values.

#include <cuda_bf16.h>

constexpr int HEAD = 128;

struct alignas(8) Pack {
    __nv_bfloat16 at[4];
};

template <int WARPS>
__global__ void paged_decode(const Pack* __restrict__ q, const Pack* __restrict__ keys, const Pack* __restrict__ values,
                             const int* __restrict__ page_table, const int* __restrict__ lengths,
                             __nv_bfloat16* __restrict__ out, int max_pages, int page_size, int kv_heads) {
    int warp = threadIdx.x / 32, lane = threadIdx.x % 32, sequence = blockIdx.y;
    int kv_head = blockIdx.x / (gridDim.x / kv_heads);
    int64_t row = int64_t(sequence) * gridDim.x + blockIdx.x;
    Pack query = q[32 * row + lane];
    // Not -INFINITY: a warp with no tokens would then subtract infinities.
    float top = -FLT_MAX, sum = 0.f, weighted[4] = {};
    for (int token = warp; token < lengths[sequence]; token += WARPS) {
        int64_t slot = int64_t(page_table[sequence * max_pages + token / page_size]) * page_size + token % page_size;
        Pack key = keys[(slot * kv_heads + kv_head) * 32 + lane], value = values[(slot * kv_heads + kv_head) * 32 + lane];
        float score = 0.f;
        for (int j = 0; j < 4; ++j) score += float(query.at[j]) * float(key.at[j]);
        for (int step = 16; step; step /= 2) score += __shfl_xor_sync(~0u, score, step);
        score *= rsqrtf(HEAD);
        float new_top = fmaxf(top, score), kept = __expf(top - new_top), p = __expf(score - new_top);
        top = new_top, sum = sum * kept + p;
        for (int j = 0; j < 4; ++j) weighted[j] = weighted[j] * kept + p * float(value.at[j]);
    }
    __shared__ float tops[WARPS], sums[WARPS], parts[WARPS][HEAD];
    if (lane == 0) tops[warp] = top, sums[warp] = sum;
    for (int j = 0; j < 4; ++j) parts[warp][4 * lane + j] = weighted[j];
    __syncthreads();
    if (threadIdx.x >= HEAD) return;
    for (int other = 0; other < WARPS; ++other) top = fmaxf(top, tops[other]);
    float total = 0.f, result = 0.f;
    for (int other = 0; other < WARPS; ++other) {
        float kept = __expf(tops[other] - top);
        total += kept * sums[other], result += kept * parts[other][threadIdx.x];
    }
    // As in PyTorch, a row whose scores are all -inf gives zeros.
    out[HEAD * row + threadIdx.x] = __float2bfloat16(total == 0.f ? result : result / total);
}
