// Attention with an online softmax, on mma.sync. A block takes 64 queries of one head, 16 for each warp, and goes through
// the keys 64 at a time. Nothing overlaps within a block, so several blocks share an SM.

#include <kernelkiln_convert.h>
#include <kernelkiln_copy.h>
#include <kernelkiln_mma.h>
#include <kernelkiln_reduce.h>

using namespace kiln;
using bf16 = __nv_bfloat16;

constexpr int HEAD = 128, TILE = 64, THREADS = 128;
// The padding puts the eight rows of an ldmatrix in different banks.
using Tile = bf16[TILE][HEAD + 8];

// Rows past the last token become zeros.
__device__ void load(Tile& tile, const bf16* head, int first, int tokens) {
    for (int i = threadIdx.x; i < TILE * HEAD / 8; i += THREADS) {
        const int row = i / (HEAD / 8), column = i % (HEAD / 8) * 8;
        copy_async(&tile[row][column], head + min(first + row, tokens - 1) * HEAD + column, first + row < tokens);
    }
    copy_commit();
}

__global__ void __launch_bounds__(THREADS) causal_attention(const bf16* q, const bf16* k, const bf16* v, bf16* out,
                                                            int tokens, int group) {
    __shared__ alignas(16) Tile keys, values;
    const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
    const int first = (gridDim.y - 1 - blockIdx.y) * TILE, own_row = first + 16 * warp + lane / 4;
    const int64_t head = int64_t(blockIdx.x) * tokens * HEAD, kv_head = int64_t(blockIdx.x / group) * tokens * HEAD;

    unsigned queries[HEAD / 16][4], b[4];
    load(keys, q + head, first, tokens);
    copy_wait<0>();
    __syncthreads();
#pragma unroll
    for (int d = 0; d < HEAD / 16; ++d) ldmatrix(queries[d], &keys[16 * warp + lane % 16][16 * d + lane / 16 * 8]);

    // Not -INFINITY: a row whose scores are all -inf would then subtract infinities.
    float top[2] = {-FLT_MAX, -FLT_MAX}, sum[2] = {}, result[HEAD / 8][4] = {};
    for (int start = 0; start <= first; start += TILE) {
        __syncthreads();
        load(keys, k + kv_head, start, tokens);
        load(values, v + kv_head, start, tokens);
        copy_wait<0>();
        __syncthreads();

        float scores[TILE / 8][4] = {};
#pragma unroll
        for (int d = 0; d < HEAD / 16; ++d) {
#pragma unroll
            for (int n = 0; n < TILE / 16; ++n) {
                ldmatrix(b, &keys[16 * n + lane / 16 * 8 + lane % 8][16 * d + lane / 8 % 2 * 8]);
                mma<bf16>(scores[2 * n], queries[d], b[0], b[1]);
                mma<bf16>(scores[2 * n + 1], queries[d], b[2], b[3]);
            }
        }
#pragma unroll
        for (int half = 0; half < 2; ++half) {
            float new_top = top[half];
#pragma unroll
            for (int i = 0; i < TILE / 4; ++i) {
                float& score = scores[i / 2][2 * half + i % 2];
                if (start + i / 2 * 8 + lane % 4 * 2 + i % 2 > own_row + 8 * half) score = -INFINITY;
                new_top = fmaxf(new_top, score);
            }
            new_top = warp_reduce<4>(new_top, Max{});
            const float kept = __expf((top[half] - new_top) * rsqrtf(HEAD));
            top[half] = new_top, sum[half] *= kept;
#pragma unroll
            for (int i = 0; i < TILE / 4; ++i) {
                float& score = scores[i / 2][2 * half + i % 2];
                sum[half] += score = __expf((score - new_top) * rsqrtf(HEAD));
            }
#pragma unroll
            for (int i = 0; i < HEAD / 4; ++i) result[i / 2][2 * half + i % 2] *= kept;
        }
#pragma unroll
        for (int n = 0; n < TILE / 16; ++n) {
            const float *left = scores[2 * n], *right = scores[2 * n + 1];
            const unsigned p[4] = {pack2<bf16>(left[0], left[1]), pack2<bf16>(left[2], left[3]),
                                   pack2<bf16>(right[0], right[1]), pack2<bf16>(right[2], right[3])};
#pragma unroll
            for (int d = 0; d < HEAD / 16; ++d) {
                ldmatrix<true>(b, &values[16 * n + lane % 16][16 * d + lane / 16 * 8]);
                mma<bf16>(result[2 * d], p, b[0], b[1]);
                mma<bf16>(result[2 * d + 1], p, b[2], b[3]);
            }
        }
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
        // As in PyTorch, a row whose scores are all -inf gives zeros.
        const float total = warp_reduce<4>(sum[half], Sum{}), scale = total == 0.f ? 1.f : 1.f / total;
        if (own_row + 8 * half >= tokens) continue;
        unsigned* row = reinterpret_cast<unsigned*>(out + head + (own_row + 8 * half) * HEAD) + lane % 4;
#pragma unroll
        for (int d = 0; d < HEAD / 8; ++d) {
            row[4 * d] = pack2<bf16>(scale * result[d][2 * half], scale * result[d][2 * half + 1]);
        }
    }
}
