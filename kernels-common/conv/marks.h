// A token's mark is the number of its taps that count: those within its run, and none if it is
// padding. Taps that do not count are skipped, not multiplied by zero, since they may hold NaN.
//
// In a backward pass the tokens that see an initial state have no taps either: edges.h has them.
#pragma once

#include "conv/sequences.h"
#include "divisor.h"

namespace am::conv {

AM_DEVICE i32 mark_by_id(const ConvMarksParams& p, i32 row, i32 t) {
  const auto id_at = [&](i32 time) { return load_index(p.seq_idx, p.seq_idx.offset(row, time)); };
  const i64 id = id_at(t);
  if (id < 0) return 0;
  i32 taps = 1;
  while (taps < p.width && taps <= t && id_at(t - taps) == id) ++taps;
  return p.skips_heads && taps < p.width && taps > t ? 0 : taps;
}

AM_DEVICE i32 mark_by_offset(const ConvMarksParams& p, i64 position, i32 t) {
  const Range all = covered(p.offsets);
  if (position < all.start || position >= all.end) return 0;
  const i64 age = position - bisect(p.offsets, all, [=](i32, i64 cut) { return position >= cut; }).start;
  if (p.skips_heads && age < p.width - 1 && age <= t) return 0;
  return i32(min(age + 1, i64(min(t + 1, p.width))));
}

// A thread owns a token.
AM_DEVICE void mark(const ConvMarksParams& p, u32 block) {
  const Division at = divide(block, p.blocks_per_row);
  const i32 row = at.quotient, t = at.remainder * p.threads + thread_index();
  if (t >= p.seqlen) return;
  const i64 position = i64(row) * p.seqlen + t;
  p.marks.data[position] = u8(p.seq_idx.present() ? mark_by_id(p, row, t) : mark_by_offset(p, position, t));
}

// The marks of one row, whether or not they were written down.
class RowMarks {
 public:
  AM_DEVICE RowMarks(const ConvBulkParams& p, i32 row)
      : p(p), origin(i64(row) * p.seqlen), first(p.skipped_tokens), end(p.seqlen) {}

  // A forward pass writes none for `cu_seqlens`: it needs only its padding.
  static AM_DEVICE RowMarks forward(const ConvBulkParams& p, i32 row) {
    RowMarks marks(p, row);
    if (p.offsets.values.present()) {
      const Range all = covered(p.offsets);
      marks.first = i32(clamp(all.start - marks.origin, 0, p.seqlen));
      marks.end = i32(clamp(all.end - marks.origin, 0, p.seqlen));
    }
    return marks;
  }

  AM_DEVICE i32 at(i32 t) const {
    if (t < first || t >= end) return 0;
    return p.marks.present() ? p.marks.data[origin + t] : min(t + 1, p.filter.width);
  }

  // COUNT marks below 16, from token `t` on.
  template <int COUNT>
  struct Several {
    u64 nibbles;

    AM_DEVICE i32 operator[](int i) const { return i32(nibbles >> (4 * i)) & 15; }
  };

  template <int COUNT>
  AM_DEVICE Several<COUNT> several(i32 t) const {
    static_assert(COUNT <= 16, "they must fit one word");
    u64 nibbles = 0;
    if (p.marks.present()) {
      AM_UNROLL for (int i = 0; i < COUNT; ++i) {
        const i32 mark = p.marks.data[origin + min(max(t + i, 0), end - 1)];
        nibbles |= u64(u32(t + i) < u32(end) ? mark : 0) << (4 * i);
      }
    } else if (t >= max(first, p.filter.width - 1) && t + COUNT <= end) {
      nibbles = u64(0x11111111u * p.filter.width) * 0x100000001ull;
    } else {
      AM_NO_UNROLL for (int i = 0; i < COUNT; ++i) nibbles |= u64(at(t + i)) << (4 * i);
    }
    return {nibbles};
  }

 private:
  const ConvBulkParams& p;
  i64 origin;
  i32 first, end;
};

}  // namespace am::conv
