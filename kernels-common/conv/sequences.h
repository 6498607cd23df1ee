// Packed sequences and their slots, from index tensors that nobody has checked.
#pragma once

#include "view.h"

namespace am::conv {

// Positions among all the tokens of a batch.
struct Range {
  i64 start, end;
};

AM_DEVICE i64 clamp(i64 value, i64 low, i64 high) { return min(max(value, low), high); }

AM_DEVICE void prefetch_index(const View<1>& view, i32 index) {
  if (view.present())
    prefetch(view.data + view.offset(index) * (view.dtype == kI64   ? 8
                                               : view.dtype == kI32 ? 4
                                                                    : 1));
}

// From the first offset to the last. Tokens outside are padding.
AM_DEVICE Range covered(const ConvOffsets& offsets) {
  const i64 first = load_index(offsets.values, 0);
  const i64 last = load_index(offsets.values, offsets.values.offset(offsets.sequences));
  const i64 start = clamp(first, 0, offsets.tokens);
  return {start, clamp(last, start, offsets.tokens)};
}

// Halves `range` down to one sequence, going up wherever `is_later(sequence, its start)`. Each cut
// is clamped to what is left, so sequences never overlap, even if the offsets are out of order.
template <class IsLater>
AM_DEVICE Range bisect(const ConvOffsets& offsets, Range range, IsLater is_later) {
  for (i32 low = 0, high = offsets.sequences; high - low > 1;) {
    const i32 middle = low + (high - low) / 2;
    const i64 cut =
        clamp(load_index(offsets.values, offsets.values.offset(middle)), range.start, range.end);
    if (is_later(middle, cut)) {
      low = middle;
      range.start = cut;
    } else {
      high = middle;
      range.end = cut;
    }
  }
  return range;
}

AM_DEVICE Range range_of(const ConvOffsets& offsets, i32 sequence) {
  return bisect(offsets, covered(offsets), [=](i32 middle, i64) { return sequence >= middle; });
}

// The same for under 2^30 sequences and 2^31 tokens, in one trip to memory: each lane loads one
// cut. Every lane of the wave must call this.
AM_DEVICE Range range_by_wave(const ConvOffsets& offsets, i32 sequence) {
  const i32 lane = thread_index() % kWave;
  i32 wanted = lane == 0 ? 0 : offsets.sequences, cuts = 2;
  u32 later = 0;
  AM_NO_UNROLL for (i32 low = 0, high = offsets.sequences; high - low > 1; ++cuts) {
    const i32 middle = low + (high - low) / 2;
    if (lane == cuts) wanted = middle;
    later |= u32(sequence >= middle) << cuts;
    if (sequence >= middle)
      low = middle;
    else
      high = middle;
  }
  const i32 own =
      i32(clamp(load_index(offsets.values, offsets.values.offset(wanted)), 0, offsets.tokens));
  i32 start = shuffle(own, 0), end = max(shuffle(own, 1), start);
  AM_NO_UNROLL for (i32 i = 2; i < cuts; ++i) {
    const i32 cut = min(max(shuffle(own, i), start), end);
    if (later >> i & 1)
      start = cut;
    else
      end = cut;
  }
  return {start, end};
}

// A sequence's row in a tensor of states, or -1 if it is padding.
AM_DEVICE i64 slot_of(const ConvSlots& slots, i32 sequence) {
  if (!slots.indices.present()) return sequence;
  const i64 slot = load_index(slots.indices, slots.indices.offset(sequence));
  const bool padding =
      u64(slot) >= slots.count || slot == slots.padding[0] || slot == slots.padding[1];
  return padding ? -1 : slot;
}

// The likely slot, for a prefetch alone.
AM_DEVICE i64 expected_slot(const ConvSlots& slots, i32 sequence) {
  if (!slots.indices.present()) return sequence;
  const i64 slot = peek_index(slots.indices, slots.indices.offset(sequence));
  return u64(slot) < slots.count ? slot : 0;
}

}  // namespace am::conv
