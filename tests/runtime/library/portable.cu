// Kernels for the headers that work on every architecture.
#include <kernelkiln_convert.h>
#include <kernelkiln_grid.h>
#include <kernelkiln_philox.h>

using namespace kiln;

template <class T> __global__ void convert(const unsigned* words, const float4* values, unsigned* out) {
    const int i = blockIdx.x * blockDim.x + threadIdx.x;
    unsigned nibbles[4], bytes[2];
    unpack_int4<T>(nibbles, words[i]);
    unpack_e4m3<T>(bytes, words[i]);
    const unsigned packed = pack2<T>(values[i].x, values[i].y);
    const float2 back = unpack2<T>(packed);
    const unsigned all[] = {nibbles[0], nibbles[1], nibbles[2], nibbles[3], bytes[0], bytes[1], packed,
                            bits_as<unsigned>(back.x), bits_as<unsigned>(back.y), pack4_e4m3(values[i])};
    for (int j = 0; j < 10; ++j) out[10 * i + j] = all[j];
}

__global__ void reduce(const float* x, float* out) {
    const int i = blockIdx.x * blockDim.x + threadIdx.x;
    out[4 * i] = warp_reduce<8>(x[i], Sum{});
    out[4 * i + 1] = block_reduce(x[i], Sum{});
    out[4 * i + 2] = block_reduce(x[i], Max{});
    out[4 * i + 3] = block_reduce(double(x[i]), Min{});
}

__global__ void reduce_grid(const float* x, float* partials, int* counter, float* total) {
    float value = x[blockIdx.x * blockDim.x + threadIdx.x];
    if (grid_reduce(value, Sum{}, partials, counter) && threadIdx.x == blockDim.x - 1) atomicAdd(total, value);
}

__global__ void visit_tiles(int* visits, int* counter, int rows, int columns, int group) {
    for (int index = blockIdx.x; index < rows * columns; index = next_tile(counter, rows * columns)) {
        const int2 tile = grouped_tile(index, rows, columns, group);
        atomicAdd(visits + tile.x * columns + tile.y, index + 1);
    }
}

// In each round, every block takes the value of the next one.
__global__ void rotate(int* values, int* counter, int rounds) {
    for (int round = 0; round < rounds; ++round) {
        const int next = __ldcg(values + (blockIdx.x + 1) % gridDim.x);
        grid_sync(counter);
        if (threadIdx.x == blockDim.x - 1) values[blockIdx.x] = next;
        grid_sync(counter);
    }
}

__global__ void hand_over(int* out) {
    int& shared = dynamic_shared<int>();
    if (warp_index() == 0) {
        if (threadIdx.x == 0) shared = 7 + shared_address(&shared) % 1024;
        __syncwarp();
        arrive_warps(1, 64);
    } else {
        sync_warps(1, 64);
        out[threadIdx.x - 32] = shared;
    }
}

__global__ void draw(uint4* out, int64_t seed, int64_t offset, int64_t index) { *out = philox(seed, offset, index); }

__global__ void wait_for(const volatile int* flag) {
    wait_until([&] { return *flag != 0; });
}
