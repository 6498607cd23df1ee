// The backward pass of lean.h. It takes a row's tiles from the last, and each team scans its steps
// again from their checkpoint. A block adds up its channels' dB and dC in shared memory.
#pragma once

#include "runs.h"
#include "shared_run.h"

namespace am::scan::lean {

template <class Moves, bool MANY>
class Backward {
 public:
  AM_DEVICE Backward(const LeanBackwardParams& p, u32 block) : p(p), runs(in, p.teams, block) {}

  AM_DEVICE void run() {
    const i32 last = p.teams.tiles - 1;
    runs.template fetch_tokens<kDelta, kDout>(last), fetch_state(last, 0);
    const Own own_bias(in.delta_bias, runs.channel()), own_skip(in.d, runs.channel());
    as.fill([&](i32 n) { return load(in.a, in.a.offset(runs.channel(), n)); });
    adjoints.fill([&](i32 n) { return runs.state_in(tensors.dend_states, n); });
    da.fill([](i32) { return 0.0f; });
    bias = own_bias.value(), skip = own_skip.value();
    AM_NO_UNROLL for (i32 tile = last; tile >= 0; --tile) differentiate(tile);

    if (!MANY) da.set(0, sum_over_time<kLanes>(da.get(0)));
    dd = sum_over_time<kLanes>(dd), dbias = sum_over_time<kLanes>(dbias);
    adjoints.each([&](i32 n, float adjoint) { runs.keep_state(tensors.dstart_states, n, adjoint); });
    da.each([&](i32 n, float sum) { keep_part(p.da, n, sum); });
    if (runs.team.lane.time == 0) keep_part(p.dd, 0, dd), keep_part(p.dbias, 0, dbias);
  }

 private:
  static constexpr int kLanes = Moves::kLanes, kSteps = kLanes * kRun;
  static_assert(kMostThreads == 2 * kSteps, "a thread for each step of a team's dB and dC");
  // Whether registers are too few to fetch all of the next tile during the adjoint's pass.
  static constexpr bool kIsTight = !MANY && Moves::kWords > 4;
  enum Output { kDu, kDdelta, kDz, kOut };

  // A team's dB or dC, by halves of a run. The gap keeps the halves in different banks.
  struct Terms {
    float halves[2][kSteps / 2 + 16];
  };

  // What a lane has of its run, for all states.
  struct Steps {
    float sizes[kRun], slopes[kRun], u[kRun], dy[kRun], sum = 0.0f, reach;
    // Sums over the states: the output, and the gradients of u * size and of the size in the decay.
    float y[kRun], dinput[kRun] = {}, dsize[kRun] = {};
  };

  // Two sets take turns, so that one barrier serves each state.
  static AM_DEVICE Terms* terms(i32 set, i32 which) {
    Terms* const all = reinterpret_cast<Terms*>(shared_memory<u8>() + Runs<Moves>::kUsedBytes);
    return all + (set * 2 + which) * kMostTeams;
  }

  AM_DEVICE i32 dstate() const { return MANY ? in.dstate : 1; }

  // After the first tile comes one that has no steps.
  AM_DEVICE i32 next(i32 tile) const { return tile > 0 ? tile - 1 : p.teams.tiles; }

  AM_DEVICE ByState<kLanes, MANY> by_state(int which) const {
    return {reinterpret_cast<float*>(terms(2, 0)) + which * kMostTeams * dstate(), dstate()};
  }

  AM_DEVICE void fetch_state(i32 tile, i32 n) {
    runs.fetch_coefficients(tile, n);
    const i32 step = runs.team.first_step(tile);
    before = step == 0           ? runs.state_in(tensors.start_states, n)
             : runs.exists(step) ? runs.checkpoint(tensors.checkpoints, step)[n]
                                 : 0.0f;
  }

  AM_DEVICE void fetch_after(i32 tile, i32 n) {
    const bool is_last = n + 1 == dstate();
    fetch_state(is_last ? next(tile) : tile, is_last ? 0 : n + 1);
  }

  AM_DEVICE void differentiate(i32 tile) {
    Steps steps;
    open(steps, tile);
    AM_NO_UNROLL for (i32 n = 0; n < dstate(); ++n) {
      if (n > 0) add_terms(tile, n - 1);
      pass_state(steps, tile, n);
    }
    float du[kRun], ddelta[kRun];
    AM_UNROLL for (int i = 0; i < kRun; ++i) {
      du[i] = fma(steps.dinput[i], steps.sizes[i], skip * steps.dy[i]);
      ddelta[i] = fma(steps.dinput[i], steps.u[i], steps.dsize[i]) * steps.slopes[i];
      dd = fma(steps.dy[i], steps.u[i], dd);
    }
    runs.trim(ddelta, tile);
    AM_UNROLL for (const float term : ddelta) dbias += term;
    if (kIsTight) fetch_after(tile, 0), runs.template fetch_tokens<kZ, kDout>(next(tile));
    runs.write(tensors.outputs[kDu], tile, du), runs.write(tensors.outputs[kDdelta], tile, ddelta);
    add_terms(tile, dstate() - 1);
  }

  AM_DEVICE void open(Steps& steps, i32 tile) const {
    float *const sizes = steps.sizes, *const slopes = steps.slopes;
    runs.widen(kDelta, sizes), runs.widen(kU, steps.u);
    AM_UNROLL for (int i = 0; i < kRun; ++i) sizes[i] += bias, slopes[i] = 1.0f;
    if (in.softplus) {
      AM_UNROLL for (int i = 0; i < kRun; ++i) {
        // The sigmoid, from the exponential that softplus takes.
        const float small = exp2_fast(abs(sizes[i]) * -kLog2e);
        slopes[i] = (sizes[i] < 0.0f ? small : 1.0f) * rcp_fast(1.0f + small);
        sizes[i] = softplus(sizes[i]);
      }
    }
    runs.trim(sizes, tile);
    AM_UNROLL for (int i = 0; i < kRun; ++i) steps.sum += sizes[i], steps.y[i] = skip * steps.u[i];
    steps.reach = runs.team.template reach<-1>(steps.sum);
    if (!MANY) return;
    // The last state finds dy again, together with dz.
    runs.widen(kDout, steps.dy);
    if (!runs.is_gated()) return;
    float z[kRun];
    runs.widen(kZ, z);
    AM_UNROLL for (int i = 0; i < kRun; ++i) steps.dy[i] *= silu(z[i]);
  }

  AM_DEVICE void pass_state(Steps& steps, i32 tile, i32 n) {
    const float *const sizes = steps.sizes, *const dy = steps.dy;
    float b[kRun], c[kRun], inputs[kRun], decayed[kRun], values[kRun], state = before;
    runs.widen(kB, b), runs.widen(kC, c);
    if (MANY) fetch_after(tile, n);
    AM_UNROLL for (int i = 0; i < kRun; ++i) inputs[i] = steps.u[i] * sizes[i];
    const float a = as.get(n), rate = finite_rate(a);
    const Passage passage(rate, sizes, steps.sum, inputs, b);
    state = entering<kLanes>(runs.team.lane.time, state, passage.whole.through, passage.whole.added);
    AM_UNROLL for (int i = 0; i < kRun; ++i) {
      decayed[i] = passage.decays[i] * state;
      values[i] = state = decayed[i] + passage.added[i];
      steps.y[i] = fma(c[i], state, steps.y[i]);
    }
    if (n + 1 == dstate()) finish_output(steps, tile);
    if (!MANY && !kIsTight) fetch_after(tile, n);
    AM_UNROLL for (int i = 0; i < kRun; ++i) values[i] *= dy[i];
    put_terms(1, values);

    // The adjoint that leaves a step is that of the state before it.
    float adjoint = 0.0f, own_da = 0.0f, carried = adjoints.get(n);
    AM_UNROLL for (int i = kRun - 1; i >= 0; --i)
      adjoint = fma(c[i], dy[i], adjoint) * passage.decays[i];
    adjoint = runs.team.template enter<-1>(carried, {passage.whole.through, adjoint}, rate, steps.reach);
    adjoints.set(n, carried);
    AM_UNROLL for (int i = kRun - 1; i >= 0; --i) {
      adjoint = fma(c[i], dy[i], adjoint);
      const float dlog = adjoint * decayed[i];
      values[i] = adjoint * inputs[i];
      steps.dinput[i] = fma(adjoint, b[i], steps.dinput[i]);
      steps.dsize[i] = fma(dlog, a, steps.dsize[i]);
      own_da = fma(dlog, sizes[i], own_da);
      adjoint *= passage.decays[i];
    }
    put_terms(0, values);
    da.set(n, da.get(n) + (MANY ? sum_over_time<kLanes>(own_da) : own_da));
  }

  // Once y has every state, writes dz and the output. The tile's tokens are then spent.
  AM_DEVICE void finish_output(Steps& steps, i32 tile) {
    float *const y = steps.y, *const dy = steps.dy;
    runs.widen(kDout, dy);
    if (runs.is_gated()) {
      float values[kRun];
      runs.widen(kZ, values);
      AM_UNROLL for (int i = 0; i < kRun; ++i) {
        const float z = values[i], open = sigmoid(z);
        values[i] = dy[i] * y[i] * silu_slope(z, open);
        y[i] *= z * open, dy[i] *= z * open;
      }
      runs.write(tensors.outputs[kDz], tile, values);
    }
    if (tensors.outputs[kOut].present()) runs.write(tensors.outputs[kOut], tile, y);
    runs.template fetch_tokens<kDelta, kIsTight ? kU : kDout>(next(tile));
  }

  AM_DEVICE void put_terms(int which, const float* values) const {
    const Lane<kLanes>& lane = runs.team.lane;
    Terms& to = terms(set, which)[lane.channel];
    AM_UNROLL for (int half = 0; half < 2; ++half)
      store_shared_four(to.halves[half] + 4 * lane.time, values + 4 * half);
  }

  // Waits for the terms of state `n`, and writes their sums over the block's channels.
  template <int CHANNELS = kMostTeams>
  AM_DEVICE void add_terms(i32 tile, i32 n) {
    if constexpr (CHANNELS > 2) {
      if (p.teams.channels < CHANNELS) return add_terms<CHANNELS / 2>(tile, n);
    }
    barrier();
    const u32 thread = afresh(thread_index()), which = thread / kSteps, t = thread % kSteps;
    const i64 part = i64(runs.channels.block_in_band) * in.batch + runs.row.quotient;
    float* const to = p.dbc.as<float>() + p.dbc.offset(which, part, runs.channels.band, n);
    AM_UNROLL for (int team = 0; team < kMostTeams / CHANNELS; ++team) {
      float sums[2];
      AM_UNROLL for (int i = 0; i < CHANNELS; ++i) {
        const float term = terms(set, which)[team * CHANNELS + i].halves[t / 4 % 2][t / 8 * 4 + t % 4];
        sums[i % 2] = i < 2 ? term : sums[i % 2] + term;
      }
      const i32 step = (tile * (kMostTeams / CHANNELS) + team) * kSteps + t;
      if (step < in.seqlen) to[step] = sums[0] + sums[1];
    }
    set ^= 1;
  }

  AM_DEVICE void keep_part(const View<3>& parts, i32 n, float value) const {
    if (!parts.present() || !runs.has_channel()) return;
    const i64 part = i64(runs.row.quotient) * p.teams.count + runs.team.index();
    parts.as<float>()[parts.offset(part, runs.channel(), n)] = value;
  }

  const LeanBackwardParams& p;
  const ScanInputs& in = p.inputs;
  const ScanBackwardTensors& tensors = p.tensors;
  Runs<Moves> runs;
  // A, the adjoints after the tile, and the sums of dA.
  ByState<kLanes, MANY> as = by_state(0), adjoints = by_state(1), da = by_state(2);
  // The state before the team's steps, fetched with its B and C.
  float before;
  float bias, skip, dd = 0.0f, dbias = 0.0f;
  i32 set = 0;
};

template <class Moves, bool MANY>
AM_DEVICE void backward(const LeanBackwardParams& p, u32 block) {
  Backward<Moves, MANY>(p, block).run();
}

}  // namespace am::scan::lean
