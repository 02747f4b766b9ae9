// Launches KILN_KERNEL, converting each argument by the kernel's own signature.

struct KilnValue {
    long long integer;
    double real;
    const void* bytes;
};

template <class T>
static T kiln_argument(const KilnValue& value) {
    if constexpr (std::is_pointer_v<T> || std::is_integral_v<T> || std::is_enum_v<T>) {
        return (T)value.integer;
    } else if constexpr (std::is_floating_point_v<T> || std::is_same_v<T, __half> || std::is_same_v<T, __nv_bfloat16>) {
        return (T)value.real;
    } else {
        T whole;
        memcpy((void*)&whole, value.bytes, sizeof(T));
        return whole;
    }
}

template <class... P>
static cudaError_t kiln_submit(void (*kernel)(P...), const cudaLaunchConfig_t& config, const KilnValue* values) {
    return [&]<size_t... I>(std::index_sequence<I...>) {
        return cudaLaunchKernelEx(&config, kernel, kiln_argument<P>(values[I])...);
    }(std::index_sequence_for<P...>());
}

// `form` is the grid, the block, the cluster, the shared bytes, and whether the launch is cooperative and dependent.
extern "C" const char* kiln_launch(const unsigned* form, cudaStream_t stream, const KilnValue* values) {
    cudaLaunchAttribute attributes[3] = {};
    cudaLaunchConfig_t config = {{form[0], form[1], form[2]}, {form[3], form[4], form[5]}, form[9], stream, attributes, 0};
    if (form[6]) {
        cudaFuncSetAttribute(&KILN_KERNEL, cudaFuncAttributeNonPortableClusterSizeAllowed, 1);
        attributes[config.numAttrs].id = cudaLaunchAttributeClusterDimension;
        attributes[config.numAttrs++].val.clusterDim = {form[6], form[7], form[8]};
    }
    if (form[10]) {
        attributes[config.numAttrs].id = cudaLaunchAttributeCooperative;
        attributes[config.numAttrs++].val.cooperative = 1;
    }
    if (form[11]) {
        attributes[config.numAttrs].id = cudaLaunchAttributeProgrammaticStreamSerialization;
        attributes[config.numAttrs++].val.programmaticStreamSerializationAllowed = 1;
    }
    if (form[9]) cudaFuncSetAttribute(&KILN_KERNEL, cudaFuncAttributeMaxDynamicSharedMemorySize, form[9]);
    cudaError_t error = kiln_submit(&KILN_KERNEL, config, values);
    return error ? cudaGetErrorString(error) : nullptr;
}

extern "C" int kiln_blocks_per_sm(int threads, int shared) {
    int blocks = 0;
    if (shared) cudaFuncSetAttribute(&KILN_KERNEL, cudaFuncAttributeMaxDynamicSharedMemorySize, shared);
    cudaOccupancyMaxActiveBlocksPerMultiprocessor(&blocks, &KILN_KERNEL, threads, shared);
    return blocks;
}
