// The workgroup model. Each thread of a block is a fiber, and blocks run one after another.
//
// The schedule is the least kind one that a GPU may choose. A lane runs alone until its next
// wave operation, and a wave runs alone until its next barrier. The order of lanes, waves and
// blocks changes all the time, but is a function of the launch, so a failure repeats.

#include <cstdarg>
#include <cstdint>
#include <cstdio>

#include "accesses.h"
#include "fiber.h"
#include "grid.h"
#include "memory.h"

namespace am::sim {

Running running;

namespace {

enum class Stop { kBarrier, kWaveOperation, kEnd };

struct Thread {
  Fiber fiber;
  Stop stop;
  int site;
};

// A value that one lane declared uniform, since its wave last met.
struct Claim {
  int site;
  int value;
  int last_thread;
};

constexpr int kMaxClaims = 64;

struct {
  const Kernel* kernel;
  const void* argument;
  unsigned block;
  uint64_t random;
  void* scheduler;
  bool failed;
  char reason[1024];

  // The wave that is running: its lanes are taken in the order 0 ^ flip, 1 ^ flip, ...
  int first_thread, position, flip;
  Claim claims[kMaxClaims];
  int claim_count;
} now;

Thread threads[kMaxThreads];
// Two sets, as an early lane starts the next exchange while later ones still read the last.
Slot slots[2][kMaxWave];

unsigned next_random() {
  now.random = now.random * 6364136223846793005u + 1442695040888963407u;
  return unsigned(now.random >> 40);
}

void* context_at_position() {
  running.thread = now.first_thread + (now.position ^ now.flip);
  return threads[running.thread].fiber.context;
}

// Hands over to the wave's next lane or, from its last, to the scheduler.
void suspend(Stop stop, int site) {
  if (!now.failed) accesses::end_turn();
  Thread& self = threads[running.thread];
  self.stop = stop;
  self.site = site;
  const bool is_last = now.failed || ++now.position == now.kernel->wave;
  switch_fiber(&self.fiber.context, is_last ? now.scheduler : context_at_position());
}

void thread_body() {
  now.kernel->entry(now.argument, now.block);
  suspend(Stop::kEnd, 0);
}

void record_failure(const char* reason) {
  std::snprintf(now.reason, sizeof now.reason, "block %u, thread %d: %.900s", now.block,
                running.thread, reason);
  now.failed = true;
}

void describe(const Thread& thread, char (&text)[64]) {
  const char* format = thread.stop == Stop::kEnd       ? "has returned"
                       : thread.stop == Stop::kBarrier ? "is at the barrier on line %d"
                       : thread.site > 0               ? "is at the wave barrier on line %d"
                                                       : "is at a cross-lane operation (%d)";
  std::snprintf(text, sizeof text, format, thread.site);
}

bool stopped_together(int one, int other) {
  if (threads[one].stop == threads[other].stop && threads[one].site == threads[other].site) {
    return true;
  }
  char first[64], second[64], reason[200];
  describe(threads[one], first);
  describe(threads[other], second);
  std::snprintf(reason, sizeof reason, "divergence: it %s, but thread %d %s", first, other, second);
  running.thread = one;
  record_failure(reason);
  return false;
}

// Runs one wave until it reaches a barrier or its end.
void run_wave(int first_thread) {
  const int wave = now.kernel->wave;
  now.first_thread = first_thread;
  accesses::pass_wave_barrier();
  for (int exchange = 0;; ++exchange) {
    running.slots = slots[exchange % 2];
    now.position = now.claim_count = 0;
    now.flip = next_random() % 2 ? wave - 1 : 0;
    switch_fiber(&now.scheduler, context_at_position());
    for (int lane = 1; lane < wave && !now.failed; ++lane) {
      stopped_together(first_thread + lane, first_thread);
    }
    if (now.failed || threads[first_thread].stop != Stop::kWaveOperation) return;
    // A shuffle moves registers, and promises nothing about memory.
    if (threads[first_thread].site > 0) accesses::pass_wave_barrier();
  }
}

// As on hardware, a wave that has returned as a whole no longer counts at barriers.
void run_block(int thread_count) {
  const int wave = now.kernel->wave, waves = thread_count / wave;
  for (int thread = 0; thread < thread_count; ++thread) {
    threads[thread].fiber.restart(thread_body, thread);
    threads[thread].stop = Stop::kBarrier;
  }
  reset_copies();
  accesses::begin_block();
  for (int waiting = 0; waiting >= 0 && !now.failed;) {
    waiting = -1;
    const bool backwards = next_random() % 2;
    for (int i = 0; i < waves && !now.failed; ++i) {
      const int first = (backwards ? waves - 1 - i : i) * wave;
      if (threads[first].stop == Stop::kEnd) continue;
      run_wave(first);
      if (now.failed || threads[first].stop == Stop::kEnd) continue;
      if (waiting >= 0) stopped_together(first, waiting);
      waiting = first;
    }
    accesses::pass_barrier();
  }
}

}  // namespace

void meet_block(int site) { suspend(Stop::kBarrier, site); }
void meet_wave(int site) { suspend(Stop::kWaveOperation, site); }

// Lanes may have diverged, so they cannot be made to meet here. Instead a lane's nth visit to a
// site is compared with the first lane's nth visit.
void expect_uniform(int value, int site) {
  for (int i = 0; i < now.claim_count; ++i) {
    Claim& claim = now.claims[i];
    if (claim.site != site || claim.last_thread == running.thread) continue;
    if (claim.value != value) {
      fail("uniform() on line %d got %d, but %d from thread %d", site, value, claim.value,
           claim.last_thread);
    }
    claim.last_thread = running.thread;
    return;
  }
  if (now.claim_count < kMaxClaims) now.claims[now.claim_count++] = {site, value, running.thread};
}

void fail(const char* format, ...) {
  char reason[900];
  va_list arguments;
  va_start(arguments, format);
  std::vsnprintf(reason, sizeof reason, format, arguments);
  va_end(arguments);
  record_failure(reason);
  mention_callers();
  suspend(Stop::kEnd, 0);
}

const char* am_sim_run_grid(
    const Kernel* kernel, const void* argument, unsigned blocks, int thread_count, unsigned shared) {
  if (thread_count <= 0 || thread_count > kernel->max_threads || thread_count > kMaxThreads) {
    return "the block is empty, or larger than the kernel was compiled for";
  }
  if (thread_count % kernel->wave != 0) return "the block is not a whole number of waves";

  const FaultTrap trap;
  GuardedBuffer lds(shared, 16);
  running.shared = lds.data();
  now.kernel = kernel;
  now.argument = argument;
  now.failed = false;
  accesses::begin_launch(*kernel, lds);
  now.random = (uint64_t(blocks) << 32 | shared) * 0x9e3779b97f4a7c15u + thread_count;
  const bool backwards = next_random() % 2;
  for (unsigned i = 0; i < blocks && !now.failed; ++i) {
    now.block = backwards ? blocks - 1 - i : i;
    lds.poison();
    run_block(thread_count);
  }
  if (!now.failed) return nullptr;
  static std::string report;
  report = now.reason + take_mentions(*kernel);
  return report.c_str();
}

}  // namespace am::sim
