// These kernels run before and after a timed call, and mark its start and end in the trace.

// Flushes L2 by reading, which leaves clean lines. Writing would leave the next kernel to write them back.
extern "C" __global__ void kernelkiln_flush(uint4* zeros, int64_t count) {
    unsigned seen = 0;
    for (int64_t i = int64_t(blockIdx.x) * blockDim.x + threadIdx.x; i < count; i += int64_t(gridDim.x) * blockDim.x) {
        uint4 value = zeros[i];
        seen |= value.x | value.y | value.z | value.w;
    }
    if (seen) zeros[0].x = 0;  // never true, but keeps the loads
}

extern "C" __global__ void kernelkiln_spin(uint64_t nanoseconds) {
    uint64_t began, now;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(began));
    do {
        asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
    } while (now - began < nanoseconds);
}

extern "C" __global__ void kernelkiln_join() {}

extern "C" __global__ void kernelkiln_close() {}
