// The way out for a tile of the output, tokens by features.
//
// A state too large for one launch is taken in slices, and all but the last leave their sum in
// `carry`. The last adds the skip connection, applies the gate, and rounds once.
#pragma once

#include "tiles.h"

namespace am::ssd {

template <class E>
AM_DEVICE void emit(const SsdEmit& to, const SsdLayout& layout, i32 row, const Chunk& chunk,
                    i32 head, i32 first, const typename E::WideTile& results,
                    const typename E::Tile& x) {
  constexpr u32 kRuns = E::kSize / 8;
  const u32 thread = afresh(thread_index());
  const i32 column = thread % kRuns * 8, feature = first + column, count = layout.headdim - feature;
  if (count <= 0) return;
  float skips[8] = {};
  if (to.is_last && to.d.present() && chunk.used() > 0)
    Eight::read(skips, to.d, to.d.offset(0, 0, head, feature), count);
  AM_NO_UNROLL for (i32 t = thread / kRuns; t < chunk.length(); t += E::kThreads / kRuns) {
    const auto at = [&](const View<4>& view) {
      return view.offset(row, chunk.start + t, head, feature);
    };
    float values[8], other[8];
    results.get_eight(t, column, values);
    if (!to.is_first) {
      load_run<8>(other, to.carry.as<float>() + at(to.carry));
      AM_UNROLL for (int i = 0; i < 8; ++i) values[i] += other[i];
    }
    if (!to.is_last) {
      store_run<8>(to.carry.as<float>() + at(to.carry), values);
      continue;
    }
    if (to.d.present()) {
      x.get_eight(t, column, other);
      AM_UNROLL for (int i = 0; i < 8; ++i) values[i] = fma(skips[i], other[i], values[i]);
    }
    if (to.z.present()) {
      const i32 used = chunk.used() > 0 ? count : 0;
      Eight::read(other, to.z, at(to.z), used);
      if (E::kFine && to.dout.present()) {
        float dout[8];
        Eight::read(dout, to.dout, at(to.dout), used);
        AM_UNROLL for (int i = 0; i < 8; ++i) {
          const float open = sigmoid(other[i]);
          values[i] *= dout[i] * silu_slope(other[i], open);
          dout[i] *= other[i] * open;
        }
        store_run<8>(to.dungated.as<float>() + at(to.dungated), dout);
      } else {
        AM_UNROLL for (int i = 0; i < 8; ++i) values[i] *= silu(other[i]);
      }
    }
    Eight::write(to.out, at(to.out), count, values);
  }
}

}  // namespace am::ssd
