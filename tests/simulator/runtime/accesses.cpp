// Kernels are compiled with -fsanitize=thread, only for the call that it puts before each access.
//
// Two accesses race if they come from different threads, one is a store, and no barrier that both
// threads pass lies between them. Nothing orders two blocks. Threads may store the same value.
// Each two bytes of memory remember their last store and one load, which suffices because a block
// runs alone, and so does a wave between barriers.

#include "accesses.h"

#include <cstring>

namespace am::sim::accesses {
namespace {

// When (32 bits), where in the kernel's code (21), whether other lanes did too (1), and who (10).
using Record = uint64_t;
constexpr Record kThreadMask = kMaxThreads - 1, kSeveralLanes = kMaxThreads;
constexpr int kCodeShift = 11, kTimeShift = 32;
constexpr intptr_t kCodeReach = 1 << 20;

struct Cell {
  Record store, load;
};
constexpr size_t kCellBytes = 2;
static_assert(sizeof(Cell) == kCellBytes * GuardedBuffer::kShadowPerByte);

// Times are kept shifted, so that they compare with whole records.
struct {
  Record launch, block, barrier, wave_barrier;
} since;

const char* entry;
Record wave_mask;
const GuardedBuffer* shared;

// A racing store is harmless if it changes nothing, which shows only once it has been made.
struct {
  const unsigned char* address;
  size_t bytes;
  unsigned char before[64];
  Record earlier;
  const void* code;
} rewrite;

// Buffers are further apart than a chunk is long, so a chunk touches at most one.
struct Chunk {
  uintptr_t number;
  GuardedBuffer* buffer;
} chunks[1024];

Record tick() { return since.wave_barrier += Record(1) << kTimeShift; }

GuardedBuffer* buffer_near(const void* address) {
  const uintptr_t number = uintptr_t(address) / GuardedBuffer::kGuardBytes;
  Chunk& chunk = chunks[number % (sizeof chunks / sizeof(Chunk))];
  if (chunk.number != number) {
    const uintptr_t start = number * GuardedBuffer::kGuardBytes;
    chunk = {number, GuardedBuffer::touching(start, start + GuardedBuffer::kGuardBytes)};
  }
  return chunk.buffer;
}

enum Order { kOrdered, kOtherLane, kOtherWave, kOtherBlock };

inline Order order(Record earlier, Record self, Record visible_from) {
  if (earlier < since.barrier) {
    return visible_from <= earlier && earlier < since.block ? kOtherBlock : kOrdered;
  }
  if ((earlier ^ self) & wave_mask) return kOtherWave;
  const bool other_lane = (earlier ^ self) & (kThreadMask | kSeveralLanes);
  return earlier >= since.wave_barrier && other_lane ? kOtherLane : kOrdered;
}

[[gnu::cold]] void report(const char* action, const char* earlier_action, Record earlier,
                          const void* address) {
  const GuardedBuffer* buffer = buffer_near(address);
  const Order how = order(earlier, running.thread, since.launch);
  mention("the earlier access", entry + (uint32_t(earlier) >> kCodeShift) - kCodeReach);
  fail("data race: %s byte %td of %s, which thread %d %s %s", action,
       static_cast<const unsigned char*>(address) - buffer->data(),
       buffer == shared ? "shared memory" : "a tensor's allocation", int(earlier & kThreadMask),
       earlier_action,
       how == kOtherBlock  ? "in another block"
       : how == kOtherWave ? "with no barrier() since"
                           : "with no wave_barrier() since");
}

[[gnu::cold]] void settle_rewrite() {
  const unsigned char* address = rewrite.address;
  rewrite.address = nullptr;
  if (std::memcmp(address, rewrite.before, rewrite.bytes) == 0) return;
  mention("this store", rewrite.code);
  report("it stored another value to", "stored", rewrite.earlier, address);
}

template <bool kIsStore>
[[gnu::always_inline]] inline void check(const void* address, size_t bytes, const void* code) {
  GuardedBuffer* buffer = buffer_near(address);
  if (!buffer) return;  // A local variable or the kernel's argument.
  if (rewrite.address) settle_rewrite();
  const auto* start = static_cast<const unsigned char*>(address);
  const size_t offset = start - buffer->data();
  if (offset > buffer->size() || bytes > buffer->size() - offset) {
    fail("out of bounds: it %s %zu bytes at byte %td of %s, which has %zu",
         kIsStore ? "stores" : "loads", bytes, ptrdiff_t(offset),
         buffer == shared ? "shared memory" : "a tensor's allocation", buffer->size());
  }
  if (bytes < kCellBytes) return;

  const Record place = uint32_t(static_cast<const char*>(code) - entry + kCodeReach) << kCodeShift;
  const Record self = since.wave_barrier | place | running.thread;
  const Record visible_from = buffer == shared ? since.block : since.launch;
  Cell* cell = static_cast<Cell*>(buffer->shadow()) + offset / kCellBytes;
  for (Cell* end = cell + bytes / kCellBytes; cell != end; ++cell) {
    const Order after_load = order(cell->load, self, visible_from);
    const bool races_store = order(cell->store, self, visible_from) != kOrdered;
    if constexpr (kIsStore) {
      if (after_load != kOrdered) report("it stores", "loaded", cell->load, address);
      if (!races_store) {
        cell->store = self;
      } else if (!rewrite.address && bytes <= sizeof rewrite.before) {
        rewrite = {start, bytes, {}, cell->store, code};
        std::memcpy(rewrite.before, start, bytes);
      }
    } else {
      if (races_store) report("it loads", "stored", cell->store, address);
      if (after_load == kOrdered) cell->load = self;
      if (after_load == kOtherLane) cell->load |= kSeveralLanes;
    }
  }
}

}  // namespace

void begin_launch(const Kernel& kernel, const GuardedBuffer& shared_memory) {
  entry = reinterpret_cast<const char*>(kernel.entry);
  wave_mask = kThreadMask & ~Record(kernel.wave - 1);
  shared = &shared_memory;
  rewrite.address = nullptr;
  std::memset(chunks, 0, sizeof chunks);
  since.launch = tick();
}

void begin_block() { since.block = since.barrier = tick(); }
void pass_barrier() { since.barrier = tick(); }
void pass_wave_barrier() { tick(); }

void end_turn() {
  if (rewrite.address) settle_rewrite();
}

void check(const void* address, size_t bytes, bool is_store, const void* code) {
  is_store ? check<true>(address, bytes, code) : check<false>(address, bytes, code);
}

#define AM_HOOKS(suffix, bytes, ...)                                       \
  extern "C" void __tsan_read##suffix(const void* address, ##__VA_ARGS__) {  \
    check<false>(address, bytes, __builtin_return_address(0));             \
  }                                                                        \
  extern "C" void __tsan_write##suffix(const void* address, ##__VA_ARGS__) { \
    check<true>(address, bytes, __builtin_return_address(0));              \
  }
AM_HOOKS(1, 1)
AM_HOOKS(2, 2)
AM_HOOKS(4, 4)
AM_HOOKS(8, 8)
AM_HOOKS(16, 16)
AM_HOOKS(_range, bytes, size_t bytes)

extern "C" void __tsan_init() {}

}  // namespace am::sim::accesses
