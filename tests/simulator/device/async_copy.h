// Asynchronous copies for the simulator: in the background where NVIDIA's mma is, as on hardware.
#pragma once

#if defined(AM_SIM_MATRIX_MMA)

#include "view.h"

namespace am {

constexpr bool kAsyncCopies = true;

AM_DEVICE void copy_async(void* to, const void* from, bool valid, const void*) {
  sim::defer_copy(to, from, 16, valid ? 16 : 0);
}

AM_DEVICE void commit_copies() { sim::commit_copies(); }

template <int PENDING>
AM_DEVICE void await_copies() {
  sim::wait_copies(PENDING);
}

}  // namespace am

#else
#include "plain_copy.h"
#endif
