// The forward pass of lean.h. Waves do not wait for each other.
#pragma once

#include "runs.h"

namespace am::scan::lean {

template <int DTYPE, int LANES>
AM_DEVICE void forward(const LeanForwardParams& p, u32 block) {
  enum Output { kOut, kUngated };
  const ScanInputs& in = p.inputs;
  using Lanes = Runs<DTYPE, LANES, kThreads>;
  constexpr int kSteps = Lanes::kSteps;
  const Lanes runs(in, block);
  typename Lanes::Fetched fetched;
  runs.template fetch<false>(fetched, 0);
  const Own own_bias(in.delta_bias, runs.channel()), own_skip(in.d, runs.channel());
  const float rate = to_rate(load(in.a, in.a.offset(runs.channel())));
  float carried = runs.state_in(p.start_states);
  const float bias = own_bias.value(), skip = own_skip.value();

  AM_NO_UNROLL for (i32 tile = 0; tile * kSteps < in.seqlen; ++tile) {
    const i32 step = runs.first_step(tile);
    float sizes[kRun], values[kRun], gates[kRun], b[kRun], c[kRun];
    fetched.widen(kDelta, sizes), fetched.widen(kU, values), fetched.widen(kZ, gates);
    fetched.widen(kB, b), fetched.widen(kC, c);
    if ((tile + 1) * kSteps < in.seqlen) runs.template fetch<false>(fetched, tile + 1);
    AM_UNROLL for (int i = 0; i < kRun; ++i) sizes[i] += bias;
    if (in.softplus) {
      AM_UNROLL for (int i = 0; i < kRun; ++i) sizes[i] = softplus(sizes[i]);
    }
    runs.trim(sizes, step);

    const Passage passage(rate, sizes, values, b);
    float state = passage.enter(runs.lane, carried);
    if (p.checkpoints.present() && step % kCheckpointSteps == 0 && step > 0 && runs.exists(step))
      store_packed(runs.checkpoint(p.checkpoints, step), Packed<float, 4>{{state}});
    AM_UNROLL for (int i = 0; i < kRun; ++i) {
      state = fma(passage.decays[i], state, passage.added[i]);
      values[i] = fma(c[i], state, skip * values[i]);
    }
    carried = from_time<LANES>(state, min(in.seqlen - 1 - tile * kSteps, kSteps - 1) / kRun);

    if (p.outputs[kUngated].present()) runs.write(p.outputs[kUngated], step, values);
    if (runs.is_gated()) {
      AM_UNROLL for (int i = 0; i < kRun; ++i) values[i] *= silu(gates[i]);
    }
    if (p.outputs[kOut].present()) runs.write(p.outputs[kOut], step, values);
  }
  if (runs.lane.time == 0) runs.keep(p.end_states, carried);
}

}  // namespace am::scan::lean
