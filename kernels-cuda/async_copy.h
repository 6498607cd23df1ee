// Copies from global to shared memory that run in the background, from sm_80.
#pragma once

#include "view.h"

namespace am {

AM_DEVICE u32 shared_address(const void* pointer) { return u32(__cvta_generic_to_shared(pointer)); }

}  // namespace am

#if __CUDA_ARCH__ >= 800

namespace am {

constexpr bool kAsyncCopies = true;

// Moves 16 aligned bytes. If not `valid`, it writes zeros and does not read `from`; the last
// argument is then an address that it may read.
AM_DEVICE void copy_async(void* to, const void* from, bool valid, const void*) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;"
               :
               : "r"(shared_address(to)), "l"(from), "r"(valid ? 16 : 0)
               : "memory");
}

// Makes a group of this thread's copies since the last call.
AM_DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" : : : "memory"); }

// Returns when at most PENDING of this thread's latest groups are unfinished.
template <int PENDING>
AM_DEVICE void await_copies() {
  asm volatile("cp.async.wait_group %0;" : : "n"(PENDING) : "memory");
}

}  // namespace am

#else
#include "plain_copy.h"
#endif
