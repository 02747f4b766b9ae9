#include <kernelkiln_grid.h>
#include <kernelkiln_tma.h>
#include <kernelkiln_wgmma.h>

using namespace kiln;
using bf16 = __nv_bfloat16;

template <int N, int STAGES> struct Shared {
    bf16 a[STAGES][128][64], b[STAGES][N][64];
    bf16 out[2][2][64][64];  // two buffers for each multiplying warpgroup
    Pipeline<STAGES> pipeline;
};

// Warpgroup 0 loads. Warpgroups 1 and 2 each multiply 64 rows of a tile of 128 x N.
template <int N, int STAGES>
__global__ void __launch_bounds__(384, 1)
matmul(const __grid_constant__ CUtensorMap a, const __grid_constant__ CUtensorMap b,
       const __grid_constant__ CUtensorMap out, int rows, int columns, int k_tiles) {
    auto& shared = dynamic_shared<Shared<N, STAGES>>();
    if (threadIdx.x == 0) shared.pipeline.init(8);
    __syncthreads();
    const int warp = warp_index(), lane = threadIdx.x % 32;
    unsigned step = 0;
    if (warp < 4) {
        lower_registers<40>();
        for (int index = blockIdx.x; threadIdx.x == 0 && index < rows * columns; index += gridDim.x) {
            const int2 tile = grouped_tile(index, rows, columns, 8);
            for (int k = 0; k < k_tiles; ++k, ++step) {
                Barrier& loaded = shared.pipeline.acquire(step, sizeof(shared.a[0]) + sizeof(shared.b[0]));
                tma_load(shared.a[step % STAGES], a, loaded, 64 * k, 128 * tile.x);
                tma_load(shared.b[step % STAGES], b, loaded, 64 * k, N * tile.y);
            }
        }
    } else {
        raise_registers<232>();
        const int half = warp / 4 - 1;
        const bool stores = threadIdx.x % 128 == 0;
        float sums[N / 2];
        for (int index = blockIdx.x; index < rows * columns; index += gridDim.x) {
            for (int k = 0; k < k_tiles; ++k, ++step) {
                shared.pipeline.wait(step);
                wgmma_fence();
#pragma unroll
                for (int i = 0; i < 4; ++i) {
                    wgmma<bf16>(sums, k_major(shared.a[step % STAGES][64 * half], i),
                                k_major(shared.b[step % STAGES], i), k > 0 || i > 0);
                }
                wgmma_commit();
                wgmma_wait<1>();  // the batch before this one has read its buffer
                if (k > 0 && lane == 0) shared.pipeline.release(step - 1);
            }
            wgmma_wait<0>(sums);
            if (lane == 0) shared.pipeline.release(step - 1);

            const int2 tile = grouped_tile(index, rows, columns, 8);
#pragma unroll
            for (int part = 0; part < N / 64; ++part) {
                char* buffer = reinterpret_cast<char*>(shared.out[half][part % 2]);
                if (stores) store_wait<1>();
                sync_warps(1 + half, 128);
#pragma unroll
                for (int j = 0; j < 4; ++j) {
                    const float* d = sums + 32 * part + 8 * j;
                    const unsigned pairs[4] = {pack2<bf16>(d[0], d[1]), pack2<bf16>(d[2], d[3]),
                                               pack2<bf16>(d[4], d[5]), pack2<bf16>(d[6], d[7])};
                    const int row = warp % 4 * 16 + lane % 16;
                    stmatrix(buffer + swizzled<128>(128 * row + 32 * j + lane / 16 * 16), pairs);
                }
                fence_async();
                sync_warps(1 + half, 128);
                if (stores) {
                    tma_store(out, buffer, N * tile.y + 64 * part, 128 * tile.x + 64 * half);
                    store_commit();
                }
            }
        }
        if (stores) store_wait<0>();
    }
}
