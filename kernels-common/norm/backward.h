// The residual and gated norms, backward. With forward.h's v, n = (v - mean) * scale, and g the
// gradient that reaches n * weight + bias:
//
//   dv      = (g * weight - mean of (g * weight) - n * mean of (g * weight * n)) * scale
//   dweight = sum over rows of g * n          dbias = sum over rows of g
//
// The statistics are computed again, so the forward pass saves none. For a residual norm, x is the
// saved sum, side is the gradient that arrived on it, and dside is a second copy of dx.
//
// A team (see team.h) walks every `parts`-th row of one group. The `sharers` teams of a block sum
// one row of `partial`, (1 or 2, rows, dim), and reduce.h then adds those rows in a fixed order.
#pragma once

#include "norm/team.h"

namespace am::norm {

template <int PIECE, int PIECES, Bits BITS, bool STREAMED>
class Backward {
 public:
  AM_DEVICE Backward(const NormBackwardParams& p, u32 block) : p(p), team(p.layout, block) {}

  AM_DEVICE void run() {
    const bool has_part = team.index < p.parts;
    if (has_part || !STREAMED) {
      for_each_total([&](int which, int k) { store_packed(total(which, k), Floats{}); });
    }
    AM_NO_UNROLL for (u32 round = 0, row = team.index; round < p.rounds; ++round, row += p.parts) {
      team.seek(row);
      if constexpr (!STREAMED) {
        read();
        if (round + 1 < p.rounds) prefetch_row(row + p.parts);
      }
      measure();
      const bool live = has_part && row < p.layout.rows;
      team.for_each_tile([&] { read(); }, [&] {
        AM_UNROLL for (int k = 0; k < PIECES; ++k) {
          if (live && team.has(k)) finish(k);
        }
      });
    }
    if constexpr (!STREAMED) {
      barrier();
      if (has_part && divide(team.index, p.sharers).remainder == 0) hand_in();
    }
  }

 private:
  using Activation = Piece<PIECE, BITS>;
  using Floats = Packed<float, PIECE>;

  // One piece in float32.
  struct Values {
    float x[PIECE], side[PIECE], dout[PIECE], weight[PIECE], sigmoid[PIECE], v[PIECE], g[PIECE];
  };

  AM_DEVICE bool is_gated() const { return p.layout.side >= kGateFirst; }

  // `which` is 0 for dweight and 1 for dbias.
  AM_DEVICE float* partial(int which, int k) const {
    return p.partial.as<float>() + p.partial.offset(which, divide(team.index, p.sharers).quotient) +
           team.feature(k);
  }

  // A running sum that only this thread uses. Registers would halve the blocks that fit.
  AM_DEVICE float* total(int which, int k) const {
    if constexpr (STREAMED) return partial(which, k);
    const u32 threads = p.layout.team.value * p.layout.teams_per_block;
    return shared_memory<float>() + kTotals + ((which * PIECES + k) * threads + thread_index()) * PIECE;
  }

  template <class Use>
  AM_DEVICE void for_each_total(Use use) {
    team.for_each_tile([] {}, [&] {
      AM_NO_UNROLL for (int which = 0; which <= int(p.bias.present()); ++which) {
        AM_UNROLL for (int k = 0; k < PIECES; ++k) {
          if (team.has(k)) use(which, k);
        }
      }
    });
  }

  // The first of the teams that share a row of `partial` adds up their totals.
  AM_DEVICE void hand_in() {
    for_each_total([&](int which, int k) {
      Floats sum = {};
      AM_NO_UNROLL for (u32 other = 0; other < p.sharers.value; ++other) {
        const u32 apart = other * p.layout.team.value * PIECE;
        const Floats term = load_packed<PIECE>(total(which, k) + apart);
        AM_UNROLL for (int i = 0; i < PIECE; ++i) sum[i] += term[i];
      }
      store_packed(partial(which, k), sum);
    });
  }

  AM_DEVICE void read() {
    team.fetch(p.x, x);
    team.fetch(p.dout, dout);
    if (p.side.present()) team.fetch(p.side, side);
  }

  AM_DEVICE void prefetch_row(u32 row) const {
    auto next = team;
    next.seek(row);
    AM_UNROLL for (int k = 0; k < PIECES; ++k) {
      Activation::prefetch(p.x, next.offset(p.x, k));
      Activation::prefetch(p.dout, next.offset(p.dout, k));
      if (p.side.present()) Activation::prefetch(p.side, next.offset(p.side, k));
    }
  }

  // Each pass converts its pieces afresh: holding the floats would take five times the registers.
  AM_DEVICE void widen(int k, Values& to) const {
    Piece<PIECE> weight;
    weight.fetch(p.weight, team.offset(p.weight, k));
    x[k].widen(p.x, to.x);
    dout[k].widen(p.dout, to.dout);
    AM_UNROLL for (int i = 0; i < PIECE; ++i) {
      to.v[i] = to.x[i];
      to.g[i] = to.dout[i];
      to.side[i] = to.sigmoid[i] = 0.0f;
    }
    if (is_gated()) {
      side[k].widen(p.side, to.side);
      const bool first = p.layout.side == kGateFirst;
      AM_UNROLL for (int i = 0; i < PIECE; ++i) {
        to.sigmoid[i] = sigmoid(to.side[i]);
        const float gate = to.side[i] * to.sigmoid[i];
        if (first) to.v[i] *= gate;
        if (!first) to.g[i] *= gate;
      }
    }
    weight.widen(p.weight, to.weight);
  }

  template <class Use>
  AM_DEVICE void for_each_piece(Use use) {
    team.for_each_tile([&] { read(); }, [&] {
      AM_UNROLL for (int k = 0; k < PIECES; ++k) {
        if (!team.has(k)) continue;
        Values values;
        widen(k, values);
        AM_UNROLL for (int i = 0; i < PIECE; ++i) use(values.v[i], values.g[i] * values.weight[i]);
      }
    });
  }

  // A layer norm first takes the means of v and of g * weight; both kinds then take the moments.
  AM_DEVICE void measure() {
    mean = shift = 0.0f;
    AM_NO_UNROLL for (bool moments = p.layout.is_rms;; moments = true) {
      float sums[2] = {};
      for_each_piece([&](float v, float weighted) {
        const float factor = moments ? v - mean : 1.0f;
        sums[0] = fma(v - mean, factor, sums[0]);
        sums[1] = fma(weighted, factor, sums[1]);
      });
      team.template average<2>(sums);
      if (moments) {
        scale = rsqrt_fast(sums[0] + p.layout.eps);
        slope = sums[1] * scale;
        return;
      }
      mean = sums[0];
      shift = sums[1];
    }
  }

  AM_DEVICE void write(const View<3>& view, int k, const float* values) const {
    if (view.present()) Activation::write(view, team.offset(view, k), values);
  }

  AM_DEVICE void finish(int k) const {
    Values in;
    widen(k, in);
    float n[PIECE], dx[PIECE], dside[PIECE];
    Floats sum = load_packed<PIECE>(total(0, k));
    AM_UNROLL for (int i = 0; i < PIECE; ++i) {
      n[i] = (in.v[i] - mean) * scale;
      dx[i] = (in.g[i] * in.weight[i] - shift - n[i] * slope) * scale;
      sum[i] = fma(in.g[i], n[i], sum[i]);
    }
    store_packed(total(0, k), sum);

    float out[PIECE] = {};
    if (p.bias.present()) {
      Piece<PIECE> bias;
      bias.fetch(p.bias, team.offset(p.bias, k));
      sum = load_packed<PIECE>(total(1, k));
      AM_UNROLL for (int i = 0; i < PIECE; ++i) sum[i] += in.g[i];
      store_packed(total(1, k), sum);
      bias.widen(p.bias, out);
    }
    AM_UNROLL for (int i = 0; i < PIECE; ++i) out[i] = fma(n[i], in.weight[i], out[i]);

    if (is_gated()) {
      const bool first = p.layout.side == kGateFirst;
      AM_UNROLL for (int i = 0; i < PIECE; ++i) {
        const float gate = in.side[i] * in.sigmoid[i];
        const float gate_slope = fma(gate, 1.0f - in.sigmoid[i], in.sigmoid[i]);
        dside[i] = (first ? dx[i] * in.x[i] : in.dout[i] * out[i]) * gate_slope;
        if (first) dx[i] *= gate;
        if (!first) out[i] *= gate;
      }
    } else {
      if (p.side.present()) side[k].widen(p.side, in.side);
      AM_UNROLL for (int i = 0; i < PIECE; ++i) dside[i] = dx[i] += in.side[i];
    }
    write(p.dx, k, dx);
    write(p.dside, k, dside);
    write(p.out, k, out);
  }

  const NormBackwardParams& p;
  Team<PIECE, PIECES, STREAMED> team;
  Activation x[PIECES], dout[PIECES], side[PIECES];
  float mean, scale, shift, slope;
};

template <int PIECE, int PIECES, Bits BITS, bool STREAMED>
AM_DEVICE void backward(const NormBackwardParams& p, u32 block) {
  Backward<PIECE, PIECES, BITS, STREAMED>(p, block).run();
}

}  // namespace am::norm
