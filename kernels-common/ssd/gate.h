// The gate's backward pass. Blocks take a row's chunks in turn, for one head.
#pragma once

#include "tiles.h"

namespace am::ssd {

constexpr i32 kGateThreads = 256;

// `ungated` has y, and gets its gradient: less what goes to `rounded`, if that is given. Both have
// their features padded to whole runs, which get zeros.
AM_DEVICE void gate(const SsdGateParams& p, u32 block) {
  const Division head = divide(block, p.heads), turn = divide(head.quotient, p.turns);
  const Row row{p.layout, i32(turn.quotient)};
  AM_NO_UNROLL for (i32 k = turn.remainder; k < row.count; k += p.turns.value) {
    const Chunk chunk = row[k];
    AM_NO_UNROLL for (u32 i = thread_index(); i < chunk.length() * p.runs.value;
                      i += kGateThreads) {
      const Division token = divide(i, p.runs);
      const i32 feature = 8 * token.remainder, count = p.layout.headdim - feature;
      const auto at = [&](const View<4>& view) {
        return view.offset(row.index, chunk.start + token.quotient, head.remainder, feature);
      };
      Eight fetched[2];
      fetched[0].fetch(p.z, at(p.z), chunk.used() > 0 ? count : 0);
      fetched[1].fetch(p.dout, at(p.dout), chunk.used() > 0 ? count : 0);
      float y[8], z[8], dout[8];
      load_aligned<8>(y, p.ungated, at(p.ungated));
      fetched[0].widen(p.z, z), fetched[1].widen(p.dout, dout);
      AM_UNROLL for (int j = 0; j < 8; ++j) {
        const float open = sigmoid(z[j]);
        y[j] *= dout[j] * silu_slope(z[j], open);
        dout[j] *= z[j] * open;
      }
      if (p.rounded.present()) {
        Packed<u32, 4> words;
        pack_halves<8>(p.rounded.dtype, words.value, dout);
        store_packed(reinterpret_cast<u32*>(p.rounded.address(at(p.rounded))), words);
        float rounded[8];
        unpack_halves<8>(p.rounded.dtype, rounded, words.value);
        AM_UNROLL for (int j = 0; j < 8; ++j) dout[j] -= rounded[j];
      }
      store_aligned<8>(p.ungated, at(p.ungated), dout);
      Eight::write(p.dz, at(p.dz), count, y);
    }
  }
}

}  // namespace am::ssd
