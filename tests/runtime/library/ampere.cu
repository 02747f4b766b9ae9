// Kernels for the headers that need compute capability 8.0.
#include <kernelkiln_copy.h>
#include <kernelkiln_mma.h>

using namespace kiln;

template <int BYTES> __global__ void copy(const unsigned char* x, unsigned char* out, int valid) {
    __shared__ __align__(16) unsigned char staged[32 * BYTES];
    copy_async<BYTES>(staged + threadIdx.x * BYTES, x + threadIdx.x * BYTES, threadIdx.x < valid);
    copy_commit();
    copy_wait<0>();
    __syncthreads();
    for (int i = threadIdx.x; i < 32 * BYTES; i += 32) out[i] = staged[i];
}

// Multiplies two matrices of 16x16, with the addresses that ldmatrix's comment gives.
template <class T, bool B_IS_K_BY_N> __global__ void product(const T* a, const T* b, float* out) {
    __shared__ __align__(16) T tiles[2][16][16];
    const int lane = threadIdx.x;
    for (int i = lane; i < 256; i += 32) tiles[0][i / 16][i % 16] = a[i], tiles[1][i / 16][i % 16] = b[i];
    __syncthreads();
    unsigned left[4], right[4];
    ldmatrix(left, &tiles[0][lane % 16][lane / 16 * 8]);
    if (B_IS_K_BY_N) ldmatrix<true>(right, &tiles[1][lane % 16][lane / 16 * 8]);
    else ldmatrix(right, &tiles[1][lane / 16 * 8 + lane % 8][lane / 8 % 2 * 8]);
    for (int n = 0; n < 2; ++n) {
        float d[4] = {};
        mma<T>(d, left, right[2 * n], right[2 * n + 1]);
        for (int i = 0; i < 4; ++i) out[(lane / 4 + 8 * (i / 2)) * 16 + 8 * n + 2 * (lane % 4) + i % 2] = d[i];
    }
}
