// The bulk, for filters too wide for registers. Segments are those of channel_last.h, a block is
// one wave, and every tap is read from the cache.
#pragma once

#include "conv/channel_last.h"

namespace am::conv::wide {

// Writes the outputs or, given `dout`, the gradients of the sums before the activation.
AM_DEVICE void forward(const ConvBulkParams& p, u32 block) {
  const Segment<1> segment(p, block);
  if (!segment.exists) return;
  const RowMarks marks = RowMarks::forward(p, segment.row);
  const float bias = bias_at(p.filter, segment.channel);
  for (i32 t = segment.start; t < segment.end; ++t) {
    const i32 mark = marks.at(t);
    float sum = bias;
    AM_NO_UNROLL for (i32 age = 0; age < mark; ++age) {
      sum = fma(weight_at(p.filter, segment.channel, age), load(p.x, segment.offset(p.x, t - age)), sum);
    }
    const float result = !p.dout.present() ? activate(p.filter, sum)
        : load(p.dout, segment.offset(p.dout, t)) * (p.filter.silu ? silu_slope_at(sum) : 1.0f);
    store(p.out, segment.offset(p.out, t), mark > 0 ? result : 0.0f);
  }
}

// `dout` holds what `forward` wrote.
AM_DEVICE void backward(const ConvBulkParams& p, u32 block) {
  const Segment<1> segment(p, block);
  if (!segment.exists) return;
  const RowMarks marks(p, segment.row);
  const auto gradient = [&](i32 t) { return p.dout.as<float>()[segment.offset(p.dout, t)]; };
  float dbias = 0.0f;
  for (i32 t = segment.start; t < segment.end; ++t) {
    float dx = 0.0f;
    AM_NO_UNROLL for (i32 age = 0; age < p.filter.width; ++age) {
      if (age < marks.at(t + age)) dx = fma(weight_at(p.filter, segment.channel, age), gradient(t + age), dx);
    }
    store(p.out, segment.offset(p.out, t), dx);
    dbias += gradient(t);
  }
  if (p.dbias.present()) store(p.dbias, p.dbias.offset(segment.part, segment.channel), dbias);
  for (i32 age = 0; age < p.filter.width; ++age) {
    float sum = 0.0f;
    AM_NO_UNROLL for (i32 t = segment.start; t < segment.end; ++t) {
      if (age < marks.at(t)) sum = fma(gradient(t), load(p.x, segment.offset(p.x, t - age)), sum);
    }
    store(p.dweight, p.dweight.offset(segment.part, segment.channel, p.filter.width - 1 - age), sum);
  }
}

}  // namespace am::conv::wide
