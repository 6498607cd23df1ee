// A tile of B or C in shared memory, as float32, for a block of states.
//
// A state's row holds each time lane's first four floats, then each one's next four, and so on, so
// that the lanes of a channel read neighbouring vectors.
#pragma once

#include "elements.h"
#include "number.h"
#include "walk.h"

namespace am::scan {

template <class Number, int LANES, int LANE_STEPS>
struct Coefficients {
  static constexpr int kLaneFloats = LANE_STEPS * kParts<Number>;
  static constexpr int kRuns = LANES * kLaneFloats / 8;
  static constexpr int kPitch = 8 * kRuns + 4;

  // The number of runs of 8 floats that `put` takes for `count` states, when 16 at a time are
  // dealt to neighbouring threads.
  static AM_DEVICE i32 items(i32 count) { return (count + 15) / 16 * 16 * kRuns; }

  const View<5>& view;
  const Tile& tile;
  // The offset of the first state's window, and the number of states.
  const i64 origin;
  const i32 count;
  float* const rows;

  struct Fetched {
    u32 words[8] = {};
  };

  AM_DEVICE Fetched fetch(u32 item) const {
    Fetched fetched;
    const i32 n = state_of(item), first = 8 * run_of(item);
    if (n >= count || !view.present()) return fetched;
    const i32 lo = tile.lo * kParts<Number>, hi = tile.used_end() * kParts<Number>;
    const i64 stride = view.stride[2 + kParts<Number>], offset = origin + n * view.stride[2];
    if (!is_direct()) {
      fetch_elements<8>(fetched.words, view, offset + first * stride, stride, bits_within(first, 0, 8, lo, hi));
    } else if (first >= lo && first < hi) {
      fetch_run(fetched.words, view, offset + first);
    }
    return fetched;
  }

  // MAY_BE_ABSENT: a constant B or C has no tile, and counts as 1 here.
  template <bool MAY_BE_ABSENT>
  AM_DEVICE void put(u32 item, const Fetched& fetched) const {
    const i32 n = state_of(item), run = run_of(item);
    if (n >= count) return;
    float values[8];
    if (MAY_BE_ABSENT && !view.present()) {
      AM_UNROLL for (int i = 0; i < 8; ++i) values[i] = i % kParts<Number> == 0 ? 1.0f : 0.0f;
    } else if (is_direct()) {
      widen_run(values, view.dtype, fetched.words);
    } else {
      widen_elements<8>(values, view.dtype, fetched.words);
    }
    constexpr u32 kLaneRuns = kLaneFloats / 8;
    float* to = rows + n * kPitch + (run % kLaneRuns * 2 * LANES + run / kLaneRuns) * 4;
    store_run<4>(to, values);
    store_run<4>(to + 4 * LANES, values + 4);
  }

  // A lane's steps of one state. `row` is that state's row, plus 4 floats for each earlier lane.
  static AM_DEVICE void read(Number* to, const float* row) {
    constexpr int kAtOnce = 4 / kParts<Number>;
    AM_UNROLL for (int i = 0; i < LANE_STEPS; i += kAtOnce) {
      load_run<kAtOnce>(to + i, reinterpret_cast<const Number*>(row + i / kAtOnce * 4 * LANES));
    }
  }

  AM_DEVICE bool is_direct() const {
    return kParts<Number> == 1 && view.is_aligned_along(3) && ((tile.lo | tile.hi) & 7) == 0;
  }

  // Neighbouring threads go along whichever axis memory has dense.
  AM_DEVICE i32 state_of(u32 item) const {
    return view.stride[2] == 1 ? item / (16 * kRuns) * 16 + item % 16 : item / kRuns;
  }

  AM_DEVICE u32 run_of(u32 item) const { return (view.stride[2] == 1 ? item / 16 : item) % kRuns; }
};

// Fills the rows of B and then those of C for states [first, first + count), between barriers.
template <class Rows, bool GENERAL, int IN_FLIGHT>
AM_DEVICE void stage_coefficients(const ScanInputs& in, const Channels& channels, const Tile& tile, i32 first,
                                  i32 count, float* rows) {
  const auto describe = [&](const View<5>& view, const Divisor& bands, float* to) {
    return Rows{view, tile, view.offset(tile.row, divide(channels.band, bands).quotient, first, tile.base), count, to};
  };
  const Rows b = describe(in.b, in.b_bands, rows);
  const Rows c = describe(in.c, in.c_bands, rows + in.state_block * Rows::kPitch);
  const i32 thread = afresh(thread_index());
  AM_NO_UNROLL for (i32 start = 0; start < Rows::items(count); start += IN_FLIGHT * kThreads) {
    typename Rows::Fetched fetched[IN_FLIGHT][2];
    AM_UNROLL for (int i = 0; i < IN_FLIGHT; ++i) {
      fetched[i][0] = b.fetch(start + i * kThreads + thread);
      fetched[i][1] = c.fetch(start + i * kThreads + thread);
    }
    if (start == 0) barrier();
    AM_UNROLL for (int i = 0; i < IN_FLIGHT; ++i) {
      b.template put<GENERAL>(start + i * kThreads + thread, fetched[i][0]);
      c.template put<GENERAL>(start + i * kThreads + thread, fetched[i][1]);
    }
  }
}

}  // namespace am::scan
