// Shared memory keeps its contents between launches, so this sets what an uninitialised variable will hold.
extern "C" __global__ void kernelkiln_fill_shared(unsigned word, int words) {
    extern __shared__ unsigned memory[];
    for (int i = threadIdx.x; i < words; i += blockDim.x) static_cast<volatile unsigned*>(memory)[i] = word;
}
