// A tile of B or C in shared memory, as float32, for a block of states.
//
// A state's row holds each time lane's first four floats, then each one's next four, and so on, so
// that the lanes of a channel read neighbouring vectors.
#pragma once

#include "elements.h"
#include "number.h"
#include "shared_run.h"
#include "walk.h"

namespace am::scan {

// The most states in a block.
constexpr int kMostStates = 16;

template <class Number, int LANES, int LANE_STEPS>
struct Coefficients {
  static constexpr int kLaneFloats = LANE_STEPS * kParts<Number>;
  static constexpr int kRuns = LANES * kLaneFloats / 8;
  // A state's row of C follows its row of B.
  static constexpr int kOfC = 8 * kRuns, kPitch = 2 * kOfC + 4;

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
      fetch_elements<8>(fetched.words, view, offset + first * stride, stride,
                        bits_within(first, 0, 8, lo, hi));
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
    put_run(place(rows + n * kPitch, run), values);
  }

  static AM_DEVICE float* place(float* row, u32 run) {
    constexpr u32 kLaneRuns = kLaneFloats / 8;
    return row + (run % kLaneRuns * 2 * LANES + run / kLaneRuns) * 4;
  }

  static AM_DEVICE void put_run(float* to, const float* values) {
    store_shared_four(to, values);
    store_shared_four(to + 4 * LANES, values + 4);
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

// Fills the rows of B and C, for one block of states after another.
template <class Rows, bool GENERAL>
class Staging {
 public:
  AM_DEVICE Staging(const ScanInputs& in, const Channels& channels, const Tile& tile, float* rows)
      : in(in), channels(channels), tile(tile), rows(rows) {}

  // Asks for the block of states from `first`, where the tile is whole, aligned and of 16 bits.
  AM_DEVICE void request(i32 first) {
    if (!is_plain()) {
      // Left unset, these would keep their registers all the way round the loop.
      AM_UNROLL for (int i = 0; i < 4 * kItems; ++i) words[i] = 0;
      return;
    }
    const u32 thread = afresh(thread_index()), half = thread / kHalf, run = thread % Rows::kRuns;
    const View<5>& view = half ? in.c : in.b;
    const i32 n = first + thread % kHalf / Rows::kRuns,
              last = min(first + in.state_block, in.dstate) - 1;
    const u32 group = half ? channels.c_group : channels.b_group;
    const u16* from = view.as<u16>() + view.offset(tile.row, group) + (tile.base + 8 * run);
    const i32 stride = view.stride[2];
    AM_UNROLL for (int i = 0; i < kItems; ++i) {
      load_run<4>(words + 4 * i,
                  reinterpret_cast<const u32*>(from + i64(min(n + i * kApart, last)) * stride));
    }
  }

  // Follows `request`. It begins with a barrier, and another must follow it.
  AM_DEVICE void fill(i32 first, i32 count) const {
    const u32 thread = afresh(thread_index());
    if (!is_plain()) return fill_any(thread, first, count);
    const i32 n = thread % kHalf / Rows::kRuns;
    float* const to =
        Rows::place(rows + n * Rows::kPitch + thread / kHalf * Rows::kOfC, thread % Rows::kRuns);
    barrier();
    AM_UNROLL for (int i = 0; i < kItems; i += kAtOnce) {
      float values[8 * kAtOnce];
      unpack_halves<8 * kAtOnce>(in.b.dtype, values, words + 4 * i);
      AM_UNROLL for (int k = 0; k < kAtOnce; ++k) {
        if (n + (i + k) * kApart < count)
          Rows::put_run(to + (i + k) * kApart * Rows::kPitch, values + 8 * k);
      }
    }
  }

 private:
  // Half the threads take B, and half C. Each has the same run of several states.
  static constexpr int kHalf = kThreads / 2, kApart = max(kHalf / Rows::kRuns, 1);
  static constexpr int kItems = GENERAL ? 1 : kMostStates / kApart, kAtOnce = min(kItems, 2);

  AM_DEVICE bool is_plain() const {
    return !GENERAL && in.plain_coefficients && tile.lo == 0 && tile.used_end() == 8 * Rows::kRuns;
  }

  AM_DEVICE void fill_any(u32 thread, i32 first, i32 count) const {
    const Rows b{in.b, tile, in.b.offset(tile.row, channels.b_group, first, tile.base), count,
                 rows};
    const Rows c{in.c, tile, in.c.offset(tile.row, channels.c_group, first, tile.base), count,
                 rows + Rows::kOfC};
    AM_NO_UNROLL for (i32 start = 0; start < Rows::items(count); start += kThreads) {
      const auto from_b = b.fetch(start + thread), from_c = c.fetch(start + thread);
      if (start == 0) barrier();
      b.template put<GENERAL>(start + thread, from_b);
      c.template put<GENERAL>(start + thread, from_c);
    }
  }

  const ScanInputs& in;
  const Channels& channels;
  const Tile& tile;
  float* const rows;
  u32 words[4 * kItems];
};

}  // namespace am::scan
