// Random numbers.
// Architectures: all.
#pragma once

namespace kiln {

/// Philox4x32-10: four random words for the counter {index, offset}. philox_state() gives a seed and an offset.
__device__ inline uint4 philox(int64_t seed, int64_t offset, int64_t index) {
    unsigned c0 = unsigned(index), c1 = unsigned(index >> 32), c2 = unsigned(offset), c3 = unsigned(offset >> 32);
    unsigned k0 = unsigned(seed), k1 = unsigned(seed >> 32);
#pragma unroll
    for (int round = 0; round < 10; ++round) {
        unsigned long long first = 0xD2511F53ull * c0, second = 0xCD9E8D57ull * c2;
        c0 = unsigned(second >> 32) ^ c1 ^ k0, c1 = unsigned(second);
        c2 = unsigned(first >> 32) ^ c3 ^ k1, c3 = unsigned(first);
        k0 += 0x9E3779B9u, k1 += 0xBB67AE85u;
    }
    return {c0, c1, c2, c3};
}

}  // namespace kiln
