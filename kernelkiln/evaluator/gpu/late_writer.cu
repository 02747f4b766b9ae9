// Lets a dependent kernel start at once, and only later writes the tensors that it must wait for.

struct Span {
    char* to;
    const char* from;
    int64_t bytes;
};

extern "C" __global__ void kernelkiln_write_late(const Span* spans, int count, uint64_t nanoseconds) {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.launch_dependents;");
#endif
    uint64_t began, now;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(began));
    do {
        asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now)::"memory");
    } while (now - began < nanoseconds);

    const int64_t first = blockIdx.x * blockDim.x + threadIdx.x, step = gridDim.x * blockDim.x;
    for (const Span* span = spans; span < spans + count; ++span) {
        const auto [to, from, bytes] = *span;
        const int64_t words = (uintptr_t(to) | uintptr_t(from)) % 16 ? 0 : bytes / 16;
        for (int64_t i = first; i < words; i += step) reinterpret_cast<uint4*>(to)[i] = reinterpret_cast<const uint4*>(from)[i];
        for (int64_t i = 16 * words + first; i < bytes; i += step) to[i] = from[i];
    }
}
