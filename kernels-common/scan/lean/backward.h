// The backward pass of lean.h. It takes a row's tiles from the last, and scans each again from its
// checkpoint. A block adds up its channels' dB and dC in shared memory.
#pragma once

#include "runs.h"
#include "shared_run.h"

namespace am::scan::lean {

template <int DTYPE>
class Backward {
 public:
  AM_DEVICE Backward(const LeanBackwardParams& p, u32 block) : p(p), runs(p.inputs, block) {}

  AM_DEVICE void run() {
    const i32 last = (in.seqlen - 1) / kSteps;
    fetch(last);
    const Own own_bias(in.delta_bias, runs.channel()), own_skip(in.d, runs.channel());
    a = load(in.a, in.a.offset(runs.channel()));
    carried = runs.state_in(p.dend_states);
    bias = own_bias.value(), skip = own_skip.value();
    AM_NO_UNROLL for (i32 tile = last; tile >= 0; --tile) {
      differentiate(tile);
      barrier();
      add_terms(tile);
    }
    da = sum_over_time<kLanes>(da), dd = sum_over_time<kLanes>(dd);
    dbias = sum_over_time<kLanes>(dbias);
    if (runs.lane.time != 0) return;
    runs.keep(p.dstart_states, carried);
    runs.keep(p.da, da), runs.keep(p.dd, dd), runs.keep(p.dbias, dbias);
  }

 private:
  static constexpr int kLanes = 16, kSteps = kLanes * kRun;
  // A block has a thread for each step of a tile's dB and dC.
  using Lanes = Runs<DTYPE, kLanes, 2 * kSteps>;
  enum Output { kDu, kDdelta, kDz, kOut };

  // A channel's dB or dC, by halves of a run. The gap keeps the halves in different banks.
  struct Terms {
    float halves[2][kSteps / 2 + 16];
  };

  // Tiles take two sets in turn, so that one barrier serves each.
  static AM_DEVICE Terms& terms(i32 tile, i32 channel, i32 which) {
    return shared_memory<Terms>()[((tile & 1) * 2 + which) * Lanes::kChannels + channel];
  }

  AM_DEVICE void fetch(i32 tile) {
    runs.template fetch<true>(fetched, tile);
    before =
        tile > 0 ? *runs.checkpoint(p.checkpoints, tile * kSteps) : runs.state_in(p.start_states);
  }

  AM_DEVICE void differentiate(i32 tile) {
    const i32 step = runs.first_step(tile), time = runs.lane.time;
    float sizes[kRun], slopes[kRun], u[kRun], b[kRun], c[kRun], dy[kRun], y[kRun], decayed[kRun];
    fetched.widen(kDelta, sizes), fetched.widen(kU, u), fetched.widen(kB, b), fetched.widen(kC, c);
    AM_UNROLL for (int i = 0; i < kRun; ++i) sizes[i] += bias, slopes[i] = 1.0f;
    if (in.softplus) {
      AM_UNROLL for (int i = 0; i < kRun; ++i) {
        // The sigmoid, from the exponential that softplus takes.
        const float small = exp2_fast(abs(sizes[i]) * -kLog2e);
        slopes[i] = (sizes[i] < 0.0f ? small : 1.0f) * rcp_fast(1.0f + small);
        sizes[i] = softplus(sizes[i]);
      }
    }
    runs.trim(sizes, step), runs.trim(slopes, step);

    const Passage passage(to_rate(a), sizes, u, b);
    float state = passage.enter(runs.lane, before), values[kRun];
    AM_UNROLL for (int i = 0; i < kRun; ++i) {
      decayed[i] = passage.decays[i] * state;
      values[i] = state = decayed[i] + passage.added[i];
      y[i] = fma(c[i], state, skip * u[i]);
    }
    fetched.widen(kDout, dy);
    if (runs.is_gated()) pass_gate(step, y, dy);
    if (p.outputs[kOut].present()) runs.write(p.outputs[kOut], step, y);
    if (tile > 0) fetch(tile - 1);
    runs.trim(dy, step);
    AM_UNROLL for (int i = 0; i < kRun; ++i) values[i] *= dy[i];
    put_terms(tile, 1, values);

    // The adjoint that leaves a step is that of the state before it.
    const bool exists = runs.exists(step);
    float adjoint = 0.0f, own_da = 0.0f, own_dd = 0.0f, own_dbias = 0.0f, du[kRun], ddelta[kRun];
    AM_UNROLL for (int i = kRun - 1; i >= 0; --i)
      adjoint = fma(c[i], dy[i], adjoint) * passage.decays[i];
    adjoint = entering<kLanes, -1>(kLanes - 1 - time, carried, exists ? passage.through : 1.0f,
                                   exists ? adjoint : 0.0f);
    AM_UNROLL for (int i = kRun - 1; i >= 0; --i) {
      adjoint = fma(c[i], dy[i], adjoint);
      const float dinput = adjoint * b[i], dlog = adjoint * decayed[i];
      values[i] = adjoint * (u[i] * sizes[i]);
      du[i] = fma(dinput, sizes[i], skip * dy[i]);
      ddelta[i] = fma(dinput, u[i], dlog * a) * slopes[i];
      own_da = fma(dlog, sizes[i], own_da), own_dd = fma(dy[i], u[i], own_dd);
      own_dbias += ddelta[i];
      adjoint *= passage.decays[i];
    }
    carried = from_time<kLanes>(adjoint, 0);
    if (exists) da += own_da, dd += own_dd, dbias += own_dbias;
    put_terms(tile, 0, values);
    runs.write(p.outputs[kDu], step, du), runs.write(p.outputs[kDdelta], step, ddelta);
  }

  // Writes dz. Then y is the gated output, and dy the gradient before the gate.
  AM_DEVICE void pass_gate(i32 step, float* y, float* dy) const {
    float values[kRun];
    fetched.widen(kZ, values);
    AM_UNROLL for (int i = 0; i < kRun; ++i) {
      const float z = values[i], open = sigmoid(z);
      values[i] = dy[i] * y[i] * silu_slope(z, open);
      y[i] *= z * open, dy[i] *= z * open;
    }
    runs.write(p.outputs[kDz], step, values);
  }

  AM_DEVICE void put_terms(i32 tile, int which, const float* values) const {
    Terms& to = terms(tile, runs.lane.channel, which);
    AM_UNROLL for (int half = 0; half < 2; ++half)
      store_shared_four(to.halves[half] + 4 * runs.lane.time, values + 4 * half);
  }

  AM_DEVICE void add_terms(i32 tile) const {
    const u32 thread = afresh(thread_index()), which = thread / kSteps, t = thread % kSteps;
    const auto term = [&](i32 channel) {
      return terms(tile, channel, which).halves[t / 4 % 2][t / 8 * 4 + t % 4];
    };
    float sums[2] = {};
    if (runs.channels.count == Lanes::kChannels) {
      AM_UNROLL for (int i = 0; i < Lanes::kChannels; ++i) sums[i % 2] += term(i);
    } else {
      AM_NO_UNROLL for (i32 i = 0; i < runs.channels.count; ++i) sums[0] += term(i);
    }
    const i64 part = i64(runs.channels.block_in_band) * in.batch + runs.row.quotient;
    const i32 step = tile * kSteps + t;
    if (step < in.seqlen)
      p.dbc.as<float>()[p.dbc.offset(which, part, runs.channels.band) + step] = sums[0] + sums[1];
  }

  const LeanBackwardParams& p;
  const ScanInputs& in = p.inputs;
  const Lanes runs;
  typename Lanes::Fetched fetched;
  // The state before the tile that is fetched, and the adjoint after it.
  float before, carried;
  float a, bias, skip, da = 0.0f, dd = 0.0f, dbias = 0.0f;
};

template <int DTYPE>
AM_DEVICE void backward(const LeanBackwardParams& p, u32 block) {
  Backward<DTYPE>(p, block).run();
}

}  // namespace am::scan::lean
