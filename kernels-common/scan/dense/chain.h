// Joins the adjoints that walk.h found for each chunk alone. A thread has one state of one channel,
// and takes it from a row's last chunk to its second.
#pragma once

#include "window.h"

namespace am::dense {

constexpr int kChainThreads = 128;

AM_DEVICE void chain(const DenseChainParams& p, u32 block) {
  constexpr int kInFlight = 8;
  const Division row = divide(block, p.row_blocks);
  const Division place = divide(row.remainder * kChainThreads + thread_index(), p.states);
  const i32 c = place.quotient, n = place.remainder;
  if (c >= p.dim) return;
  const auto at = [&](i32 k) { return element<float>(p.adjoints, row.quotient, k, c) + n; };
  const float rate = load(p.a, p.a.offset(c, n)) * kLog2e;
  float adjoint = *at(p.pieces - 1);
  AM_NO_UNROLL for (i32 first = p.pieces - 2; first >= 0; first -= kInFlight) {
    float alone[kInFlight] = {}, sums[kInFlight] = {};
    AM_UNROLL for (int i = 0; i < kInFlight; ++i) {
      if (first < i) continue;
      alone[i] = *at(first - i), sums[i] = *element<float>(p.step_sums, row.quotient, first - i, c);
    }
    AM_UNROLL for (int i = 0; i < kInFlight; ++i) {
      adjoint = fma(exp2_fast(rate * sums[i]), adjoint, alone[i]);
      if (first >= i) *at(first - i) = adjoint;
    }
  }
}

}  // namespace am::dense
