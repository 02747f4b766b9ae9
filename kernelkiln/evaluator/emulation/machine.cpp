// Runs a grid one block at a time, with a fiber for each thread, and checks every access that it makes.
// The kernel is built with -fsanitize=thread and others, whose hooks are defined here in place of their runtimes.

#include <string.h>
#include <sys/mman.h>
#include <ucontext.h>

#include "include/machine.h"

// Device code sees these as constants, which from within one thread they are.
uint3 threadIdx, blockIdx, blockDim, gridDim;
extern "C" void kiln_entry();
extern "C" [[gnu::visibility("hidden")]] char __ehdr_start[], _end[];

namespace kiln {

// program.py mirrors these three structs with ctypes.
struct Region { char* begin; size_t size; bool shared; };
struct Request {
    uint3 grid, block;
    Region* regions;
    int region_count, argument_count;
    char** argument_values;
    size_t* argument_sizes;
    bool reverse;
    unsigned char shared_byte;
    int64_t steps;
};
struct Report {
    Stop why;
    const char* text;
    const void *place, *other_place, *address;
    size_t size;
    bool writes;
    int line, other_line, thread, other_thread;
    uint3 block;
};

alignas(1024) char dynamic_arena[3 * kDynamicBytes];
char* arguments[kMaxArguments];

namespace {

constexpr int kWarp = 32, kMaxThreads = 1024;
// A fiber's stack exceeds a GPU's 512 KB of local memory. The odd part keeps stacks from sharing cache sets.
constexpr size_t kStackBytes = 640 * 1024 + 4288;
// A switch of fibers takes about as long as this many basic blocks.
constexpr int kSwitchSteps = 8;
// No thread runs this many steps without a switch at a small shape, unless its loop is endless.
constexpr int64_t kEndlessSteps = 30'000'000;
constexpr int kMaxPolls = 1000;

enum State : char { kReady, kAtBarrier, kAtWarpOp, kDone };
struct Thread {
    void* context[5];
    uint3 index;
    State state;
    WarpOp op;
    unsigned mask;
    int line, source_lane, polls;
    int64_t value, polled_value;
    const void *place, *polled;
};

struct Access { uint32_t time; int thread; const void* place; };
struct Shadow { Access write, first_read, other_read; };

// A hash table holds the last write to some global addresses: enough to catch threads that all update one value.
struct GlobalWrite { const void* address; Access access; };
constexpr size_t kGlobalWrites = 1 << 12;

Thread threads[kMaxThreads];
GlobalWrite global_writes[kGlobalWrites];
Shadow shadows[kDynamicBytes];
alignas(128) char argument_bytes[kArgumentBytes];
void* scheduler[5];
char* stacks;
int fibers, current, thread_count;
Request* request;
Report *report, *warning;
int votes;
// Whether this launch has used a __threadfence, and so orders global memory by itself.
bool has_fenced;
int64_t steps, steps_at_switch;
// Two accesses are in order if a barrier, or within a warp any collective, came between their times.
uint32_t now = 1, launched_at, block_began_at, block_synced_at, warp_synced_at[kMaxThreads / kWarp];

// swapcontext makes a system call each time, so it only starts a fiber.
[[gnu::noipa, noreturn]] void jump(void** context) { __builtin_longjmp(context, 1); }
[[gnu::noipa]] void switch_to(void** from, void** to) {
    if (!__builtin_setjmp(from)) jump(to);
}

void wait_as(State state) {
    threads[current].state = state;
    switch_to(threads[current].context, scheduler);
}

void fiber() {
    for (;;) {
        wait_as(kDone);
        kiln_entry();
    }
}

[[gnu::noipa]] void start_fiber() {
    static ucontext_t context;
    getcontext(&context);
    context.uc_stack = {stacks + current * kStackBytes, 0, kStackBytes};
    makecontext(&context, fiber, 0);
    if (!__builtin_setjmp(scheduler)) setcontext(&context);
}

Report* note(Report* into, Stop why, const void* place, const char* text = nullptr) {
    *into = {.why = why, .text = text, .place = place, .thread = current, .block = blockIdx};
    return into;
}

[[noreturn]] void fail(Stop why, const void* place, const char* text = nullptr) {
    note(report, why, place, text);
    jump(scheduler);
}

[[noreturn]] void fail_at(Stop why, const void* place, const void* address, size_t size, bool writes,
                          Access other = {}) {
    note(report, why, place);
    report->address = address, report->size = size, report->writes = writes;
    report->other_place = other.place, report->other_thread = other.thread;
    jump(scheduler);
}

bool within(const void* address, const void* begin, size_t size) {
    return size_t((char*)address - (char*)begin) < size;
}
bool on_stack(const void* address) { return within(address, stacks, kMaxThreads * kStackBytes); }
bool is_global_variable(const void* address) {
    return within(address, __ehdr_start, _end - __ehdr_start) && !within(address, dynamic_arena, sizeof dynamic_arena);
}

bool races_with(const Access& earlier) {
    if (earlier.thread == current || earlier.time < block_synced_at) return false;
    return earlier.thread / kWarp != current / kWarp || earlier.time >= warp_synced_at[current / kWarp];
}

// Threads that all store one value and read it back are no race here: only a value passed between threads is.
void check_order(Shadow* shadow, const void* address, size_t size, bool writes, const void* place) {
    Access access = {now, current, place};
    steps -= size / 2;
    for (Shadow* byte = shadow; byte < shadow + size; ++byte) {
        if (writes) {
            if (races_with(byte->first_read)) fail_at(kRace, place, address, size, true, byte->first_read);
            if (races_with(byte->other_read)) fail_at(kRace, place, address, size, true, byte->other_read);
            byte->write = access;
        } else if (races_with(byte->write)) {
            fail_at(kRace, place, address, size, false, byte->write);
        } else if (byte->write.thread != current || byte->write.time < block_synced_at) {
            bool is_first = byte->first_read.time < block_synced_at || byte->first_read.thread == current;
            (is_first ? byte->first_read : byte->other_read) = access;
        }
    }
}

// Checks an access's bounds. Returns its shadow for shared memory, and null for any other.
Shadow* locate(const void* address, size_t size, bool writes, const void* place) {
    if (!request || on_stack(address)) return nullptr;  // there is no request while the library loads
    Shadow* shadow = shadows;
    for (Region* region = request->regions; region < request->regions + request->region_count; ++region) {
        size_t offset = (char*)address - region->begin;
        if (offset < region->size && offset + size <= region->size) return region->shared ? shadow + offset : nullptr;
        if (region->shared) shadow += region->size;
    }
    if (!is_global_variable(address)) fail_at(kOutOfBounds, place, address, size, writes);
    return nullptr;
}

void check_global_order(const void* address, bool writes, const void* place) {
    GlobalWrite& last = global_writes[size_t(address) / 2 % (kGlobalWrites - 1)];
    if (writes) last = {address, {now, current, place}};
    if (writes || last.address != address || last.access.time < launched_at || has_fenced || warning->why) return;
    if (last.access.time < block_began_at || races_with(last.access)) {
        note(warning, kGlobalRace, place);
        warning->address = address, warning->other_place = last.access.place;
    }
}

void touch(const void* address, size_t size, bool writes, const void* place) {
    if (Shadow* shadow = locate(address, size, writes, place)) check_order(shadow, address, size, writes, place);
    else if (request && !on_stack(address) && !is_global_variable(address) && size > 1)  // a byte may be g++'s guard
        check_global_order(address, writes, place);
}

void count_poll(const void* address, size_t size, const void* place) {
    Thread& own = threads[current];
    int64_t value = 0;
    memcpy(&value, address, size < sizeof value ? size : sizeof value);
    own.polls = own.polled == address && own.polled_value == value ? own.polls + 1 : 0;
    own.polled = address, own.polled_value = value;
    if (own.polls > kMaxPolls) fail(kUnsupported, place, "waiting for another block or warp");
}

void touch_volatile(const void* address, size_t size, bool writes, const void* place) {
    if (locate(address, size, writes, place)) fail(kUnsupported, place, "volatile shared memory");
    if (!writes && !on_stack(address)) count_poll(address, size, place);
}

int64_t result_of(const Thread* lanes, unsigned group, const Thread& own) {
    if (own.op == kShuffle)  // a GPU leaves the value of an absent lane undefined
        return group >> own.source_lane & 1 ? lanes[own.source_lane].value : request->reverse ? -1 : 0;
    int64_t result = own.op == kMin || own.op == kMax || own.op == kAnd ? own.value : 0;
    for (int lane = 0; lane < kWarp; ++lane) {
        if (!(group >> lane & 1)) continue;
        int64_t value = lanes[lane].value;
        switch (own.op) {
            case kBallot: result |= int64_t(value != 0) << lane; break;
            case kMatch: case kActive: result |= int64_t(value == own.value) << lane; break;
            case kAdd: result += value; break;
            case kMin: result = value < result ? value : result; break;
            case kMax: result = value > result ? value : result; break;
            case kAnd: result &= value; break;
            case kOr: result |= value; break;
            default: result ^= value;
        }
    }
    return result;
}

void release(Thread* lanes, unsigned group) {
    int64_t results[kWarp];
    for (int lane = 0; lane < kWarp; ++lane)
        if (group >> lane & 1) results[lane] = result_of(lanes, group, lanes[lane]);
    for (int lane = 0; lane < kWarp; ++lane)
        if (group >> lane & 1) lanes[lane].value = results[lane], lanes[lane].state = kReady;
    warp_synced_at[(lanes - threads) / kWarp] = ++now;
}

// Releases one group of lanes that have all arrived. __activemask() comes last, when no other lane can join it.
bool release_some(Thread* lanes, int count) {
    unsigned alive = 0, waiting = 0, asking = 0;
    for (int lane = 0; lane < count; ++lane) {
        alive |= unsigned(lanes[lane].state != kDone) << lane;
        if (lanes[lane].state == kAtWarpOp) (lanes[lane].op == kActive ? asking : waiting) |= 1u << lane;
    }
    for (unsigned left = waiting; left; left &= left - 1) {
        unsigned mask = lanes[__builtin_ctz(left)].mask, group = 0;
        for (int lane = 0; lane < count; ++lane)
            group |= unsigned(waiting >> lane & 1 && lanes[lane].mask == mask) << lane;
        if (group == (mask & alive)) return release(lanes, group), true;
    }
    if (asking) return release(lanes, asking), true;
    if (waiting) {
        current = lanes - threads + __builtin_ctz(waiting);
        unsigned absent = threads[current].mask & alive & ~waiting;
        if (absent) note(report, kDeadlock, threads[current].place)->other_line = lanes[__builtin_ctz(absent)].line;
        else note(report, kUndefined, threads[current].place, "lanes of one warp operation give it different masks");
    }
    return false;
}

int nth(int place, int count) { return request->reverse ? count - 1 - place : place; }

void run_warp(int first) {
    int count = thread_count - first < kWarp ? thread_count - first : kWarp;
    do {
        for (int place = 0; place < count && !report->why; ++place) {
            if (threads[current = first + nth(place, count)].state != kReady) continue;
            threadIdx = threads[current].index;
            steps_at_switch = steps -= kSwitchSteps;
            switch_to(scheduler, threads[current].context);
        }
    } while (!report->why && release_some(threads + first, count));
}

// Releases a barrier. As on a GPU, exited threads do not count, and whole warps meet even at different barriers.
bool pass_barrier() {
    votes = 0;
    int last = -1;
    for (current = 0; current < thread_count; ++current) {
        Thread& own = threads[current];
        if (own.state != kAtBarrier) continue;
        for (int other = current - 1; other <= current + 1; other += 2)
            if (other >= 0 && other < thread_count && other / kWarp == current / kWarp && threads[other].state == kDone)
                if (!warning->why) note(warning, kSkippedBarrier, nullptr)->line = own.line, warning->other_thread = other;
        if (last >= 0 && threads[last].line != own.line) {
            Report* found = note(last / kWarp == current / kWarp ? report : warning, kDivergentBarrier, nullptr);
            found->line = own.line, found->other_line = threads[last].line, found->other_thread = last;
            if (report->why) return false;
        }
        votes += own.value, own.state = kReady, last = current;
    }
    return last >= 0;
}

void run_block() {
    for (Region* region = request->regions; region < request->regions + request->region_count; ++region)
        if (region->shared) memset(region->begin, request->shared_byte, region->size);
    for (int thread = 0; thread < thread_count; ++thread) threads[thread].state = kReady, threads[thread].polls = 0;
    block_began_at = ++now;
    int warps = (thread_count + kWarp - 1) / kWarp;
    do {
        block_synced_at = ++now;
        for (int place = 0; place < warps && !report->why; ++place) run_warp(nth(place, warps) * kWarp);
    } while (!report->why && pass_barrier());
}

uint3 index_in(uint3 sides, uint64_t flat) {
    return {unsigned(flat % sides.x), unsigned(flat / sides.x % sides.y), unsigned(flat / sides.x / sides.y)};
}

}  // namespace

#define CALLER __builtin_return_address(0)

int barrier(bool vote, int line) {
    threads[current].value = vote, threads[current].line = line;
    wait_as(kAtBarrier);
    return votes;
}

int64_t warp(WarpOp op, unsigned mask, int64_t value, int source_lane) {
    if (!(mask >> lane() & 1)) fail(kUndefined, CALLER, "a lane takes part in a warp operation whose mask leaves it out");
    Thread& own = threads[current];
    own.op = op, own.mask = mask, own.value = value, own.source_lane = source_lane, own.place = CALLER;
    wait_as(kAtWarpOp);
    return own.value;
}

void fence() { has_fenced = true; }
int lane() { return current % kWarp; }
void stop(Stop why, const char* text) { fail(why, CALLER, text); }
void poll(const void* address, size_t size) { count_poll(address, size, CALLER); }
void atomic_write(void* address, const void* value, size_t size) { memcpy(address, value, size); }

void atomic_read(const void* address, void* value, size_t size) {
    locate(address, size, true, CALLER);
    if (size_t(address) % size) fail_at(kMisaligned, CALLER, address, size, true);
    count_poll(address, size, CALLER);
    memcpy(value, address, size);
}

uint16_t narrow(float value, bool bfloat) {
    uint32_t bits = __builtin_bit_cast(uint32_t, value), sign = bits >> 16 & 0x8000;
    float size = __builtin_fabsf(value);
    if (value != value) return 0x7FFF;
    if (bfloat) return (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
    if (size >= 65520.f) return sign | 0x7C00;
    if (size < 0x1p-14f) return sign | __builtin_lrintf(size * 0x1p24f);
    return sign | ((bits & 0x7FFFFFFF) - (112 << 23) + 0xFFF + (bits >> 13 & 1)) >> 13;
}

float widen(uint16_t bits, bool bfloat) {
    if (bfloat) return __builtin_bit_cast(float, uint32_t(bits) << 16);
    int exponent = bits >> 10 & 31, fraction = bits & 0x3FF;
    uint32_t normal = (exponent == 31 ? 255 : exponent + 112) << 23 | fraction << 13;
    float size = exponent ? __builtin_bit_cast(float, normal) : fraction * 0x1p-24f;
    return bits & 0x8000 ? -size : size;
}

extern "C" {

[[gnu::visibility("default")]] char* kiln_dynamic_shared() { return dynamic_arena + kDynamicBytes; }

// Runs a grid. `warned` gets undefined behaviour that did not stop it. The steps left go back into the request.
[[gnu::visibility("default")]] void kiln_launch(Request* asked, Report* reported, Report* warned) {
    request = asked, report = reported, warning = warned, steps = asked->steps;
    launched_at = ++now, has_fenced = false;
    gridDim = asked->grid, blockDim = asked->block, thread_count = blockDim.x * blockDim.y * blockDim.z;
    char* next = argument_bytes;
    for (int place = 0; place < asked->argument_count; ++place) {
        arguments[place] = (char*)memcpy(next, asked->argument_values[place], asked->argument_sizes[place]);
        next += (asked->argument_sizes[place] + 127) / 128 * 128;
    }
    int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
    if (!stacks) stacks = (char*)mmap(nullptr, kMaxThreads * kStackBytes, PROT_READ | PROT_WRITE, flags, -1, 0);
    for (; (current = fibers) < thread_count; ++fibers) start_fiber();
    for (int thread = 0; thread < thread_count; ++thread) threads[thread].index = index_in(blockDim, thread);
    uint64_t blocks = uint64_t(gridDim.x) * gridDim.y * gridDim.z;
    for (uint64_t place = 0; place < blocks && !report->why; ++place) {
        blockIdx = index_in(gridDim, asked->reverse ? blocks - 1 - place : place);
        run_block();
    }
    if (report->why) fibers = 0;  // they stopped part-way through the kernel
    asked->steps = steps;
}

#define HOOKS(SIZE)                                                                                  \
    void __tsan_read##SIZE(void* address) { touch(address, SIZE, false, CALLER); }                   \
    void __tsan_write##SIZE(void* address) { touch(address, SIZE, true, CALLER); }                   \
    void __tsan_volatile_read##SIZE(void* address) { touch_volatile(address, SIZE, false, CALLER); } \
    void __tsan_volatile_write##SIZE(void* address) { touch_volatile(address, SIZE, true, CALLER); }
HOOKS(1) HOOKS(2) HOOKS(4) HOOKS(8) HOOKS(16)
void __tsan_read_range(void* address, size_t size) { touch(address, size, false, CALLER); }
void __tsan_write_range(void* address, size_t size) { touch(address, size, true, CALLER); }
void __tsan_init() {}

void __sanitizer_cov_trace_pc() {
    if (!request) return;  // a constructor, as the library loads
    if (steps_at_switch - steps > kEndlessSteps) fail(kUndefined, CALLER, "a loop seems never to end");
    if (--steps < 0) fail(kOutOfSteps, CALLER);
}

struct TypeCheck { const char* file; unsigned line, column; const void* type; unsigned char log_alignment, kind; };

// Local arrays are registers on a GPU, and binding a reference reads nothing.
void __ubsan_handle_type_mismatch_v1(TypeCheck* check, void* address) {
    constexpr int kStore = 1, kReference = 2;
    if (check->kind != kReference && !on_stack(address) && !is_global_variable(address))
        fail_at(kMisaligned, CALLER, address, size_t(1) << check->log_alignment, check->kind == kStore);
}

// A GPU clamps or wraps where a CPU does something else.
void __ubsan_handle_shift_out_of_bounds() { fail(kUnsupported, CALLER, "a shift by more than the type's width"); }
void __ubsan_handle_float_cast_overflow() { fail(kUnsupported, CALLER, "a cast of a float that its integer cannot hold"); }
void __ubsan_handle_divrem_overflow() { fail(kUndefined, CALLER, "an integer is divided by zero"); }
void __ubsan_handle_missing_return() { fail(kUndefined, CALLER, "a function ends without returning its value"); }

}  // extern "C"
}  // namespace kiln
