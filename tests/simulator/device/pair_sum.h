// The twin of kernels-cuda/pair_sum.h. Blocks run in turn here.
#pragma once

#include "primitives.h"

namespace am {

[[gnu::noinline, gnu::no_sanitize("thread")]] inline void store_unseen(float* to, float value) {
  *to = value;
}

// Only its load is seen, so it races with any store and with no other addition.
AM_DEVICE void add_to_pair(float* sum, float term, bool valid) {
  if (valid) store_unseen(sum, *sum + term);
}

}  // namespace am
