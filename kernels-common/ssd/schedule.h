// Cuts a packed row into chunks, by the rules of src/ops/ssd/mod.rs. A block does one row.
//
// Chunks are counted from the last restart, so no product mixes the tokens of two sequences.
#pragma once

#include "chunks.h"

namespace am::ssd {

// Combines the values of the threads before this one, starting from zero.
template <class Combine>
AM_DEVICE i64 scan_block(i64 own, i32 threads, Combine combine) {
  i64* values = shared_memory<i64>();
  barrier();
  values[thread_index()] = own;
  AM_NO_UNROLL for (i32 by = 1; by < threads; by *= 2) {
    barrier();
    if (thread_index() >= by) own = combine(values[thread_index() - by], own);
    barrier();
    values[thread_index()] = own;
  }
  barrier();
  return thread_index() == 0 ? 0 : values[thread_index() - 1];
}

AM_DEVICE i64 larger(i64 a, i64 b) { return max(a, b); }

// One thread's share of `count` things.
AM_DEVICE Range strip_of(i32 count, i32 threads) {
  const i64 each = ceil_div(u32(count), u32(threads));
  return {min(thread_index() * each, i64(count)), min((thread_index() + 1) * each, i64(count))};
}

// Copies offsets, made to rise and to stay within `total`.
AM_DEVICE void bound_offsets(const SsdOffsets& offsets, i64* to, i64 total, i32 threads) {
  const Range strip = strip_of(offsets.count, threads);
  const auto at = [&](i64 i) {
    return min(load_index(offsets.given, offsets.given.offset(i)), total);
  };
  i64 highest = 0;
  AM_NO_UNROLL for (i64 i = strip.begin; i < strip.end; ++i) highest = max(highest, at(i));
  highest = scan_block(highest, threads, larger);
  AM_NO_UNROLL for (i64 i = strip.begin; i < strip.end; ++i) to[i] = highest = max(highest, at(i));
}

// Follows rising offsets along rising positions.
struct Follower {
  const i64* offsets;
  i32 count;
  // How many are at or before the position, and the two on either side of it.
  i32 rank = 0;
  i64 before = -1, after = -1;

  AM_DEVICE void move_to(i64 position) {
    if (position < after) return;
    for (i32 end = count; rank < end;) {
      const i32 middle = rank + (end - rank) / 2;
      if (offsets[middle] <= position)
        rank = middle + 1;
      else
        end = middle;
    }
    before = rank > 0 ? offsets[rank - 1] : -1;
    after = rank < count ? offsets[rank] : i64(~u64(0) >> 1);
  }

  AM_DEVICE i32 holder() const { return rank < count ? rank - 1 : -1; }
};

// Calls `visit(token, is_cut, origin, closed, rank)` for each token of a strip. `closed` is the
// range that ends before the token. The place after the last token counts as one more.
template <class Visit>
AM_DEVICE void each_token(const SsdScheduleParams& p, i32 row, const Range& strip, Visit visit) {
  Follower sequences{p.sequences.bounded.as<i64>() + i64(row) * p.sequences.count,
                     p.sequences.count};
  Follower ends{p.ends.bounded.as<i64>() + i64(row) * p.ends.count, p.ends.count};
  i64 previous_id = 0;
  i32 closed = -1;
  bool was_padding = false;
  AM_NO_UNROLL for (i32 token = max(i32(strip.begin) - 1, 0); token < strip.end; ++token) {
    const i64 position = i64(row) * p.layout.seqlen + token;
    const bool is_past = token == p.layout.seqlen;
    const i64 id =
        p.seq_idx.present() && !is_past ? load_index(p.seq_idx, p.seq_idx.offset(row, token)) : 0;
    sequences.move_to(position);
    ends.move_to(position);
    const bool restart = p.sequences.count > 0,
               padding = id < 0 || (restart && sequences.holder() < 0);
    i32 origin = id != previous_id || is_past ? kZero
                 : token > 0                  ? kCarried
                 : restart                    ? kZero
                                              : row;
    if (sequences.before == position && !is_past) origin = sequences.holder();
    if (padding) origin = kPadding;
    const bool is_cut = token == 0 || is_past || closed >= 0 || padding != was_padding ||
                        (!padding && origin != kCarried);
    if (token >= strip.begin) visit(token, is_cut, origin, closed, ends.rank);
    previous_id = id;
    was_padding = padding;
    closed = ends.after == position + 1 ? ends.holder() : -1;
  }
}

AM_DEVICE void schedule(const SsdScheduleParams& p, u32 row) {
  const i32 seqlen = p.layout.seqlen, size = p.layout.chunk_size;
  AM_NO_UNROLL for (int which = 0; which < 2; ++which) {
    const SsdOffsets& offsets = which == 0 ? p.sequences : p.ends;
    if (offsets.count > 0)
      bound_offsets(offsets, offsets.bounded.as<i64>() + i64(row) * offsets.count, p.tokens,
                    p.threads);
  }
  barrier();

  // A strip's chunks are those from its first cut on, and those that an earlier cut leads to.
  const Range strip = strip_of(seqlen + 1, p.threads);
  const auto starts_in = [&](i32 cut, i32 from, i32 to) {
    return ceil_div(u32(to - cut), u32(size)) - ceil_div(u32(from - cut), u32(size));
  };
  i32 first_cut = strip.end, cut = -1, count = 0;
  each_token(p, row, strip, [&](i32 token, bool is_cut, i32, i32, i32) {
    if (is_cut) first_cut = min(first_cut, token), cut = token;
    count += cut >= 0 && ((token - cut) & (size - 1)) == 0;
  });
  cut = scan_block(max(cut, 0), p.threads, larger);
  count += starts_in(cut, strip.begin, first_cut);
  i32 index = scan_block(count, p.threads, [](i64 a, i64 b) { return a + b; });

  Chunk* table = p.layout.table.as<Chunk>() + i64(row) * seqlen;
  each_token(p, row, strip, [&](i32 token, bool is_cut, i32 origin, i32 closed, i32 rank) {
    if (is_cut) cut = token;
    if (((token - cut) & (size - 1)) != 0) return;
    if (index > 0) {
      Chunk& before = table[index - 1];
      before.end = token, before.closes = closed, before.continues = origin == kCarried;
    }
    if (token == seqlen) {
      p.layout.counts.as<i32>()[row] = index;
      return;
    }
    // Chunks that need a slot are a whole chunk, an offset or a row apart.
    Chunk& own = table[index++];
    own.start = token, own.origin = origin,
    own.slot = row * p.layout.plain_chunks + u32(token) / size + rank;
  });
}

}  // namespace am::ssd
