// For a block whose teams of whole waves each run their own code.
#pragma once

#include "view.h"

namespace am {

// `barrier()` for all THREADS of the block, wherever in the code each wave calls it.
template <int THREADS>
AM_DEVICE void meet_teams() {
  asm volatile("bar.sync 1, %0;" : : "n"(THREADS) : "memory");
}

}  // namespace am
