// What simulated device code may ask of the workgroup model (runtime/workgroup.cpp).
#pragma once

#pragma GCC visibility push(default)
namespace am::sim {

// What AM_KERNEL exports in place of machine code.
struct Kernel {
  void (*entry)(const void* argument, unsigned block);
  int wave;
  int max_threads;
  int argument_bytes;
};

constexpr int kMaxWave = 64;
constexpr int kSlotBytes = 128;

// One lane's part in an exchange within its wave.
struct alignas(64) Slot {
  unsigned char bytes[kSlotBytes];
};

// The state of the thread that is running now.
struct Running {
  int thread;
  void* shared;
  Slot* slots;  // This wave's next exchange, indexed by lane.
};
extern Running running;

// Both return once every thread of the block, or lane of the wave, has made the same call.
// `site` tells calls apart, so that threads meeting at different ones are reported.
void meet_block(int site);
void meet_wave(int site);

// Fails the launch if another lane of this wave gave another value at this site.
void expect_uniform(int value, int site);

// Asynchronous copies. `to` holds poison until this thread has waited for the copy's group, and
// then `source_bytes` of `from` followed by zeros.
void defer_copy(void* to, const void* from, int bytes, int source_bytes);
void commit_copies();
void wait_copies(int pending_groups);

// Ends the launch with an error.
void fail(const char* format, ...) __attribute__((format(printf, 1, 2)));

}  // namespace am::sim
#pragma GCC visibility pop
