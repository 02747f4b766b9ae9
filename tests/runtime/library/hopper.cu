// Kernels for the headers that need compute capability 9.0.
#include <kernelkiln_cluster.h>
#include <kernelkiln_tma.h>
#include <kernelkiln_wgmma.h>

using namespace kiln;

struct Staged {
    int words[1024];
    Barrier loaded;
};

KILN_INLINE Staged& expecting(unsigned bytes) {
    Staged& staged = dynamic_shared<Staged>();
    if (threadIdx.x == 0) staged.loaded.init(1), staged.loaded.arrive_expecting(bytes);
    __syncthreads();
    return staged;
}

__global__ void bulk_increment(const int* x, int* out) {
    Staged& staged = expecting(4 * blockDim.x);
    if (threadIdx.x == 0) bulk_prefetch(x, 4 * blockDim.x), bulk_load(staged.words, x, 4 * blockDim.x, staged.loaded);
    staged.loaded.wait(0);
    staged.words[threadIdx.x] += 1;
    fence_async();
    __syncthreads();
    if (threadIdx.x == 0) bulk_store(out, staged.words, 4 * blockDim.x), store_commit(), store_wait<0>();
}

// Loads the box at AT, writes it out through `swizzled`, and stores it at AT in another tensor.
template <int SWIZZLE, int... AT>
__global__ void move_box(const __grid_constant__ CUtensorMap from, const __grid_constant__ CUtensorMap to, int* box) {
    Staged& staged = expecting(4 * blockDim.x);
    if (threadIdx.x == 0) tma_load(staged.words, from, staged.loaded, AT...);
    staged.loaded.wait(0);
    if constexpr (SWIZZLE) box[threadIdx.x] = staged.words[swizzled<SWIZZLE>(4 * threadIdx.x) / 4];
    else box[threadIdx.x] = staged.words[threadIdx.x];
    if (threadIdx.x == 0) tma_store(to, staged.words, AT...), store_commit(), store_wait<0>();
}

// Each of a cluster's two blocks loads half of every row of 64 for both, and each adds up all rows.
__global__ void multicast_rows(const __grid_constant__ CUtensorMap x, int* sums, int rows) {
    struct Ring {
        int words[3][64];
        Pipeline<3> pipeline;
    };
    Ring& ring = dynamic_shared<Ring>();
    const int rank = cluster_rank();
    if (threadIdx.x == 0) ring.pipeline.init(4);
    cluster_sync();
    int sum = 0;
    for (int step = 0; step < rows; ++step) {
        if (threadIdx.x == 64) {
            tma_multicast(&ring.words[step % 3][32 * rank], x, ring.pipeline.acquire(step, 256), 3, 32 * rank, step);
        } else if (threadIdx.x < 64) {
            ring.pipeline.wait(step);
            sum += ring.words[step % 3][threadIdx.x];
            __syncwarp();
            if (threadIdx.x % 32 < 2) ring.pipeline.release_at(step, threadIdx.x % 32);
        }
    }
    if (threadIdx.x < 64) sums[64 * blockIdx.x + threadIdx.x] = sum;
    cluster_sync();
}

__global__ void reduce_cluster(const float* x, float* out) {
    const int i = blockIdx.x * blockDim.x + threadIdx.x;
    out[2 * i] = cluster_reduce(x[i], Sum{});
    out[2 * i + 1] = cluster_reduce(x[i], Max{});
}

enum Layout { K_MAJOR, MN_MAJOR, REGISTERS };

// Copies a row-major [rows][K] to shared memory, in the layout that k_major or mn_major describes.
template <int SWIZZLE, Layout LAYOUT, class T> KILN_INLINE void stage(char* tile, const T* x, int rows) {
    constexpr int K = SWIZZLE / sizeof(T);
    for (int i = threadIdx.x; i < rows * K; i += 128) {
        const int row = i / K, place = LAYOUT == MN_MAJOR ? (row / K * K + i % K) * K + row % K : i;
        *reinterpret_cast<T*>(tile + swizzled<SWIZZLE>(place * sizeof(T))) = x[i];
    }
}

template <int SWIZZLE, Layout LAYOUT> KILN_INLINE auto operand(const char* tile, int k) {
    if constexpr (LAYOUT == MN_MAJOR) return mn_major<SWIZZLE>(tile, k, SWIZZLE * SWIZZLE / 2);
    else return k_major<SWIZZLE>(tile, k);
}

template <int COUNT> KILN_INLINE void write_sums(const float (&d)[COUNT], float* out) {
    const int warp = threadIdx.x / 32 % 4, lane = threadIdx.x % 32;
#pragma unroll
    for (int i = 0; i < COUNT; ++i) {
        out[(16 * warp + lane / 4 + 8 * (i / 2 % 2)) * 2 * COUNT + 8 * (i / 4) + 2 * (lane % 4) + i % 2] = d[i];
    }
}

struct Tiles {
    char a[64 * 128], b[256 * 128];
};

// out (64xN) = a (64xK) times b (NxK) transposed, where a row of K takes SWIZZLE bytes.
template <class T, int N, int SWIZZLE, Layout A, Layout B> __global__ void product(const T* a, const T* b, float* out) {
    Tiles& tiles = dynamic_shared<Tiles>();
    stage<SWIZZLE, A>(tiles.a, a, 64), stage<SWIZZLE, B>(tiles.b, b, N);
    fence_async();
    __syncthreads();
    float d[N / 2];
    unsigned fragments[SWIZZLE / 32][4];
#pragma unroll
    for (int i = 0; i < SWIZZLE / 8; ++i) {
        const int row = threadIdx.x / 32 * 16 + threadIdx.x % 32 / 4 + 8 * (i % 2);
        fragments[i / 4][i % 4] = reinterpret_cast<const unsigned*>(a)[row * SWIZZLE / 4 + i / 2 * 4 + threadIdx.x % 4];
    }
    wgmma_fence(fragments);
#pragma unroll
    for (int k = 0; k < SWIZZLE / 32; ++k) {
        if constexpr (A == REGISTERS) wgmma<T>(d, fragments[k], operand<SWIZZLE, B>(tiles.b, k), k > 0);
        else wgmma<T>(d, operand<SWIZZLE, A>(tiles.a, k), operand<SWIZZLE, B>(tiles.b, k), k > 0);
    }
    wgmma_commit();
    wgmma_wait<0>(d, fragments);
    write_sums(d, out);
}

// Adds up (a times b transposed) times b, as attention chains its products. With 160 sums and their fragments, it needs
// more registers than the block starts with.
__global__ void __launch_bounds__(384, 1) chained(const __half* a, const __half* b, float* out, int rounds) {
    Tiles& tiles = dynamic_shared<Tiles>();
    __shared__ Barrier staged;
    if (threadIdx.x == 0) staged.init(128);
    __syncthreads();
    if (warp_index() < 4) {
        lower_registers<40>();
        stage<128, K_MAJOR>(tiles.a, a, 64), stage<128, K_MAJOR>(tiles.b, b, 256);
        fence_async();
        staged.arrive();
    } else {
        raise_registers<232>();
        float scores[128], d[32] = {};
        unsigned weights[16][4];
        for (int round = 0; round < rounds; ++round) {
            staged.wait(0);
            wgmma_fence();
#pragma unroll
            for (int k = 0; k < 4; ++k) wgmma<__half>(scores, k_major(tiles.a, k), k_major(tiles.b, k), k > 0);
            wgmma_commit();
            wgmma_wait<0>(scores);
#pragma unroll
            for (int i = 0; i < 64; ++i) weights[i / 4][i % 4] = pack2<__half>(scores[2 * i], scores[2 * i + 1]);
            wgmma_fence(d, weights);
#pragma unroll
            for (int k = 0; k < 16; ++k) wgmma<__half>(d, weights[k], mn_major(tiles.b, k));
            wgmma_commit();
            wgmma_wait<0>(d, weights);
        }
        write_sums(d, out + (threadIdx.x / 128 - 1) * 64 * 64);
    }
}
