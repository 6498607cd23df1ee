// The forward pass of lean.h. With one team to a channel, waves do not wait for each other.
#pragma once

#include "runs.h"

namespace am::scan::lean {

template <class Moves, bool MANY>
AM_DEVICE void forward(const LeanForwardParams& p, u32 block) {
  enum Output { kOut, kUngated };
  const ScanInputs& in = p.inputs;
  const i32 dstate = MANY ? in.dstate : 1;
  Runs<Moves> runs(in, p.teams, block);
  runs.template fetch_tokens<kDelta, kZ>(0), runs.fetch_coefficients(0, 0);
  runs.team.pad_spans();
  const Own own_bias(in.delta_bias, runs.channel()), own_skip(in.d, runs.channel());
  float* const floats = shared_memory<float>() + runs.kUsedBytes / 4;
  const i32 each = p.teams.count * p.teams.channels * dstate;
  ByState<Moves::kLanes, MANY> rates(floats, dstate), states(floats + each, dstate);
  rates.fill([&](i32 n) { return finite_rate(load(in.a, in.a.offset(runs.channel(), n))); });
  states.fill([&](i32 n) { return runs.state_in(p.start_states, n); });
  const float bias = own_bias.value(), skip = own_skip.value();

  AM_NO_UNROLL for (i32 tile = 0; tile < p.teams.tiles; ++tile) {
    float sizes[kRun], inputs[kRun], y[kRun], gates[kRun], sum = 0.0f;
    runs.widen(kDelta, sizes), runs.widen(kU, inputs);
    if (Moves::kRoomBytes == 0 || runs.is_gated()) runs.widen(kZ, gates);
    float b[kRun], c[kRun];
    // Takes the B and C that have come, and asks for the next.
    const auto advance = [&](i32 n) {
      runs.widen(kB, b), runs.widen(kC, c);
      const bool is_last = n + 1 == dstate;
      runs.fetch_coefficients(tile + is_last, is_last ? 0 : n + 1);
    };
    if (!MANY) advance(0);
    runs.template fetch_tokens<kDelta, kZ>(tile + 1);
    AM_UNROLL for (int i = 0; i < kRun; ++i) sizes[i] += bias;
    if (in.softplus) {
      AM_UNROLL for (int i = 0; i < kRun; ++i) sizes[i] = softplus(sizes[i]);
    }
    runs.trim(sizes, tile);
    AM_UNROLL for (int i = 0; i < kRun; ++i)
      y[i] = skip * inputs[i], inputs[i] *= sizes[i], sum += sizes[i];
    const float reach = runs.team.template reach<1>(sum);

    const i32 step = runs.team.own_step(tile);
    const bool keeps = step % kCheckpointSteps == 0 && step > 0 && runs.exists(step);
    Packed<float, 4> kept = {};
    i32 n = 0;
    AM_NO_UNROLL do {
      if (MANY) advance(n);
      const float rate = rates.get(n);
      const Passage passage(rate, sizes, sum, inputs, b);
      float carried = states.get(n);
      float state = runs.team.template enter<1>(carried, passage.whole, rate, reach);
      states.set(n, carried);
      if (p.checkpoints.present()) {
        AM_UNROLL for (int i = 0; i < 4; ++i) kept[i] = n % 4 == i ? state : kept[i];
        if (keeps && (n % 4 == 3 || n + 1 == dstate))
          store_packed(runs.checkpoint(p.checkpoints, step) + (n & -4), kept);
      }
      AM_UNROLL for (int i = 0; i < kRun; ++i) {
        state = fma(passage.decays[i], state, passage.added[i]);
        y[i] = fma(c[i], state, y[i]);
      }
    } while (++n < dstate);

    if (p.outputs[kUngated].present()) runs.write(p.outputs[kUngated], tile, y);
    if (runs.is_gated()) {
      AM_UNROLL for (int i = 0; i < kRun; ++i) y[i] *= silu(gates[i]);
    }
    if (p.outputs[kOut].present()) runs.write(p.outputs[kOut], tile, y);
  }
  states.each([&](i32 n, float state) { runs.keep_state(p.end_states, n, state); });
}

}  // namespace am::scan::lean
