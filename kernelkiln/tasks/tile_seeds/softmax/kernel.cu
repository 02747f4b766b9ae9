// Softmax over rows in CUDA Tile C++, one block a row, with float32 arithmetic.
// A row that fits one tile is read once. A wider one is read twice in chunks, first for its maximum and sum.
#include <cuda_bf16.h>
#include <cuda_tile.h>

namespace ct = cuda::tiles;
using namespace ct::literals;

using One = ct::tile<float, ct::shape<1>>;
constexpr float kLog2e = 1.4426950408889634f;
constexpr float kLowest = -3.402823466e+38f;

// This block's row, WIDTH columns at a time. ALIGNED promises rows of whole 16-byte vectors, which widens each access.
template <int WIDTH, bool ALIGNED, class T>
struct Row {
    T* start;
    int cols;

    __tile__ Row(T* tensor, int count) : start(tensor), cols(count) {
        if constexpr (ALIGNED) {
            start = ct::assume_aligned<16>(tensor);
            cols = ct::assume_divisible<16 / sizeof(T)>(count);
        }
        start += static_cast<long long>(ct::bid().x) * cols;
    }

    __tile__ auto columns(int chunk) const { return chunk * WIDTH + ct::iota<ct::tile<int, ct::shape<WIDTH>>>(); }

    __tile__ auto load(int chunk, float padding) const {
        auto at = columns(chunk);
        return ct::element_cast<float>(ct::load_masked(start + at, at < cols, T(padding)));
    }

    __tile__ void store(int chunk, ct::tile<float, ct::shape<WIDTH>> values) const {
        auto at = columns(chunk);
        ct::store_masked(start + at, ct::element_cast<T>(values), at < cols);
    }
};

template <class Tile>
__tile__ auto fast_exp(Tile x) {
    return ct::exp2(x * kLog2e, ct::round_subnormals_to_zero_t{});
}

template <class T, int WIDTH, bool ALIGNED>
__tile_global__ void softmax_one_pass(const T* __restrict__ x, T* __restrict__ y, int cols) {
    auto values = Row<WIDTH, ALIGNED, const T>(x, cols).load(0, -INFINITY);
    auto powers = fast_exp(values - ct::reduce_max(values, 0_ic));
    Row<WIDTH, ALIGNED, T>(y, cols).store(0, powers * (1.f / ct::sum(powers, 0_ic)));
}

template <class T, int WIDTH, bool ALIGNED>
__tile_global__ void softmax_online(const T* __restrict__ x, T* __restrict__ y, int cols) {
    Row<WIDTH, ALIGNED, const T> in(x, cols);
    Row<WIDTH, ALIGNED, T> out(y, cols);
    const int chunks = ct::ceildiv(cols, WIDTH);
    // Finite, or a first chunk that is all -inf would give NaN.
    One top = ct::full<One>(kLowest), total = ct::zeros<One>();
    for (int chunk : ct::irange(0, chunks)) {
        auto values = in.load(chunk, -INFINITY);
        One higher = ct::max(top, ct::reduce_max(values, 0_ic));
        total = total * fast_exp(top - higher) + ct::sum(fast_exp(values - higher), 0_ic);
        top = higher;
    }
    One scale = 1.f / total;
    // Last chunk first, since those are the likeliest to be in L2 still.
    for (int step : ct::irange(0, chunks)) {
        const int chunk = chunks - 1 - step;
        out.store(chunk, fast_exp(in.load(chunk, -INFINITY) - top) * scale);
    }
}

// dx = y * (dy - sum(dy * y))
template <class T, int WIDTH, bool ALIGNED>
__tile_global__ void softmax_backward_one_pass(const T* __restrict__ dy, const T* __restrict__ y, T* __restrict__ dx,
                                               int cols) {
    auto gradients = Row<WIDTH, ALIGNED, const T>(dy, cols).load(0, 0.f);
    auto shares = Row<WIDTH, ALIGNED, const T>(y, cols).load(0, 0.f);
    Row<WIDTH, ALIGNED, T>(dx, cols).store(0, shares * (gradients - ct::sum(gradients * shares, 0_ic)));
}

template <class T, int WIDTH, bool ALIGNED>
__tile_global__ void softmax_backward_online(const T* __restrict__ dy, const T* __restrict__ y, T* __restrict__ dx,
                                             int cols) {
    Row<WIDTH, ALIGNED, const T> gradients(dy, cols), shares(y, cols);
    Row<WIDTH, ALIGNED, T> out(dx, cols);
    const int chunks = ct::ceildiv(cols, WIDTH);
    One dot = ct::zeros<One>();
    for (int chunk : ct::irange(0, chunks)) {
        dot = dot + ct::sum(gradients.load(chunk, 0.f) * shares.load(chunk, 0.f), 0_ic);
    }
    for (int step : ct::irange(0, chunks)) {
        const int chunk = chunks - 1 - step;
        out.store(chunk, shares.load(chunk, 0.f) * (gradients.load(chunk, 0.f) - dot));
    }
}
