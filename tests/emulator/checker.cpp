// Checks each memory access of a kernel for overruns and races.
//
// A checked build is compiled with -fsanitize=thread,bounds,alignment, which makes g++ call a hook
// for every access. The hooks are defined here, in place of the sanitizers' own libraries.
#include <cstddef>
#include <map>
#include <vector>

#include "machine.h"

constexpr int SEVERAL = -1;

struct Stamp {
    uint32_t interval = 0;
    int thread = 0;
};

struct Word {  // 4 bytes of device memory
    Stamp write, read;
    uint32_t copy_block = 0;  // the block_start of a thread block whose copy to it is in flight
};

struct Allocation {
    Range range;
    std::vector<Word> words;
};

struct Access {
    long long site, address, size, thread, interval, is_shared;
};

static std::map<char*, Allocation> allocations;
static Allocation* recent;
static std::vector<Word> shared_words;
static std::vector<Access> trace;
static bool tracing;

static Allocation* find_allocation(char* address) {
    if (recent && recent->range.holds(address)) return recent;
    auto next = allocations.upper_bound(address);
    if (next == allocations.begin()) return nullptr;
    recent = &(--next)->second;
    return recent->range.holds(address) ? recent : nullptr;
}

// Nothing orders two thread blocks of one launch, or two threads between barriers.
static bool from_other_block(Stamp stamp, bool is_shared) {
    return !is_shared && stamp.interval >= device_clock.launch_start &&
           stamp.interval < device_clock.block_start;
}

static bool is_concurrent(Stamp stamp, bool is_shared) {
    return from_other_block(stamp, is_shared) ||
           (stamp.interval == device_clock.interval && stamp.thread != int(threadIdx.x));
}

static void check_word(Word& word, bool writing, bool is_shared) {
    const char* space = is_shared ? "shared" : "global";
    if (word.copy_block == device_clock.block_start)
        fault("a %s of shared memory that cp.async is copying to, with no wait between",
              writing ? "write" : "read");
    if (is_concurrent(word.write, is_shared))
        fault("race in %s memory: a %s after another thread's write, with no barrier between",
              space, writing ? "write" : "read");
    const Stamp now = {device_clock.interval, int(threadIdx.x)};
    if (writing) {
        if (is_concurrent(word.read, is_shared))
            fault("race in %s memory: a write after another thread's read, with no barrier between",
                  space);
        word.write = now;
    } else if (!from_other_block(word.read, is_shared)) {
        word.read = {now.interval, is_concurrent(word.read, is_shared) ? SEVERAL : now.thread};
    }
}

static void check(void* pointer, size_t size, bool writing, void* site) {
    char* address = static_cast<char*>(pointer);
    if (!in_kernel || stacks.holds(address)) return;
    const bool is_shared = program.shared.holds(address);
    const bool is_built_in = pointer == &threadIdx || pointer == &blockIdx ||
                             pointer == &blockDim || pointer == &gridDim;
    if (!is_shared && (is_built_in || program.image.holds(address))) return;

    Allocation* allocation = is_shared ? nullptr : find_allocation(address);
    const Range range = is_shared ? program.shared : allocation ? allocation->range : Range{};
    if (!range.holds(address + size - 1))
        fault("out of bounds: a %s of %zu bytes outside any allocation",
              writing ? "write" : "read", size);
    std::vector<Word>& words = is_shared ? shared_words : allocation->words;
    const size_t first = (address - range.start) / 4, last = (address + size - 1 - range.start) / 4;
    if (words.size() <= last) words.resize((range.end - range.start + 3) / 4);
    for (size_t w = first; w <= last; ++w) check_word(words[w], writing, is_shared);
    if (tracing)
        trace.push_back({(long long)site, (long long)address, (long long)size, threadIdx.x,
                         device_clock.interval, is_shared});
}

void mark_in_flight(void* address, size_t size, bool is_in_flight) {
    const size_t first = (static_cast<char*>(address) - program.shared.start) / 4;
    // Only a checked build has sized the vector, by its write to this address.
    for (size_t w = first; w < first + size / 4 && w < shared_words.size(); ++w)
        shared_words[w].copy_block = is_in_flight ? device_clock.block_start : 0;
}

#define CALLER __builtin_return_address(0)
#define HOOKS(N)                                                              \
    void __tsan_read##N(void* address) { check(address, N, false, CALLER); } \
    void __tsan_write##N(void* address) { check(address, N, true, CALLER); }

extern "C" {
HOOKS(1) HOOKS(2) HOOKS(4) HOOKS(8) HOOKS(16)
void __tsan_read_range(void* address, size_t size) { check(address, size, false, CALLER); }
void __tsan_write_range(void* address, size_t size) { check(address, size, true, CALLER); }
void __tsan_init() {}
void __ubsan_handle_out_of_bounds(void*, void*) { fault("out of bounds: an array index"); }
void __ubsan_handle_type_mismatch_v1(void*, void*) { fault("misaligned access"); }

int emulator_exchange(int* address, int value) {
    const int old = *address;
    *address = value;
    return old;
}

void note_allocation(char* start, size_t size) { allocations[start] = {{start, start + size}, {}}; }

void forget_allocation(char* start) {
    allocations.erase(start);
    recent = nullptr;
}

void start_trace() { trace.clear(), tracing = true; }

size_t finish_trace(Access** accesses) {
    tracing = false;
    *accesses = trace.data();
    return trace.size();
}
}
