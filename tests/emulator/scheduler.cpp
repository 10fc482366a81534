// Runs a launch one thread block at a time, with each CUDA thread as a fiber.
#include <algorithm>
#include <cstdarg>
#include <cstdio>
#include <cstring>
#include <deque>
#include <numeric>
#include <random>
#include <vector>

#include "machine.h"

Index threadIdx, blockIdx, blockDim, gridDim;
Program program;
Range stacks;
Clock device_clock;
bool in_kernel;

constexpr int MAX_THREADS = 1024, WARP = 32;
constexpr size_t STACK_BYTES = 64 * 1024 + 192;  // the odd size spreads stacks over cache sets

#if defined(__x86_64__)
// A bare stack switch is ten times faster than swapcontext, which makes a system call.
using Context = void*;
extern "C" void switch_stacks(Context* from, Context* to);
asm(R"(
    .text
switch_stacks:
    push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15
    mov %rsp, (%rdi)
    mov (%rsi), %rsp
    pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp
    ret
)");
static void prepare(Context* context, char* stack, void (*entry)()) {
    void** top = reinterpret_cast<void**>(stack + STACK_BYTES) - 2;
    top[0] = reinterpret_cast<void*>(entry);
    *context = top - 6;
}
#else
#include <ucontext.h>
using Context = ucontext_t;
static void switch_stacks(Context* from, Context* to) { swapcontext(from, to); }
static void prepare(Context* context, char* stack, void (*entry)()) {
    getcontext(context);
    context->uc_stack = {stack, 0, STACK_BYTES};
    makecontext(context, entry, 0);
}
#endif

enum State { READY, AT_BARRIER, AT_SHUFFLE, DONE };
enum Order { FORWARD, REVERSED, SHUFFLED };

struct Copy {  // of cp.async
    void* target;
    char bytes[16];
    int group;
};

struct Fragments {  // a lane's operands of mma.sync
    double a[4], b[2];
};

struct Thread {
    Context context;
    State state;
    int detail;  // a barrier's line, or a shuffle's source lane
    unsigned long long offered, received;
    std::deque<Copy> copies;  // in flight
    int committed_groups;
    // Two, used in turn: a lane may reach the next product before its neighbours have read this one.
    Fragments fragments[2];
    int product_count;
};

alignas(64) static char stack_memory[MAX_THREADS * STACK_BYTES];
static Thread threads[MAX_THREADS];
static Context scheduler;
static void (*kernel)(char*);
static char* arguments;
static char message[400];
static std::mt19937 random_bits;

static void suspend(State state, int detail = 0) {
    Thread& thread = threads[threadIdx.x];
    thread.state = state, thread.detail = detail;
    switch_stacks(&thread.context, &scheduler);
}

void fault(const char* format, ...) {
    va_list values;
    va_start(values, format);
    const int length = std::vsnprintf(message, 300, format, values);
    va_end(values);
    std::snprintf(message + length, 100, " (block %u, thread %u)", blockIdx.x, threadIdx.x);
    for (;;) suspend(DONE);
}

extern "C" void emulator_barrier(int line) { suspend(AT_BARRIER, line); }

extern "C" unsigned long long emulator_shuffle(unsigned long long bits, int source_lane) {
    threads[threadIdx.x].offered = bits;
    suspend(AT_SHUFFLE, source_lane);
    return threads[threadIdx.x].received;
}

// mma.sync.m16n8k8, with the layouts that kernels/tile_mma.cuh gives.
extern "C" void emulator_multiply(double* d, const double* a, const double* b, bool is_float32) {
    Thread& thread = threads[threadIdx.x];
    const int side = thread.product_count++ % 2, lane = threadIdx.x % WARP;
    thread.fragments[side] = {{a[0], a[1], a[2], a[3]}, {b[0], b[1]}};
    suspend(AT_SHUFFLE);
    const Thread* warp = &thread - lane;
    for (int n = 0; n < 4; ++n)
        for (int k = 0; k < 8; ++k) {
            const Fragments& row = warp[lane / 4 * 4 + k % 4].fragments[side];
            const Fragments& column = warp[(lane % 4 * 2 + n % 2) * 4 + k % 4].fragments[side];
            d[n] += row.a[k / 4 * 2 + n / 2] * column.b[k / 4];
        }
    program.multiplications[is_float32] += 4 * 8;
}

extern "C" void emulator_start_copy(void* target, const void* bytes) {
    Thread& thread = threads[threadIdx.x];
    thread.copies.push_back({target, {}, thread.committed_groups});
    std::memcpy(thread.copies.back().bytes, bytes, sizeof Copy::bytes);
    mark_in_flight(target, sizeof Copy::bytes, true);
}

extern "C" void emulator_commit_copies() { ++threads[threadIdx.x].committed_groups; }

// Returns the target of the oldest copy that a wait must complete, or null if there is none.
extern "C" void* emulator_finish_copy(int pending_groups, void* bytes) {
    Thread& thread = threads[threadIdx.x];
    if (thread.copies.empty()) return nullptr;
    const Copy copy = thread.copies.front();
    if (copy.group >= thread.committed_groups - pending_groups) return nullptr;
    thread.copies.pop_front();
    std::memcpy(bytes, copy.bytes, sizeof copy.bytes);
    mark_in_flight(copy.target, sizeof copy.bytes, false);
    return copy.target;
}

static void thread_main() {
    kernel(arguments);
    suspend(DONE);
}

static std::vector<unsigned> in_order(unsigned count, Order order) {
    std::vector<unsigned> numbers(count);
    std::iota(numbers.begin(), numbers.end(), 0);
    if (order == REVERSED) std::reverse(numbers.begin(), numbers.end());
    if (order == SHUFFLED) std::shuffle(numbers.begin(), numbers.end(), random_bits);
    return numbers;
}

static bool stop(const char* reason) {
    std::snprintf(message, sizeof message, "%s (block %u)", reason, blockIdx.x);
    return false;
}

// Runs a warp until each of its threads is at a barrier or done.
static bool run_warp(unsigned first, const std::vector<unsigned>& lanes) {
    Thread* warp = threads + first;
    for (;;) {
        int shuffling = 0;
        for (unsigned lane : lanes) {
            threadIdx.x = first + lane;
            if (warp[lane].state == READY) switch_stacks(&scheduler, &warp[lane].context);
            if (message[0]) return false;
            shuffling += warp[lane].state == AT_SHUFFLE;
        }
        if (!shuffling) return true;
        if (shuffling < WARP) return stop("only some lanes of a warp reached a shuffle");
        for (unsigned lane : lanes) {
            warp[lane].received = warp[warp[lane].detail % WARP].offered;
            warp[lane].state = READY;
        }
    }
}

static bool run_block(Order order) {
    std::memset(program.shared.start, 0xff, program.shared.end - program.shared.start);
    for (unsigned t = 0; t < blockDim.x; ++t) {
        prepare(&threads[t].context, stack_memory + t * STACK_BYTES, thread_main);
        threads[t].state = READY;
        threads[t].copies.clear();
        threads[t].committed_groups = threads[t].product_count = 0;
    }
    device_clock.block_start = device_clock.interval + 1;
    for (;;) {
        ++device_clock.interval;
        const auto lanes = in_order(WARP, order);
        for (unsigned warp : in_order(blockDim.x / WARP, order))
            if (!run_warp(warp * WARP, lanes)) return false;
        for (unsigned t = 1; t < blockDim.x; ++t)
            if (threads[t].state != threads[0].state || threads[t].detail != threads[0].detail)
                return stop("the threads of a block did not all reach the same barrier");
        if (threads[0].state == DONE) return true;
        for (unsigned t = 0; t < blockDim.x; ++t) threads[t].state = READY;
    }
}

// Returns null, or what went wrong. `counts` takes the multiplications in float64 and in float32,
// and the most of both in one thread block.
extern "C" const char* launch(void (*function)(char*), char* slots, const Program* launched,
                              unsigned blocks, unsigned block_size, Order order, long long* counts) {
    kernel = function, arguments = slots, program = *launched;
    gridDim.x = blocks, blockDim.x = block_size;
    stacks = {stack_memory, stack_memory + sizeof stack_memory};
    device_clock.launch_start = device_clock.interval + 1;
    message[0] = 0;
    in_kernel = true;
    for (unsigned block : in_order(blocks, order)) {
        blockIdx.x = block;
        long long* own = program.multiplications;
        own[0] = own[1] = 0;
        if (!run_block(order)) break;
        counts[0] += own[0], counts[1] += own[1];
        counts[2] = std::max(counts[2], own[0] + own[1]);
    }
    in_kernel = false;
    return message[0] ? message : nullptr;
}
