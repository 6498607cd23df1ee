// A chunk's update of the state: state * decay of the chunk + `weighted` x^T B.
#pragma once

#include "chunks.h"
#include "engine.h"

namespace am::ssd {

// x^T with each token's column scaled by `weight(step)`.
template <class E, class Values, class Step, class Weight>
AM_DEVICE typename E::WideOperand weighted(const Values& x, const Step* steps, Weight weight) {
  float values[E::kValues];
  each_by_column<E>(steps, [&](int i, const Step& step) { values[i] = x[i] * weight(step); });
  typename E::WideOperand wide;
  wide.set(values);
  return wide;
}

// Starts one group of products for each of the COUNT tiles, and calls `meanwhile` while they run.
template <class E, int COUNT, class Meanwhile>
AM_DEVICE void update(Sums<E>* state, const typename E::WideOperand& left,
                      const typename E::Tile* b, const Step* steps, Meanwhile meanwhile) {
  const float decay = steps[E::kSize - 1].template from_start<E::kFine>();
  if constexpr (E::kDrifts) {
    AM_UNROLL for (int n = 0; n < COUNT; ++n) {
      Sums<E> added;
      added.template set_products<false>(&left, b + n);
      if (n == 0) meanwhile();
      E::template await<0>();
      added.receive();
      AM_UNROLL for (int i = 0; i < E::kValues; ++i)
        state[n][i] = fma(state[n][i], decay, added[i]);
    }
  } else {
    AM_UNROLL for (int n = 0; n < COUNT; ++n) state[n].scale(decay);
    AM_UNROLL for (int n = 0; n < COUNT; ++n) state[n].template add_product<false>(left, b[n]);
    meanwhile();
  }
}

}  // namespace am::ssd
