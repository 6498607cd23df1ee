// Brings a chunk's tokens into shared memory. What a tile lacks is zero.
#pragma once

#include "async_copy.h"
#include "chunks.h"
#include "elements.h"
#include "engine.h"

namespace am::ssd {

// Up to eight features of one token, from a tensor whose last axis is the features.
struct Eight {
  u32 words[8] = {};
  bool is_run = false;

  AM_DEVICE void fetch(const View<4>& view, i64 offset, i32 count) {
    is_run = count >= 8 && view.is_aligned_along(3);
    if (is_run) {
      fetch_run(words, view, offset);
    } else if (count > 0) {
      fetch_elements<8>(words, view, offset, view.stride[3], (1u << min(count, 8)) - 1);
    }
  }

  AM_DEVICE void widen(const View<4>& view, float* to) const {
    is_run ? widen_run(to, view.dtype, words) : widen_elements<8>(to, view.dtype, words);
  }

  static AM_DEVICE void read(float* to, const View<4>& view, i64 offset, i32 count) {
    Eight eight;
    eight.fetch(view, offset, count);
    eight.widen(view, to);
  }

  static AM_DEVICE void write(const View<4>& view, i64 offset, i32 count, const float* from) {
    if (count >= 8 && view.is_aligned_along(3)) return store_aligned<8>(view, offset, from);
    AM_UNROLL for (int i = 0; i < 8; ++i) {
      if (i < count) store(view, offset + i * view.stride[3], from[i]);
    }
  }
};

// A tile's worth of features of a (batch, seqlen, heads or groups, features) tensor.
struct Source {
  const View<4>& view;
  i32 row, head, first, total;

  AM_DEVICE Source in(const View<4>& other) const { return {other, row, head, first, total}; }
};

// Plans give a fine engine one stage. Knowing that makes the address of each tile a constant.
template <class E>
AM_DEVICE i32 stages_for(i32 planned) {
  return E::kFine ? 1 : planned;
}

// A thread's part in copying one chunk after another in the background, from a source that is
// aligned in whole runs and has 32-bit strides. It has the tile's own dtype, unless `split_copy`
// follows.
template <class E>
class Stream {
 public:
  AM_DEVICE Stream(const Source& source, u32 thread) : view(source.view), thread(thread) {
    const i64 offset =
        i64(source.row) * i32(view.stride[0]) + i64(source.head) * i32(view.stride[2]);
    // Elements of half the size leave the second half of the runs zero.
    const i32 within = thread % kRuns * (bytes() < kBytes ? 2 * kRun : kRun),
              feature = source.first + within;
    pitch = i32(view.stride[1]) * bytes(),
    features = within < E::kSize ? source.total - feature : 0;
    start = view.data + (offset + feature) * bytes() + i64(thread / kRuns) * pitch;
  }

  // The tile of features that is `n` tiles after the source's first.
  AM_DEVICE void copy(typename E::Tile& tile, const Chunk& chunk, int n = 0) const {
    const i32 first = thread / kRuns, rows = n * E::kSize < features ? chunk.used() - first : 0;
    const u8* from = start + i64(chunk.start) * pitch;
    AM_UNROLL for (i32 i = 0; i < E::kSize; i += kRowsAtOnce, from += i64(kRowsAtOnce) * pitch) {
      const i32 within = i % E::kSwizzledRows;
      u8* to =
          static_cast<u8*>(tile.run(first + within, thread % kRuns)) + (i - within) * E::kRowBytes;
      copy_async(to, from + n * E::kSize * bytes(), i < rows, view.data);
    }
  }

  // Asks the cache for the first tile that `copy` will read.
  AM_DEVICE void expect(const Chunk& chunk) const {
    const i32 i = thread % (E::kSize / kRowsAtOnce) * kRowsAtOnce;
    if (features > 0 && i + i32(thread / kRuns) < chunk.used())
      prefetch(start + i64(chunk.start + i) * pitch);
  }

 private:
  static constexpr i32 kBytes = E::kCopied == kF32 ? 4 : 2;
  static constexpr u32 kRun = 16 / kBytes, kRuns = E::kSize / kRun;
  static constexpr i32 kRowsAtOnce = E::kThreads / kRuns;

  AM_DEVICE i32 bytes() const { return E::kSplitsCopies && view.dtype != kF32 ? 2 : kBytes; }

  const View<4>& view;
  const u32 thread;
  const u8* start;
  i32 pitch, features;
};

// Turns a tile that a `Stream` has filled into its parts, in place.
template <class E>
AM_DEVICE void split_copy(typename E::Tile& tile, i32 dtype) {
  if (dtype == kBF16 && sizeof(tile) == 2 * E::kSize * E::kRowBytes) return;
  constexpr u32 kRuns = E::kSize / 8, kRowsAtOnce = E::kThreads / kRuns,
                kEach = E::kSize / kRowsAtOnce;
  const u32 thread = u32(afresh(thread_index())) % E::kThreads, run = thread % kRuns;
  u32 words[kEach][8];
  AM_UNROLL for (u32 i = 0; i < 2 * kEach; ++i) {
    const void* from =
        tile.run(thread / kRuns + i / 2 * kRowsAtOnce, dtype == kF32 ? 2 * run + i % 2 : run);
    load_run<4>(words[i / 2] + i % 2 * 4, static_cast<const u32*>(from));
  }
  wave_barrier();
  const auto put = [&](u32 i, const float* values) {
    tile.put_eight(thread / kRuns + i * kRowsAtOnce, 8 * run, values);
  };
  float values[8];
  if (dtype == kF32) {
    AM_UNROLL for (u32 i = 0; i < kEach; ++i) widen_run(values, kF32, words[i]), put(i, values);
  } else {
    AM_UNROLL for (u32 i = 0; i < kEach; ++i) unpack_halves<8>(dtype, values, words[i]),
        put(i, values);
  }
}

// Comes after the barrier that shares the copies into `place(i)`, of `dtype(i)`, for the `count`
// values of `i`. Every thread of the block makes the call.
template <class E, class Place, class Describe>
AM_DEVICE void split_copies(const SsdLayout& layout, i32 count, Place place, Describe dtype) {
  if constexpr (E::kSplitsCopies) {
    if (!layout.copyable) return;
    AM_NO_UNROLL for (i32 i = 0; i < count; ++i) split_copy<E>(*place(i), dtype(i));
    E::publish();
    barrier();
  }
}

// For any source.
template <class E>
AM_DEVICE void convert_tile(typename E::Tile& tile, const Source& source, const Chunk& chunk,
                            u32 thread) {
  constexpr u32 kRuns = E::kSize / 8, kRowsAtOnce = E::kThreads / kRuns;
  constexpr int kInFlight = E::kFine ? E::kSize / kRowsAtOnce : 1;
  const i32 column = thread % kRuns * 8, feature = source.first + column;
  const View<4>& view = source.view;
  AM_NO_UNROLL for (i32 first = thread / kRuns; first < E::kSize;
                    first += kInFlight * kRowsAtOnce) {
    Eight fetched[kInFlight];
    AM_UNROLL for (int i = 0; i < kInFlight; ++i) {
      const i32 row = first + i * kRowsAtOnce;
      const i32 count = row < chunk.used() ? source.total - feature : 0;
      fetched[i].fetch(view, view.offset(source.row, chunk.start + row, source.head, feature),
                       count);
    }
    AM_UNROLL for (int i = 0; i < kInFlight; ++i) {
      float values[8];
      fetched[i].widen(view, values);
      tile.put_eight(first + i * kRowsAtOnce, column, values);
    }
  }
}

// Fills `place(i)` from `source(i)` for the `count` values of `i`.
template <class E, class Place, class Describe>
AM_DEVICE void convert_tiles(i32 count, const Chunk& chunk, Place place, Describe source) {
  const u32 thread = u32(afresh(thread_index())) % E::kThreads;
  AM_NO_UNROLL for (i32 i = 0; i < count; ++i) convert_tile<E>(*place(i), source(i), chunk, thread);
  E::publish();
}

// Tokens past the chunk's end repeat its last, so that the decay stays put. Their inputs are zero.
template <class E>
AM_DEVICE void load_steps(Step* to, const Step* row, const Chunk& chunk,
                          i32 thread = afresh(thread_index())) {
  if (thread < E::kSize)
    copy_async(to + thread, row + min(chunk.start + thread, chunk.end - 1), true, row);
}

// Copies the wave's 16 rows of a tile as they lie, to or from a tile in global memory.
template <class E, class Move>
AM_DEVICE void each_run_of_strip(Move move) {
  constexpr int kStrip = 16 * E::kRowBytes, kPlane = E::kSize * E::kRowBytes;
  const int first = E::first_row() / 16 * kStrip + 16 * (afresh(thread_index()) & (kWave - 1));
  AM_UNROLL for (int plane = 0; plane < int(sizeof(typename E::Tile)); plane += kPlane) {
    AM_UNROLL for (int at = 0; at < kStrip; at += 16 * kWave) move(plane + first + at);
  }
}

}  // namespace am::ssd
