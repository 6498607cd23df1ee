// The residual and gated norms, forward:
//
//   v   = x, x + residual, or x * silu(z) if the gate comes first
//   out = (v - mean) * rsqrt(variance + eps) * weight + bias,   times silu(z) if it comes last
//
// An RMS norm takes the mean as 0. x, side (the residual or z), out and sum (which receives v) are
// (batch, seqlen, dim); weight and bias are (dim). A team owns one segment: see team.h.
#pragma once

#include "norm/team.h"

namespace am::norm {

// BITS is the width of the activations.
template <int PIECE, int PIECES, Bits BITS, bool STREAMED>
AM_DEVICE void forward(const NormForwardParams& p, u32 block) {
  // Fetching the weights with the activations spares a small launch its second trip to memory.
  // Only the instances with few features to a thread have the registers.
  constexpr bool kEarly = !STREAMED && PIECE * PIECES <= 8;
  using Activation = Piece<PIECE, BITS>;
  Team<PIECE, PIECES, STREAMED> team(p.layout, block);
  team.seek(team.index);
  const bool live = team.index < p.layout.rows;
  const i32 role = p.layout.side;

  Activation side[PIECES];
  Piece<PIECE> weight[PIECES], bias[PIECES];
  float v[PIECES][PIECE];
  const auto read = [&] {
    Activation x[PIECES];
    team.fetch(p.x, x);
    if (role != kNone) team.fetch(p.side, side);
    if constexpr (kEarly) {
      team.fetch(p.weight, weight);
      if (p.bias.present()) team.fetch(p.bias, bias);
    }
    AM_UNROLL for (int k = 0; k < PIECES; ++k) x[k].widen(p.x, v[k]);
    if (role != kResidual && role != kGateFirst) return;
    float other[PIECES][PIECE];
    AM_UNROLL for (int k = 0; k < PIECES; ++k) side[k].widen(p.side, other[k]);
    if (role == kResidual) {
      AM_UNROLL for (int k = 0; k < PIECES; ++k) {
        AM_UNROLL for (int i = 0; i < PIECE; ++i) v[k][i] += other[k][i];
      }
    } else {
      AM_UNROLL for (int k = 0; k < PIECES; ++k) {
        AM_UNROLL for (int i = 0; i < PIECE; ++i) v[k][i] *= silu(other[k][i]);
      }
    }
  };
  const auto write_sum = [&] {
    if (!p.sum.present()) return;
    AM_UNROLL for (int k = 0; k < PIECES; ++k) {
      if (live && team.has(k)) Activation::write(p.sum, team.offset(p.sum, k), v[k]);
    }
  };
  // The mean of `term(v)` over the segment.
  const auto average = [&](auto term) {
    float sum = 0.0f;
    team.for_each_tile(read, [&] {
      AM_UNROLL for (int k = 0; k < PIECES; ++k) {
        float of_piece = term(v[k][0]);
        AM_UNROLL for (int i = 1; i < PIECE; ++i) of_piece += term(v[k][i]);
        if (team.has(k)) sum += of_piece;
      }
    });
    team.template average<1>(&sum);
    return sum;
  };

  if constexpr (!STREAMED) {
    read();
    write_sum();
  }
  const float mean = p.layout.is_rms ? 0.0f : average([](float value) { return value; });
  const float variance = average([&](float value) { return (value - mean) * (value - mean); });
  const float scale = rsqrt_fast(variance + p.layout.eps);

  team.for_each_tile(read, [&] {
    if constexpr (STREAMED) write_sum();
    if constexpr (!kEarly) team.fetch(p.weight, weight);
    AM_UNROLL for (int k = 0; k < PIECES; ++k) {
      float out[PIECE], other[PIECE];
      weight[k].widen(p.weight, other);
      AM_UNROLL for (int i = 0; i < PIECE; ++i) out[i] = (v[k][i] - mean) * scale * other[i];
      if (p.bias.present()) {
        if constexpr (!kEarly) bias[k].fetch(p.bias, team.offset(p.bias, k));
        bias[k].widen(p.bias, other);
        AM_UNROLL for (int i = 0; i < PIECE; ++i) out[i] += other[i];
      }
      if (role == kGateLast) {
        side[k].widen(p.side, other);
        AM_UNROLL for (int i = 0; i < PIECE; ++i) out[i] *= silu(other[i]);
      }
      if (live && team.has(k)) Activation::write(p.out, team.offset(p.out, k), out);
    }
  });
}

}  // namespace am::norm
