// dB and dC of a tile: sums over a block's channels, in a fixed order.
#pragma once

#include "walk.h"

namespace am::scan {

// A lane has FLOATS of dB for its steps of one state, and as many of dC.
template <int LANES, int FLOATS>
struct ChannelSums {
  static constexpr int kWaves = kThreads / kWave;
  static constexpr int kRow = 2 * LANES * FLOATS;
  static constexpr int kPitch = kWaves * kRow;

  // Where the lane leaves its share of the wave's sums for the first state.
  static AM_DEVICE float* place(float* room, i32 time) {
    u32 first = 0;
    AM_UNROLL for (int mask = 1, half = FLOATS; mask < kWave; mask = next_mask(mask), half /= 2)
      first += thread_index() & mask ? half : 0;
    return room + u32(thread_index()) / kWave * kRow + time * FLOATS + first / FLOATS * (kRow / 2) +
           first % FLOATS;
  }

  static AM_DEVICE void add_lanes(float* to, float* values) { fold<1, 2 * FLOATS>(to, values); }

  // Adds the waves, and stores the block's share of each gradient. A barrier must come first.
  static AM_DEVICE void store(const ScanBackwardParams& p, const Channels& channels,
                              const Tile& tile, i32 first, i32 count, const float* room) {
    constexpr int kParts = LANES * FLOATS / kCheckpointSteps;
    const u32 thread = afresh(thread_index()), column = thread % kRow, at = column % (kRow / 2);
    const auto locate = [&](const View<5>& view, const Divisor& bands) {
      const Division group = divide(channels.band, bands);
      const i32 part = group.remainder * p.inputs.band_blocks.value + channels.block_in_band;
      const i64 offset =
          view.offset(part, tile.row, group.quotient, first) + i64(tile.base) * kParts + at;
      return view.present() ? view.as<float>() + offset : nullptr;
    };
    float* const to =
        column < kRow / 2 ? locate(p.db, p.inputs.b_bands) : locate(p.dc, p.inputs.c_bands);
    if (to == nullptr || i32(at / kParts) < tile.lo || i32(at / kParts) >= tile.hi) return;
    const float sign = at % kParts == 0 ? 1.0f : -1.0f;
    for (i32 n = thread / kRow; n < count; n += kThreads / kRow) {
      float sum = 0.0f;
      AM_UNROLL for (int wave = 0; wave < kWaves; ++wave)
        sum += room[(n * kWaves + wave) * kRow + column];
      to[i64(n) * p.inputs.seqlen * kParts] = sign * sum;
    }
  }

  // The bits of a lane's number that tell channels apart.
  static constexpr int next_mask(int mask) { return mask == 1 ? Lane<LANES>::kWidth : 2 * mask; }

  template <int MASK, int COUNT>
  static AM_DEVICE void fold(float* to, float* values) {
    if constexpr (MASK >= kWave) {
      Packed<float, COUNT> sums;
      AM_UNROLL for (int i = 0; i < COUNT; ++i) sums[i] = values[i];
      store_packed(to, sums);
    } else {
      add_halves<MASK, COUNT>(values);
      fold<next_mask(MASK), COUNT / 2>(to, values);
    }
  }
};

}  // namespace am::scan
