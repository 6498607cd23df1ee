// The rotary embedding's cosine and sine, for float32 angles of any size.
#pragma once

#include "view.h"

namespace am::decode_attention {

struct Turn {
  float cos, sin;
};

// ratio^pair. Rounded once, it is the frequency that prefill computes in torch.
AM_DEVICE float frequency(double ratio, i32 pair) {
  double power = 1.0;
  for (; pair > 0; pair >>= 1, ratio *= ratio) {
    if (pair & 1) power *= ratio;
  }
  return float(power);
}

// The hardware's own functions lose the angle's low digits after a few turns, so whole quarter
// turns come off in float64. Taylor series cover what is left, an eighth of a turn either way.
AM_DEVICE Turn turn_by(float angle) {
  constexpr double kQuarter = 1.5707963267948966;
  const double quarters = double(angle) * (1.0 / kQuarter);
  const i32 whole = i32(quarters + 0.5);
  const float x = float((quarters - double(whole)) * kQuarter), s = x * x;
  float sin = fma(s, 1.0f / 362880, -1.0f / 5040), cos = fma(s, -1.0f / 3628800, 1.0f / 40320);
  sin = fma(fma(fma(sin, s, 1.0f / 120), s, -1.0f / 6) * s, x, x);
  cos = fma(fma(fma(fma(cos, s, -1.0f / 720), s, 1.0f / 24), s, -0.5f), s, 1.0f);
  const Turn turn = whole & 1 ? Turn{-sin, cos} : Turn{cos, sin};
  return whole & 2 ? Turn{-turn.cos, -turn.sin} : turn;
}

// `value` as a tensor of `dtype` would keep it.
AM_DEVICE float rounded(i32 dtype, float value) {
  if (dtype == kF32) return value;
  return half_to_float(dtype, u16(dtype == kBF16 ? pack_bf16(value, 0) : pack_f16(value, 0)));
}

}  // namespace am::decode_attention
