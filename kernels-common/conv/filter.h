// The filters of a thread's channels, and the activation.
#pragma once

#include "math.h"
#include "piece.h"

namespace am::conv {

AM_DEVICE float activate(const ConvFilter& filter, float sum) { return filter.silu ? silu(sum) : sum; }

template <int COUNT>
AM_DEVICE void activate_all(const ConvFilter& filter, float* sums) {
  if (!filter.silu) return;
  AM_UNROLL for (int i = 0; i < COUNT; ++i) sums[i] = silu(sums[i]);
}

AM_DEVICE float silu_slope_at(float sum) { return silu_slope(sum, sigmoid(sum)); }

// The weight of the input `age` tokens back.
AM_DEVICE float weight_at(const ConvFilter& filter, i32 channel, i32 age) {
  return load(filter.weight, filter.weight.offset(channel, filter.width - 1 - age));
}

AM_DEVICE float bias_at(const ConvFilter& filter, i32 channel) {
  return load_or(filter.bias, filter.bias.offset(channel), 0.0f);
}

// The length of a piece that covers WIDTH taps, or the tokens that they reach.
template <int WIDTH>
constexpr int kEven = WIDTH + WIDTH % 2;

// The filters of CHANNELS neighbouring channels, no wider than WIDTH, in registers.
template <int CHANNELS, int WIDTH>
struct Taps {
  float weight[WIDTH][CHANNELS];  // By age; zero beyond the filter's width.
  float bias[CHANNELS];

  AM_DEVICE Taps(const ConvFilter& filter, i32 channel) {
    if constexpr (WIDTH == 4) {
      if (filter.whole_pieces) {
        load_pieces(filter, channel);
        return;
      }
    }
    load_elements(filter, channel);
  }

 private:
  AM_DEVICE void load_pieces(const ConvFilter& filter, i32 channel) {
    Piece<WIDTH> rows[CHANNELS];
    Piece<CHANNELS> biases;
    AM_UNROLL for (int c = 0; c < CHANNELS; ++c) rows[c].fetch(filter.weight, i64(channel + c) * WIDTH);
    if (filter.bias.present()) biases.fetch(filter.bias, channel);
    AM_UNROLL for (int c = 0; c < CHANNELS; ++c) {
      float row[WIDTH];
      rows[c].widen(filter.weight, row);
      AM_UNROLL for (int age = 0; age < WIDTH; ++age) weight[age][c] = row[WIDTH - 1 - age];
    }
    biases.widen(filter.bias, bias);
  }

  AM_DEVICE void load_elements(const ConvFilter& filter, i32 channel) {
    Piece<kEven<WIDTH>> rows[CHANNELS];
    Piece<1> biases[CHANNELS];
    AM_UNROLL for (int c = 0; c < CHANNELS; ++c) {
      const i64 newest = filter.weight.offset(channel + c, filter.width - 1);
      rows[c].gather(filter.weight, newest, -filter.weight.stride[1], 0, filter.width);
      if (filter.bias.present()) biases[c].fetch(filter.bias, filter.bias.offset(channel + c));
    }
    AM_UNROLL for (int c = 0; c < CHANNELS; ++c) {
      float row[kEven<WIDTH>];
      rows[c].widen(filter.weight, row);
      AM_UNROLL for (int age = 0; age < WIDTH; ++age) weight[age][c] = row[age];
      biases[c].widen(filter.bias, &bias[c]);
    }
  }
};

}  // namespace am::conv
