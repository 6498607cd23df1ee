// Packed sequences for the scans: ranges from offsets, and runs of equal ids.
#pragma once

#include "view.h"

namespace am {

struct Range {
  i64 begin, end;
};

// A value that is the same in every lane, where AMD keeps such values.
AM_DEVICE i64 uniform_wide(i64 value) {
  return i64(u64(u32(uniform(i32(value >> 32)))) << 32 | u32(uniform(i32(value))));
}

template <int STRIDE = 1>
AM_DEVICE i32 wave_min(i32 value) {
  if constexpr (STRIDE < kWave) {
    return wave_min<2 * STRIDE>(min(value, shuffle_xor<STRIDE>(value)));
  } else {
    return uniform(value);
  }
}

// Sequence `index` of `count`, held within `total` positions whatever the offsets are. Index
// `count` is what lies before the first offset, and `count + 1` what lies after the last.
//
// An offset that falls counts as the highest of the 256 before it, so ranges do not overlap. The
// limit keeps the work linear; beyond it bad offsets give bad results, but still within bounds.
AM_DEVICE Range packed_range(const View<1>& offsets, i32 count, i32 index, i64 total) {
  const auto at = [&](i32 i) {
    return min(max(load_index(offsets, offsets.offset(i)), i64(0)), total);
  };
  const i32 own = index < count ? index : index == count ? 0 : count;
  const i64 given = uniform_wide(at(own)), next = uniform_wide(at(min(own + 1, count)));
  i32 lowest = 0;
  AM_NO_UNROLL for (i32 i = max(own - 256, 0) + thread_index() % kWave; i < own; i += kWave) {
    lowest = i32(min(i64(lowest), max(given - at(i), -i64(0x7fffffff))));
  }
  const i64 first = given - wave_min(lowest);
  if (index >= count) return index == count ? Range{0, first} : Range{first, total};
  return {first, max(first, next)};
}

// How many of the `most` ids from `step` on, going in DIRECTION, equal the first.
template <int DIRECTION>
AM_DEVICE i32 run_length(const View<2>& ids, i32 row, i32 step, i32 most) {
  const i64 id = load_index(ids, ids.offset(row, step));
  i32 length = most;
  AM_NO_UNROLL for (i32 i = thread_index() % kWave; i < most; i += kWave) {
    if (load_index(ids, ids.offset(row, step + DIRECTION * i)) != id) length = min(length, i);
  }
  return wave_min(length);
}

}  // namespace am
