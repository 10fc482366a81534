// What the scheduler and the access checker share.
#pragma once
#include <cstddef>
#include <cstdint>

struct Index {
    unsigned x;
};
extern Index threadIdx, blockIdx, blockDim, gridDim;

struct Range {
    char *start, *end;
    bool holds(const char* address) const { return start <= address && address < end; }
};

struct Program {
    Range image, shared;
    long long* multiplications;  // in float64 and in float32; only a counted build adds to them
};

// Both counts only ever rise. An interval is the time between two barriers of one thread block.
struct Clock {
    uint32_t interval = 0, block_start = 0, launch_start = 0;
};

extern Program program;
extern Range stacks;
extern Clock device_clock;
extern bool in_kernel;

// Says whether an asynchronous copy to this shared memory has yet to be waited for.
void mark_in_flight(void* address, size_t size, bool is_in_flight);

// Abandons the launch, from within a thread.
[[noreturn]] void fault(const char* format, ...);
