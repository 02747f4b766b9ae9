// Barriers in shared memory (mbarrier), and a pipeline of them.
// Architectures: 9.0 and newer.
#pragma once

#include <kernelkiln_shared.h>

#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ < 900
#error "kernelkiln_barrier.h needs compute capability 9.0"
#endif

namespace kiln {

/// Lets TMA and tensor cores see this thread's earlier writes to shared memory. Call it in each writer, before the
/// barrier.
KILN_INLINE void fence_async() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

/// It lies in shared memory. A phase ends when all its arrivals, and all the bytes that were expected, have come.
struct Barrier {
    /// One thread calls it. Then __syncthreads(), or cluster_sync() if other blocks will signal it.
    KILN_INLINE void init(int arrivals) {
        asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(this)), "r"(arrivals) : "memory");
        asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
    }

    ///
    KILN_INLINE void arrive() {
        asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(this)) : "memory");
    }

    /// Arrives at this barrier in the cluster's block `rank`. It frees a buffer, and publishes no writes.
    KILN_INLINE void arrive_at(int rank) {
        asm volatile("{ .reg .b32 other; mapa.shared::cluster.u32 other, %0, %1; "
                     "mbarrier.arrive.shared::cluster.b64 _, [other]; }" ::"r"(shared_address(this)), "r"(rank)
                     : "memory");
    }

    /// Arrives, and has the phase also wait for `bytes` of bulk or TMA loads.
    KILN_INLINE void arrive_expecting(unsigned bytes) {
        asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(this)), "r"(bytes)
                     : "memory");
    }

    /// Waits until phase number `phase`, from 0, has ended. Only its parity counts, so never fall two phases behind.
    KILN_INLINE void wait(unsigned phase) {
        wait_until([address = shared_address(this), parity = phase & 1] {
            unsigned is_done;
            asm volatile("{ .reg .pred done; mbarrier.try_wait.parity.shared::cta.b64 done, [%1], %2; "
                         "selp.u32 %0, 1, 0, done; }"
                         : "=r"(is_done) : "r"(address), "r"(parity) : "memory");
            return is_done != 0;
        });
    }

    unsigned long long state;
};

/// The barriers of a ring of buffers, in shared memory. Producer and consumers each count `step` from 0, over all
/// tiles, and use the buffer `step % STAGES`.
template <int STAGES> struct Pipeline {
    /// As Barrier::init. A buffer is free after `releases` calls of release.
    KILN_INLINE void init(int releases) {
        for (int stage = 0; stage < STAGES; ++stage) full[stage].init(1), empty[stage].init(releases);
    }

    /// One thread waits for a free buffer. It gets the barrier to give to its loads, which must total `bytes`.
    KILN_INLINE Barrier& acquire(unsigned step, unsigned bytes) {
        empty[step % STAGES].wait(step / STAGES + 1);  // a new barrier counts the phase before its first as ended
        full[step % STAGES].arrive_expecting(bytes);
        return full[step % STAGES];
    }

    /// Each reading thread waits for the buffer's data.
    KILN_INLINE void wait(unsigned step) { full[step % STAGES].wait(step / STAGES); }

    /// Each thread that loaded from the buffer calls it afterwards. If only tensor cores read it, lane 0 of each warp
    /// will do.
    KILN_INLINE void release(unsigned step) { empty[step % STAGES].arrive(); }

    /// Releases to the block `rank`, as every block that multicasts into the buffer needs. End with cluster_sync().
    KILN_INLINE void release_at(unsigned step, int rank) { empty[step % STAGES].arrive_at(rank); }

    Barrier full[STAGES], empty[STAGES];
};

}  // namespace kiln
