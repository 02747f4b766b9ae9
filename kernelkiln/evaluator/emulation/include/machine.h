// Declares what device code may ask of the emulated machine. machine.cpp is built without instrumentation.
#pragma once

#include <stddef.h>
#include <stdint.h>

struct uint3 { unsigned x, y, z; };

namespace kiln {

// StopCode in program.py lists these in the same order.
enum Stop {
    kFinished, kOutOfBounds, kMisaligned, kRace, kDivergentBarrier, kDeadlock, kTrap, kSkippedBarrier, kGlobalRace,
    kUndefined, kUnsupported, kOutOfSteps
};
enum WarpOp { kShuffle, kBallot, kMatch, kAdd, kMin, kMax, kAnd, kOr, kXor, kActive };

// Dynamic shared memory is the middle third of this arena, so that an overrun meets nothing else.
constexpr size_t kDynamicBytes = 1 << 19;
extern char dynamic_arena[3 * kDynamicBytes];
constexpr size_t kArgumentBytes = 1 << 16, kMaxArguments = 256;
extern char* arguments[kMaxArguments];

// Waits for the whole block, and returns the number of threads that voted yes.
int barrier(bool vote, int line);
int64_t warp(WarpOp op, unsigned mask, int64_t value, int source_lane = 0);
int lane();
void fence();
void atomic_read(const void* address, void* value, size_t size);
void atomic_write(void* address, const void* value, size_t size);
void poll(const void* address, size_t size);
[[noreturn]] void stop(Stop why, const char* text);

[[gnu::const]] uint16_t narrow(float value, bool bfloat);
[[gnu::const]] float widen(uint16_t bits, bool bfloat);

}  // namespace kiln
