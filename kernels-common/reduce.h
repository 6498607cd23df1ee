// out[i] = sum over parts of partials[part, i], for several tensors in one launch.
//
// A block owns a run of columns of one tensor. `lanes` of its threads share each column: a thread
// adds every `lanes`-th part, and the first then adds their results in order.
#pragma once

#include "view.h"

namespace am::reduce {

constexpr i32 kThreads = 256;

// The offset in `out` of the element whose row-major number is `index`.
AM_DEVICE i64 locate(const ReduceSum& sum, u64 index) {
  i64 offset = 0;
  AM_NO_UNROLL for (int axis = 4; index != 0; --axis) {
    const u64 size = sum.sizes[axis];
    const u64 outer = index < size ? 0 : index / size;
    offset += i64(index - outer * size) * sum.out.stride[axis];
    index = outer;
  }
  return offset;
}

template <int WIDTH>
AM_DEVICE void sum_columns(const ReduceSum& sum, u32 block) {
  using Values = Packed<float, WIDTH>;
  constexpr int kInFlight = 4;
  const i32 columns = kThreads / sum.lanes;
  const i32 lane = thread_index() / columns;
  const i64 first = (i64(block) * columns + thread_index() - lane * columns) * WIDTH;
  const i32 parts = first < sum.count ? sum.parts : 0;

  Values total = {};
  for (i32 part = lane; part < parts; part += kInFlight * sum.lanes) {
    Values loaded[kInFlight] = {};
    AM_UNROLL for (int i = 0; i < kInFlight; ++i) {
      const i32 at = part + i * sum.lanes;
      if (at < parts) loaded[i] = load_packed<WIDTH>(sum.partials.as<float>() + at * sum.count + first);
    }
    AM_UNROLL for (int i = 0; i < kInFlight; ++i) {
      AM_UNROLL for (int j = 0; j < WIDTH; ++j) total[j] += loaded[i][j];
    }
  }

  Values* totals = shared_memory<Values>();
  totals[thread_index()] = total;
  barrier();
  if (lane != 0 || first >= sum.count) return;
  for (i32 other = 1; other < sum.lanes; ++other) {
    const Values more = totals[thread_index() + other * columns];
    AM_UNROLL for (int j = 0; j < WIDTH; ++j) total[j] += more[j];
  }
  const i64 offset = locate(sum, first);
  AM_UNROLL for (int j = 0; j < WIDTH; ++j) store(sum.out, offset + j * sum.out.stride[4], total[j]);
}

AM_DEVICE void sum(const ReduceParams& p, u32 block) {
  int index = 0;
  while (block >= p.sums[index].end_block) ++index;
  const u32 own_block = block - (index == 0 ? 0 : p.sums[index - 1].end_block);
  if (p.sums[index].wide) {
    sum_columns<4>(p.sums[index], own_block);
  } else {
    sum_columns<1>(p.sums[index], own_block);
  }
}

}  // namespace am::reduce
