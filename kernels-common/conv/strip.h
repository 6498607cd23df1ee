// Short runs of one channel's values, whose length is known only at run time.
#pragma once

#include "piece.h"

namespace am::conv {

// The loads that a thread has in flight from one strip.
constexpr int kBatch = 4;

// Elements along the last axis of a tensor.
template <int N>
struct Strip {
  const View<N>& view;
  i64 origin;

  // Those of kBatch elements from `first` on that lie in [0, count); the rest are zero.
  AM_DEVICE Piece<kBatch> fetch(i32 first, i32 count) const {
    Piece<kBatch> piece;
    piece.gather(view, at(first), view.stride[N - 1], -first, count - first);
    return piece;
  }

  AM_DEVICE i64 at(i32 index) const { return origin + index * view.stride[N - 1]; }
  AM_DEVICE float get(i32 index) const { return load(view, at(index)); }
  AM_DEVICE void set(i32 index, float value) const { store(view, at(index), value); }

  // Calls `use(i, value)` for i = 0 .. count - 1, in order.
  template <class Use>
  AM_DEVICE void each(i32 count, Use use) const {
    AM_NO_UNROLL for (i32 first = 0; first < count; first += kBatch) visit(fetch(first, count), first, count, use);
  }

  template <class Use>
  AM_DEVICE void visit(const Piece<kBatch>& piece, i32 first, i32 count, Use use) const {
    float values[kBatch];
    piece.widen(view, values);
    AM_UNROLL for (int i = 0; i < kBatch; ++i) {
      if (first + i < count) use(first + i, values[i]);
    }
  }

  AM_DEVICE Strip from(i32 index) const { return {view, at(index)}; }
};

// An array of a thread's own in shared memory, for blocks of one wave.
struct LaneArray {
  i32 first;

  AM_DEVICE float& operator[](i32 index) const {
    return shared_memory<float>()[(first + index) * kWave + thread_index()];
  }
};

}  // namespace am::conv
