// Asynchronous copies to shared memory, by each thread (cp.async).
// Architectures: 8.0 and newer.
#pragma once

#include <kernelkiln_shared.h>

#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ < 800
#error "kernelkiln_copy.h needs compute capability 8.0"
#endif

namespace kiln {

/// Starts a copy of BYTES (4, 8 or 16), aligned to that. Unless `is_valid` it reads nothing, and writes zeros.
template <int BYTES = 16> KILN_INLINE void copy_async(void* shared, const void* global, bool is_valid = true) {
    const unsigned to = shared_address(shared), read = is_valid ? BYTES : 0;
    if constexpr (BYTES == 16) {
        asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(global), "r"(read) : "memory");
    } else {
        asm volatile("cp.async.ca.shared.global [%0], [%1], %2, %3;" ::"r"(to), "l"(global), "n"(BYTES), "r"(read)
                     : "memory");
    }
}

/// Closes a group of this thread's copies.
KILN_INLINE void copy_commit() { asm volatile("cp.async.commit_group;" ::: "memory"); }

/// Waits for all but this thread's newest PENDING groups. Other threads see the data only after a barrier.
template <int PENDING> KILN_INLINE void copy_wait() {
    asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
}

}  // namespace kiln
