// Shared memory and a block's warps.
// Architectures: all.
#pragma once

// A wait gives up once the GPU's clock has ticked this often. A tick is 2^32 ns, or 4.3 s.
#ifndef KILN_WAIT_TICKS
#define KILN_WAIT_TICKS 5
#endif

#define KILN_INLINE __device__ __forceinline__

namespace kiln {

KILN_INLINE unsigned shared_address(const void* pointer) { return unsigned(__cvta_generic_to_shared(pointer)); }

/// Dynamic shared memory as a T, aligned to 1024 bytes. Launch with `shared=sizeof(T) + 1024`.
template <class T> KILN_INLINE T& dynamic_shared() {
    extern __shared__ unsigned char kiln_dynamic_shared[];
    return *reinterpret_cast<T*>(kiln_dynamic_shared + (-shared_address(kiln_dynamic_shared) & 1023));
}

/// Where the byte at `offset` lies in a tile with the hardware's swizzle of BYTES (32, 64 or 128). The tile has rows
/// of BYTES bytes and is aligned to 8 rows. Pieces of 16 bytes stay whole.
template <int BYTES> KILN_INLINE constexpr unsigned swizzled(unsigned offset) {
    static_assert(BYTES == 32 || BYTES == 64 || BYTES == 128, "a swizzle is of 32, 64 or 128 bytes");
    return offset ^ (offset >> 3 & (BYTES - 16));
}

/// threadIdx.x / 32, in a form that the compiler knows to be uniform. The whole warp calls it.
KILN_INLINE int warp_index() { return __shfl_sync(0xffffffff, threadIdx.x / 32, 0); }

/// __syncthreads() for `threads` threads in whole warps, on the hardware barrier `id` (1 to 15).
KILN_INLINE void sync_warps(int id, int threads) {
    asm volatile("bar.sync %0, %1;" ::"r"(id), "r"(threads) : "memory");
}

/// Counts this warp towards a sync_warps of other warps, and does not wait.
KILN_INLINE void arrive_warps(int id, int threads) {
    asm volatile("bar.arrive %0, %1;" ::"r"(id), "r"(threads) : "memory");
}

KILN_INLINE unsigned clock_ticks() {
    unsigned long long nanoseconds;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(nanoseconds));
    return unsigned(nanoseconds >> 32);
}

/// Calls `is_done()` until it gives true, as every wait here does. After about 20 s it ends the kernel, by writing to
/// a null pointer. Use it for your own waits: with __trap(), ptxas ignores a raised count of registers, and spills.
template <class Test> KILN_INLINE void wait_until(Test is_done) {
    if (is_done()) return;
    const unsigned began = clock_ticks();
    while (!is_done()) {
        if (clock_ticks() - began >= KILN_WAIT_TICKS) {
            asm volatile("st.volatile.global.u32 [%0], 0;" ::"l"(0ull));
            return;
        }
    }
}

}  // namespace kiln
