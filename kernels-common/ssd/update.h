// The two terms of a chunk's update of the state: state * `chunk_decay` + `weighted` x^T B.
#pragma once

#include "chunks.h"
#include "engine.h"

namespace am::ssd {

// x^T with each token's column scaled by `weight(step)`.
template <class E, class Step, class Weight>
AM_DEVICE typename E::WideOperand weighted(const typename E::Operand& x, const Step* steps,
                                           Weight weight) {
  float values[E::kValues];
  each_by_column<E>(steps, [&](int i, const Step& step) { values[i] = x[i] * weight(step); });
  typename E::WideOperand wide;
  wide.set(values);
  return wide;
}

template <class E>
AM_DEVICE float chunk_decay(const Step* steps) {
  return steps[E::kSize - 1].template from_start<E::kFine>();
}

}  // namespace am::ssd
