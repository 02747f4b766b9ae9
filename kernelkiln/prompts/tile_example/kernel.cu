#include <cuda_tile.h>

namespace ct = cuda::tiles;

template <int WIDTH>
__tile_global__ void scale(const float* __restrict__ x, float* __restrict__ y, float factor, int64_t count) {
    auto at = int64_t(ct::bid().x) * WIDTH + ct::iota<ct::tile<int64_t, ct::shape<WIDTH>>>();
    ct::store_masked(y + at, factor * ct::load_masked(x + at, at < count, 0.f), at < count);
}
