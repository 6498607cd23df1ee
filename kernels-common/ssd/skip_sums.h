// The gradient of a D that has a value for each feature. Each of the block's first E::kSize threads
// sums eight features over one token in eight.
#pragma once

#include "strip.h"

namespace am::ssd {

template <class E, class Visit>
AM_DEVICE void each_skip_sum(const SsdBackwardParams& p, i32 part, i32 head, i32 feature,
                             Visit visit) {
  constexpr u32 kRuns = E::kSize / 8;
  const u32 thread = afresh(thread_index());
  const i32 first = feature + thread % kRuns * 8,
            count = thread < E::kSize ? p.layout.headdim - first : 0;
  float* const sums = p.dd.as<float>() + p.dd.offset(part, thread / kRuns, head) + first;
  AM_UNROLL for (int i = 0; i < 8; ++i) {
    if (i < count) visit(i, sums[i]);
  }
}

template <class E>
AM_DEVICE void clear_skip_sums(const SsdBackwardParams& p, i32 part, i32 first_head) {
  AM_NO_UNROLL for (i32 head = first_head; head < first_head + p.slice_heads; ++head) {
    AM_NO_UNROLL for (i32 feature = 0; feature < p.layout.headdim; feature += E::kSize) {
      each_skip_sum<E>(p, part, head, feature, [](int, float& sum) { sum = 0.0f; });
    }
  }
}

template <class E>
AM_DEVICE void add_skip_sums(const Strip<E>& strip) {
  constexpr u32 kRuns = E::kSize / 8;
  const u32 thread = afresh(thread_index());
  if (thread >= E::kSize) return;
  float sums[8] = {};
  AM_NO_UNROLL for (i32 t = thread / kRuns; t < strip.chunk.used(); t += 8) {
    float x[8], dy[8];
    strip.x().get_eight(t, thread % kRuns * 8, x);
    strip.dy().get_eight(t, thread % kRuns * 8, dy);
    AM_UNROLL for (int i = 0; i < 8; ++i) sums[i] = fma(x[i], dy[i], sums[i]);
    if constexpr (kHasRemainder<E>) {
      strip.remainder().get_eight(t, thread % kRuns * 8, dy);
      AM_UNROLL for (int i = 0; i < 8; ++i) sums[i] = fma(x[i], dy[i], sums[i]);
    }
  }
  each_skip_sum<E>(strip.p, strip.part, strip.head, strip.feature,
                   [&](int i, float& sum) { sum += sums[i]; });
}

}  // namespace am::ssd
