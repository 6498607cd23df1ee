// Activations at float32 accuracy, on the hardware's exp2 and reciprocal, and sums over lanes.
#pragma once

#include "primitives.h"

namespace am {

constexpr float kLog2e = 1.4426950408889634f;
constexpr float kLn2 = 0.6931471805599453f;

template <class T>
constexpr T ceil_div(T a, T b) {
  return (a + b - 1) / b;
}

AM_DEVICE float exp_fast(float x) { return exp2_fast(x * kLog2e); }

AM_DEVICE float sigmoid(float x) { return rcp_fast(1.0f + exp2_fast(x * -kLog2e)); }

AM_DEVICE float silu(float x) { return x * sigmoid(x); }

// The derivative of silu at x, given sigmoid(x).
AM_DEVICE float silu_slope(float x, float sigmoid_x) {
  return sigmoid_x * fma(x, 1.0f - sigmoid_x, 1.0f);
}

// log(1 + x) for x in [0, 1], to a relative 2.2e-7. Step sizes are small, and the hardware's
// log2(1 + x) would lose their low digits; a polynomial also spares the unit that exp2 saturates.
AM_DEVICE float log1p_unit(float x) {
  float p = -0.00877894295f;
  p = fma(p, x, 0.0449866008f);
  p = fma(p, x, -0.109022858f);
  p = fma(p, x, 0.178472049f);
  p = fma(p, x, -0.245368651f);
  p = fma(p, x, 0.332840637f);
  p = fma(p, x, -0.499981803f);
  return fma(p, x, 1.0f) * x;
}

// Cannot overflow, and rounds to x above 20. A NaN passes through the second term.
AM_DEVICE float softplus(float x) { return max(x, 0.0f) + log1p_unit(exp2_fast(abs(x) * -kLog2e)); }

// The sum over the lanes of an aligned group of WIDTH that are STRIDE apart, in each of them.
template <int WIDTH = kWave, int STRIDE = 1>
AM_DEVICE float wave_sum(float value) {
  if constexpr (STRIDE < WIDTH) {
    return wave_sum<WIDTH, 2 * STRIDE>(value + shuffle_xor<STRIDE>(value));
  } else {
    return value;
  }
}

}  // namespace am
