// The forward pass, and the same walk in reverse for the adjoint.
//
// LANES lanes share a channel, with OWN of its states each, and take every step in order. So a
// state costs one multiply-add a step, where a scan along time takes two and shuffles. The work on
// tokens is shared the other way, a run of 8 steps to a lane. Shared memory turns the one division
// into the other: step sizes and inputs go in, and each lane's part of the outputs comes back.
#pragma once

#include "shared_run.h"
#include "stage.h"
#include "window.h"

namespace am::dense {

// In REVERSE, u is the output's gradient, and a block walks one piece of a row: a chunk of
// backward.h. It starts from zero unless that ends the row, and keeps the adjoint that it arrives
// at.
template <int OWN, int LANES, bool REVERSE>
class Walk {
 public:
  AM_DEVICE Walk(const DenseWalkParams& p, i32 row, i32 piece, u32 channel_block)
      : p(p),
        in(p.inputs),
        row(row),
        piece(piece),
        channels(p.inputs, channel_block, wave, kChannels) {}

  AM_DEVICE void run() {
    i32 base = REVERSE ? (min(piece_start() + p.piece_steps, in.seqlen) - 1) & -kSteps : 0;
    windows(base).template request<3>(kOn);
    request_coefficients(base, 0);
    const float bias = channels.value(in.delta_bias, channel), skip = channels.value(in.d, channel);
    start();
    state = *states(0), rate = *rates(0);
    for (bool is_last = false; !is_last; base += kOn) {
      is_last = REVERSE ? base == piece_start() : base + kSteps >= in.seqlen;
      float output[kRun], z[kRun];
      next_stage();
      share_tokens(windows(base), bias, skip, output, z);
      wave_barrier();
      if (!is_last) windows(base + kOn).template request<3>(kOn);
      for (i32 block = 0;; next_stage()) {
        const bool more = block + 1 < p.state_blocks;
        if (more || !is_last) request_coefficients(more ? base : base + kOn, more ? block + 1 : 0);
        scan(base, block);
        if (REVERSE && is_last) keep(piece, block);
        if (p.state_blocks > 1) {
          store_packed(states(block)->value, state);
          block = more ? block + 1 : 0;
          state = *states(block), rate = *rates(block);
        }
        if constexpr (!REVERSE) add_parts(output);
        if (!more) break;
      }
      if constexpr (!REVERSE) write_outputs(base, output, z);
    }
    REVERSE ? keep_step_sum() : finish();
  }

 private:
  enum Output { kOut, kUngated };
  static constexpr int kSteps = kRun * LANES, kOn = REVERSE ? -kSteps : kSteps;
  static constexpr int kChannels = kWave / LANES, kStates = OWN * LANES;
  // Sizes in quads. The odd ones keep lanes that read together in different banks.
  static constexpr int kPlanes = kStates / kPlaneStates, kPlane = kSteps / 4 * kPlanePitch;
  static constexpr int kStage = kPlanes * (kPlane + 1);
  static constexpr int kTokenPitch = 4 * kChannels + 2, kPartPitch = REVERSE ? 0 : 2 * kWave + 2;
  static_assert(!REVERSE || kSteps == kCheckpointSteps, "pieces are whole tiles");
  using Own = Packed<float, OWN>;
  using Mover = Windows<kSteps, 1>;

  // Shared memory has two stages of B and C, and then each wave's room. That has step sizes and
  // inputs, the parts of outputs, each block of states with its rates, and the windows.
  AM_DEVICE Quad* shared_tokens() const {
    return shared_memory<Quad>() + 2 * kStage + wave * p.wave_quads;
  }
  AM_DEVICE Quad* parts() const { return shared_tokens() + LANES * kTokenPitch; }
  AM_DEVICE Own* states(i32 block) const {
    return reinterpret_cast<Own*>(parts() + LANES * kPartPitch) + block * 2 * kWave + lane;
  }
  AM_DEVICE Own* rates(i32 block) const { return states(block) + kWave; }

  AM_DEVICE Mover windows(i32 base) const { return windows(base, states(p.state_blocks) - lane); }
  AM_DEVICE Mover windows(i32 base, void* room) const {
    return {in, channels, row, base, channel, share * kRun, static_cast<u8*>(room)};
  }

  AM_DEVICE i32 piece_start() const { return p.head_steps + piece * p.piece_steps; }
  AM_DEVICE i32 first_state(i32 block) const { return block * kStates + share * OWN; }

  AM_DEVICE void start() const {
    AM_NO_UNROLL for (i32 block = 0; block < p.state_blocks; ++block) {
      const i32 n = first_state(block), c = channels.first + channel;
      const u32 exists = channel < channels.left ? bits_within(n, 0, OWN, 0, in.dstate) : 0;
      const View<4>& given = p.start_states;
      u32 a[OWN] = {}, state[OWN] = {};
      fetch_elements<OWN>(a, in.a, in.a.offset(c, n), in.a.stride[1], exists);
      fetch_elements<OWN>(
          state, given, given.offset(row, c, n), given.stride[2],
          given.present() && (!REVERSE || piece + 1 == p.pieces.value) ? exists : 0);
      Own values;
      widen_elements<OWN>(values.value, given.dtype, state);
      store_packed(states(block)->value, values);
      widen_elements<OWN>(values.value, in.a.dtype, a);
      AM_UNROLL for (int s = 0; s < OWN; ++s) values[s] *= kLog2e;
      store_packed(rates(block)->value, values);
    }
  }

  AM_DEVICE void finish() const {
    if (!p.end_states.present() || channel >= channels.left) return;
    store_packed(states(0)->value, state);
    AM_NO_UNROLL for (i32 i = 0; i < p.state_blocks * OWN; ++i) {
      const i32 n = first_state(i / OWN) + i % OWN;
      if (n < in.dstate) {
        store(p.end_states, p.end_states.offset(row, channels.first + channel, n),
              (*states(i / OWN))[i % OWN]);
      }
    }
  }

  AM_DEVICE void next_stage() {
    await_copies<0>();
    barrier();
    stage ^= 1;
  }

  AM_DEVICE void request_coefficients(i32 base, i32 block) const {
    const Quad* from = staged_plane(in, row, channels.group, block * kPlanes, base);
    Quad* to = shared_memory<Quad>() + (stage ^ 1) * kStage + thread_index();
    AM_UNROLL for (int plane = 0; plane < kPlanes; ++plane, from += in.plane_quads) {
      AM_UNROLL for (int i = 0; i < kPlane; i += kWaves * kWave)
        copy_async(to + plane * (kPlane + 1) + i, from + thread_index() + i, true, from);
    }
    commit_copies();
  }

  AM_DEVICE void gate(float* values, const float* z) const {
    if (!in.tokens[kZ].present()) return;
    AM_UNROLL for (int i = 0; i < kRun; ++i) values[i] *= silu(z[i]);
  }

  AM_DEVICE void share_tokens(const Mover& mover, float bias, float skip, float* output,
                              float* z) {
    float tokens[3][kRun], steps[kRun], inputs[kRun];
    mover.template read<3>(tokens);
    mover.activate(steps, tokens[kDelta], &bias);
    AM_UNROLL for (int i = 0; i < kRun; ++i) {
      inputs[i] = tokens[kU][i] * (REVERSE ? 1.0f : steps[i]);
      output[i] = skip * tokens[kU][i], z[i] = tokens[kZ][i];
    }
    if constexpr (REVERSE) {
      gate(inputs, z);
      float sum = steps[0];
      AM_UNROLL for (int i = 1; i < kRun; ++i) sum += steps[i];
      step_sum += sum;
    }
    Quad* const to = shared_tokens() + share * kTokenPitch + channel;
    AM_UNROLL for (int half = 0; half < 2; ++half) {
      store_shared_four(to[2 * half * kChannels].value, steps + 4 * half);
      store_shared_four(to[(2 * half + 1) * kChannels].value, inputs + 4 * half);
    }
  }

  AM_DEVICE void scan(i32 base, i32 block) {
    const i32 n = share * OWN;
    const Quad* coefficients =
        shared_memory<Quad>() + stage * kStage + n / kPlaneStates * (kPlane + 1) + n % kPlaneStates;
    const i32 steps = min(kSteps, in.seqlen - base);
    if constexpr (REVERSE) {
      advance<kSteps>(0, coefficients);
    } else if constexpr (kSteps == kCheckpointSteps) {
      if (steps == kSteps)
        return advance<kSteps>(0, coefficients), checkpoint(base + kSteps, block);
      AM_NO_UNROLL for (i32 first = 0; first < steps; first += kRun)
        advance<kRun>(first, coefficients);
    } else {
      i32 first = 0;
      AM_NO_UNROLL for (; first + kCheckpointSteps <= steps; first += kCheckpointSteps)
        advance<kCheckpointSteps>(first, coefficients),
            checkpoint(base + first + kCheckpointSteps, block);
      AM_NO_UNROLL for (; first < steps; first += kRun) advance<kRun>(first, coefficients);
    }
  }

  // Loads wait for the stores before them, and outputs that wait take registers. So they are stored
  // four quads at a time.
  template <int STEPS>
  AM_DEVICE void advance(u32 first, const Quad* coefficients) {
    const i32 run = kSteps == STEPS ? 0 : first / kRun;
    const Quad* tokens = shared_tokens() + run * kTokenPitch + channel;
    coefficients += 2 * run * kPlanePitch;
    constexpr int kHeld = STEPS < 16 ? STEPS / 4 : 4;
    Quad outputs[STEPS / 4];
    AM_UNROLL for (int turn = 0; turn < STEPS / 4; ++turn) {
      const int q = REVERSE ? STEPS / 4 - 1 - turn : turn;
      const Quad* from = tokens + q / 2 * kTokenPitch + q % 2 * 2 * kChannels;
      const Quad steps = from[0], inputs = from[kChannels];
      AM_UNROLL for (int s = 0; s < OWN; ++s) {
        const Quad c = coefficients[q * kPlanePitch + kOfC + s];
        if constexpr (REVERSE) {
          AM_UNROLL for (int i = 3; i >= 0; --i)
            state[s] = exp2_fast(rate[s] * steps[i]) * fma(c[i], inputs[i], state[s]);
        } else {
          const Quad b = coefficients[q * kPlanePitch + s];
          AM_UNROLL for (int i = 0; i < 4; ++i) {
            state[s] = fma(exp2_fast(rate[s] * steps[i]), state[s], b[i] * inputs[i]);
            outputs[q][i] = s == 0 ? c[i] * state[s] : fma(c[i], state[s], outputs[q][i]);
          }
        }
      }
      if (REVERSE || (turn + 1) % kHeld != 0) continue;
      Quad* const to = parts() + run * kPartPitch + lane;
      AM_UNROLL for (int i = q + 1 - kHeld; i <= q; ++i)
        store_shared_four(to[i / 2 * kPartPitch + i % 2 * kWave].value, outputs[i].value);
    }
  }

  // Keeps the state before `step`, if training will need it.
  AM_DEVICE void checkpoint(i32 step, i32 block) const {
    if (p.kept.present() && step < in.seqlen) keep(u32(step) / kCheckpointSteps - 1, block);
  }

  AM_DEVICE void keep(i32 index, i32 block) const {
    const i32 n = first_state(block);
    if (channel >= channels.left || n >= ((in.dstate + 3) & ~3)) return;
    store_packed(element<float>(p.kept, row, index, channels.first + channel) + n, state);
  }

  AM_DEVICE void keep_step_sum() const {
    const float sum = wave_sum<2 * LANES, 2>(step_sum);
    if (share == 0 && channel < channels.left)
      *element<float>(p.step_sums, row, piece, channels.first + channel) = sum;
  }

  AM_DEVICE void add_parts(float* output) const {
    wave_barrier();
    const Quad* from = parts() + share * kPartPitch + (lane - 2 * share);
    AM_UNROLL for (int i = 0; i < 2 * LANES; ++i) {
      const Quad part = from[i % 2 * kWave + i / 2 * 2];
      AM_UNROLL for (int j = 0; j < 4; ++j) output[i % 2 * 4 + j] += part[j];
    }
  }

  AM_DEVICE void write_outputs(i32 base, float* output, const float* z) const {
    const Mover mover = windows(base, shared_tokens());
    if (p.outputs[kUngated].present()) mover.write(p.outputs[kUngated], 0, output), wave_barrier();
    gate(output, z);
    if (p.outputs[kOut].present()) mover.write(p.outputs[kOut], 0, output);
  }

  const DenseWalkParams& p;
  const DenseInputs& in;
  const i32 row, piece, wave = uniform(u32(thread_index()) / kWave),
                        lane = u32(thread_index()) % kWave;
  // Each lane shares its states with one neighbour and its channel with another. That halves the
  // cost of reading either from shared memory.
  const i32 share = u32(lane) / 2 % LANES, channel = u32(lane) / (2 * LANES) * 2 + lane % 2;
  const Channels channels;
  i32 stage = 1;
  // The lane's share of the block of states whose turn is next.
  Own state, rate;
  float step_sum = 0.0f;
};

template <int OWN, int LANES, bool REVERSE>
AM_DEVICE void walk(const DenseWalkParams& p, u32 block) {
  const Division job = divide(block, p.inputs.channel_blocks);
  const Division row = REVERSE ? divide(job.quotient, p.pieces) : Division{job.quotient, 0};
  Walk<OWN, LANES, REVERSE>(p, row.quotient, row.remainder, job.remainder).run();
}

}  // namespace am::dense
