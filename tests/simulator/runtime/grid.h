// Runs one launch on the workgroup model.
#pragma once

#include <string>

#include "../device/workgroup.h"

namespace am::sim {

constexpr int kMaxThreads = 1024;

// Returns null, or what went wrong; the text lasts until the next call. One launch at a time.
extern "C" const char* am_sim_run_grid(
    const Kernel* kernel, const void* argument, unsigned blocks, int threads, unsigned shared);

// Adds the source line of one of the kernel's instructions to the report of the coming failure.
void mention(const char* label, const void* return_address);
// Mentions the calls that led here.
void mention_callers();
// What has been mentioned, as text. Instructions outside `kernel` are left out.
std::string take_mentions(const Kernel& kernel);

// Forgets every asynchronous copy, at the start of a block.
void reset_copies();

// While one lives, a memory fault or a trap on this thread ends the launch, not the process.
class FaultTrap {
 public:
  FaultTrap();
  FaultTrap(const FaultTrap&) = delete;
  ~FaultTrap();
};

}  // namespace am::sim
