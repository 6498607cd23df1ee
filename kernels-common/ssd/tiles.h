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
};

// A thread's part in copying one chunk after another in the background, from a source that has
// the tile's own dtype, is aligned in whole runs, and has 32-bit strides.
template <class E>
class Stream {
 public:
  AM_DEVICE Stream(const Source& source, u32 thread) : view(source.view), thread(thread) {
    const i64 offset =
        i64(source.row) * i32(view.stride[0]) + i64(source.head) * i32(view.stride[2]);
    const i32 feature = source.first + thread % kRuns * kRun;
    pitch = i32(view.stride[1]) * i32(kBytes), features = source.total - feature;
    start = view.data + (offset + feature) * kBytes + i64(thread / kRuns) * pitch;
  }

  // The tile of features that is `n` tiles after the source's first.
  AM_DEVICE void copy(typename E::Tile& tile, const Chunk& chunk, int n = 0) const {
    const i32 first = thread / kRuns, rows = n * E::kSize < features ? chunk.used() - first : 0;
    AM_UNROLL for (i32 i = 0; i < E::kSize; i += E::kThreads / kRuns) {
      const i32 within = i % E::kSwizzledRows;
      u8* to = static_cast<u8*>(tile.run(first + within, thread % kRuns)) +
               (i - within) * E::kSize * kBytes;
      copy_async(to, start + i64(chunk.start + i) * pitch + n * E::kSize * kBytes, i < rows,
                 view.data);
    }
  }

 private:
  static constexpr u32 kBytes = E::kCopied == kF32 ? 4 : 2, kRun = 16 / kBytes,
                       kRuns = E::kSize / kRun;

  const View<4>& view;
  const u32 thread;
  const u8* start;
  i32 pitch, features;
};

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
AM_DEVICE void load_steps(Step* to, const Step* row, const Chunk& chunk) {
  const i32 thread = afresh(thread_index());
  if (thread < E::kSize)
    copy_async(to + thread, row + min(chunk.start + thread, chunk.end - 1), true, row);
}

// Copies the wave's 16 rows of a tile as they lie, to or from a tile in global memory.
template <class E, class Move>
AM_DEVICE void each_run_of_strip(Move move) {
  constexpr int kStrip = sizeof(typename E::Tile) / E::kSize * 16;
  const int first = E::first_row() / 16 * kStrip + 16 * (afresh(thread_index()) & (kWave - 1));
  AM_UNROLL for (int at = 0; at < kStrip; at += 16 * kWave) move(first + at);
}

}  // namespace am::ssd
