// `store_run` for hot stores to shared memory, which stay whole by themselves. The integer that
// keeps other stores whole on NVIDIA makes ptxas copy each through the same four registers.
#pragma once

#include "view.h"

namespace am {

template <int COUNT, class T>
AM_DEVICE void store_shared_run(T* address, const T* from) {
  constexpr int kPiece = 16 / sizeof(T);
  static_assert(COUNT % kPiece == 0, "whole pieces only");
  AM_UNROLL for (int i = 0; i < COUNT; i += kPiece) {
    Packed<T, kPiece> piece;
    AM_UNROLL for (int j = 0; j < kPiece; ++j) piece[j] = from[i + j];
    *reinterpret_cast<Packed<T, kPiece>*>(address + i) = piece;
  }
}

}  // namespace am
