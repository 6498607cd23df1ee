// Checks every load and store of a simulated kernel: that it is in bounds, and in no data race.
#pragma once

#include "grid.h"
#include "memory.h"

namespace am::sim::accesses {

// The scheduler says when earlier accesses become visible, and to whom.
void begin_launch(const Kernel& kernel, const GuardedBuffer& shared);
void begin_block();
void pass_barrier();
// Also called whenever another wave starts to run.
void pass_wave_barrier();
// The running thread is about to be suspended.
void end_turn();

// For the simulator's own accesses on a kernel's behalf. `code` is the kernel's instruction.
void check(const void* address, size_t bytes, bool is_store, const void* code);

}  // namespace am::sim::accesses
