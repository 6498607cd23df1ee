// The functions of async_copy.h for hardware that has no such copies: these end before they return.
#pragma once

#include "view.h"

namespace am {

constexpr bool kAsyncCopies = false;

// Loading from `readable` in place of a branch lets many of these be in flight together.
AM_DEVICE void copy_async(void* to, const void* from, bool valid, const void* readable) {
  Packed<u32, 4> words = load_packed<4>(static_cast<const u32*>(valid ? from : readable));
  AM_UNROLL for (int i = 0; i < 4; ++i) words[i] = valid ? words[i] : 0;
  store_packed(static_cast<u32*>(to), words);
}

AM_DEVICE void commit_copies() {}

template <int PENDING>
AM_DEVICE void await_copies() {}

}  // namespace am
