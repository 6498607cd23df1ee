// The selective scan, forward.
//
// A block walks one sequence for a few channels, a tile at a time. A lane owns 16 steps of one
// channel, and LANES lanes share the channel: few where there are channels enough to fill the GPU,
// many for one long sequence. For each state in turn a lane scans its steps from zero, learns from
// its neighbours what really enters them, and scans again with the decays it has kept. So every
// input is read once and every exponential taken once.
#pragma once

#include "coefficients.h"
#include "lanes.h"
#include "pool.h"
#include "tokens.h"

namespace am::scan {

// GENERAL allows a constant B or C.
template <class Number, int LANES, bool GENERAL>
class Forward {
 public:
  AM_DEVICE Forward(const ScanForwardParams& p, u32 channel_block)
      : p(p), in(p.inputs), channels(channels_of<kChannels>(p.inputs, channel_block)) {}

  AM_DEVICE void run(i32 job) {
    const Range range = positions_of(in, job);
    const bool is_sequence = job < in.sequences;
    if (!is_sequence && range.begin == range.end) return;
    const Request request{p.pool, job};
    start(is_sequence && p.start_states.present() ? request.start_slot() : -1);

    Cursor cursor(in, job, range.begin, range.begin);
    const bool has_blocks = is_sequence && request.has_blocks();
    i64 limit = has_blocks ? min(range.begin + request.first_block_length(), range.end) : range.end;
    for (i32 block = 0;; ++block) {
      while (cursor.position < limit) scan(cursor.advance<kSteps>(limit));
      const bool is_last = limit == range.end;
      if (is_sequence && p.end_states.present()) keep(is_last ? request.end_slot() : request.block_slot(block));
      if (is_last) break;
      limit = min(limit + p.pool.block_size, range.end);
    }
    if (is_sequence && p.step_sums.present()) {
      const float total = sum_over_time<LANES>(step_total);
      if (lane.time == 0 && has_channel()) store(p.step_sums, p.step_sums.offset(job, channel()), total);
    }
  }

 private:
  enum Output { kOut, kUngated };
  static constexpr int kLaneSteps = 16, kSteps = LANES * kLaneSteps, kChannels = kThreads / LANES;
  // The states whose checkpoints make one vector.
  static constexpr int kTogether = GENERAL ? 1 : 4;
  using Rows = Coefficients<Number, LANES, kLaneSteps>;
  using Mover = Tokens<kChannels, kSteps, true>;
  // A state, and its rate unless GENERAL, whose largest states leave no room for that.
  using Record = Packed<Number, GENERAL ? 1 : 2>;

  struct Steps {
    float step[kLaneSteps], input[kLaneSteps], output[kLaneSteps], sum;
  };

  AM_DEVICE bool has_channel() const { return lane.channel < channels.count; }
  // A lane past the last channel repeats that one's parameters, on inputs of zero.
  AM_DEVICE i32 channel() const { return channels.first + min(lane.channel, channels.count - 1); }
  AM_DEVICE float* room() const { return shared_memory<float>(); }

  AM_DEVICE Record* records() const {
    return reinterpret_cast<Record*>(room() + p.room_floats) + lane.channel * (in.dstate | 1);
  }

  AM_DEVICE Mover mover_of(const Tile& tile) const {
    return {in, channels, tile, lane.channel, lane.time * kLaneSteps, room()};
  }

  AM_DEVICE Number rate(i32 n) const { return to_rate(load_number<Number>(in.a, in.a.offset(channel(), n))); }

  AM_DEVICE void start(i64 slot) {
    AM_NO_UNROLL for (i32 n = lane.time; n < in.dstate; n += LANES) {
      Record record = {};
      if constexpr (!GENERAL) record[1] = rate(n);
      if (slot >= 0 && has_channel()) {
        record[0] = load_number<Number>(p.start_states, p.start_states.offset(slot, channel(), n));
      }
      records()[n] = record;
    }
  }

  AM_DEVICE void keep(i64 slot) const {
    if (slot < 0) return;
    wave_barrier();
    AM_NO_UNROLL for (i32 n = lane.time; n < in.dstate && has_channel(); n += LANES) {
      store_number(p.end_states, p.end_states.offset(slot, channel(), n), records()[n][0]);
    }
  }

  AM_DEVICE void scan(const Tile tile) {
    if (tile.restarts) {
      wave_barrier();
      AM_NO_UNROLL for (i32 n = lane.time; n < in.dstate; n += LANES) records()[n][0] = {};
    }
    Steps steps;
    read_steps(mover_of(tile), steps);
    const i32 first_step = tile.base + lane.time * kLaneSteps;
    const i32 within = first_step - tile.base;
    Number* checkpoint = nullptr;
    if (p.checkpoints.present() && first_step % kCheckpointSteps == 0 && first_step > 0 && within >= tile.lo &&
        within < tile.hi && has_channel()) {
      const i64 offset = p.checkpoints.offset(tile.row, first_step / kCheckpointSteps - 1, channel());
      checkpoint = reinterpret_cast<Number*>(p.checkpoints.as<float>() + offset);
    }
    AM_NO_UNROLL for (i32 first = 0; first < in.dstate; first += in.state_block) {
      const i32 count = min(in.state_block, in.dstate - first);
      stage_coefficients<Rows, GENERAL, LANES <= 4 ? 1 : 2>(in, channels, tile, first, count, room());
      barrier();
      scan_states(first, count, steps, checkpoint);
    }
    write_outputs(mover_of(tile), steps.output);
  }

  AM_DEVICE void read_steps(const Mover& mover, Steps& steps) {
    mover.gather(kDelta, kZ);
    const auto delta = mover.fetch(kDelta, 0), u = mover.fetch(kU, 1);
    const float bias = load_or(in.delta_bias, in.delta_bias.offset(afresh(channel())), 0.0f);
    const float skip = load_or(in.d, in.d.offset(afresh(channel())), 0.0f);
    mover.prefetch(kZ, kDout, 0);
    mover.prefetch(kDelta, kZ, kSteps);
    mover.widen(kDelta, delta, steps.step);
    AM_UNROLL for (int i = 0; i < kLaneSteps; ++i) steps.step[i] += bias;
    if (in.softplus) {
      AM_UNROLL for (int i = 0; i < kLaneSteps; ++i) steps.step[i] = softplus(steps.step[i]);
    }
    mover.mask(steps.step);
    mover.widen(kU, u, steps.input);
    steps.sum = 0.0f;
    AM_UNROLL for (int i = 0; i < kLaneSteps; ++i) {
      steps.output[i] = skip * steps.input[i];
      steps.input[i] *= steps.step[i];
      steps.sum += steps.step[i];
    }
    step_total += steps.sum;
  }

  AM_DEVICE void scan_states(i32 first, i32 count, Steps& steps, Number* checkpoint) const {
    const float* row = room() + 4 * lane.time;
    AM_NO_UNROLL for (i32 n = first; n < first + count; n += kTogether) {
      Packed<Number, kTogether> entered = {};
      AM_UNROLL for (int i = 0; i < kTogether; ++i, row += Rows::kPitch) {
        if (i == 0 || n + i < in.dstate) entered[i] = scan_state(n + i, row, steps);
      }
      if (checkpoint != nullptr) store_packed(checkpoint + n, entered);
    }
  }

  // Adds state `n` to the outputs, and returns its value before the lane's first step.
  AM_DEVICE Number scan_state(i32 n, const float* row, Steps& steps) const {
    const Record record = records()[n];
    Number own_rate;
    if constexpr (GENERAL) own_rate = rate(n); else own_rate = record[1];
    Number decays[kLaneSteps], added[kLaneSteps], c[kLaneSteps], alone;
    Rows::read(added, row);
    Number b_factor, c_factor;
    if constexpr (GENERAL) {
      b_factor = load_factor<Number>(in.b_constant, channel(), n);
      c_factor = load_factor<Number>(in.c_constant, channel(), n) * float(kParts<Number>);
    }
    AM_UNROLL for (int i = 0; i < kLaneSteps; ++i) {
      if constexpr (GENERAL) added[i] = added[i] * b_factor;
      decays[i] = decay(own_rate, steps.step[i]);
      added[i] = added[i] * steps.input[i];
      alone = i == 0 ? added[0] : mad(decays[i], alone, added[i]);
    }
    const Number entered = entering<1, LANES>(lane.time, record[0], decay(own_rate, steps.sum), alone);
    Rows::read(c, row + in.state_block * Rows::kPitch);
    Number state = entered;
    AM_UNROLL for (int i = 0; i < kLaneSteps; ++i) {
      if constexpr (GENERAL) c[i] = c[i] * c_factor;
      state = mad(decays[i], state, added[i]);
      steps.output[i] = real_mad(c[i], state, steps.output[i]);
    }
    wave_barrier();
    if (lane.time == LANES - 1) records()[n][0] = state;
    return entered;
  }

  AM_DEVICE void write_outputs(const Mover& mover, float* output) const {
    if (!p.outputs[kOut].present()) return;
    mover.gather(kZ, kDout);
    const auto z = mover.fetch(kZ, 0);
    mover.begin_writing();
    if (p.outputs[kUngated].present()) mover.put(p.outputs[kUngated], kUngated, output);
    if (in.tokens[kZ].present()) {
      float gate[kLaneSteps];
      mover.widen(kZ, z, gate);
      AM_UNROLL for (int i = 0; i < kLaneSteps; ++i) output[i] *= silu(gate[i]);
    }
    mover.put(p.outputs[kOut], kOut, output);
    mover.scatter(p.outputs);
  }

  const ScanForwardParams& p;
  const ScanInputs& in;
  const Channels channels;
  const Lane<LANES> lane{};
  float step_total = 0.0f;
};

template <class Number, int LANES, bool GENERAL>
AM_DEVICE void forward(const ScanForwardParams& p, u32 block) {
  const Division job = divide(block, p.inputs.channel_blocks);
  Forward<Number, LANES, GENERAL>(p, job.remainder).run(job.quotient);
}

}  // namespace am::scan
