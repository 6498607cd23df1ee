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
      : p(p), in(p.inputs), channels(channels_of(p.inputs, channel_block, kChannels)) {}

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
      if (is_sequence && p.end_states.present())
        keep(is_last ? request.end_slot() : request.block_slot(block));
      if (is_last) break;
      limit = min(limit + p.pool.block_size, range.end);
    }
    if (is_sequence && p.step_sums.present()) {
      const float total = sum_over_time<LANES>(step_total);
      if (lane.time == 0 && has_channel())
        store(p.step_sums, p.step_sums.offset(job, channel()), total);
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

  AM_DEVICE Number rate(i32 n) const {
    return to_rate(load_number<Number>(in.a, in.a.offset(channel(), n)));
  }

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
    Staging<Rows, GENERAL> staging(in, channels, tile, room());
    staging.request(0);
    Steps steps;
    read_steps(mover_of(tile), steps);
    for (i32 first = 0; first < in.dstate;) {
      const i32 count = min(in.state_block, in.dstate - first);
      staging.fill(first, count);
      barrier();
      scan_states(tile, first, count, steps);
      first += count;
      if (first == in.dstate) break;
      staging.request(first);
    }
    write_outputs(mover_of(tile), steps.output);
  }

  AM_DEVICE void read_steps(const Mover& mover, Steps& steps) {
    const Own own_bias(in.delta_bias, afresh(channel())), own_skip(in.d, afresh(channel()));
    float tokens[2][kLaneSteps];
    mover.template read<kDelta, 2>(tokens);
    mover.prefetch(kZ, kDout, 0);
    mover.prefetch(kDelta, kZ, kSteps);
    const float bias = own_bias.value(), skip = own_skip.value();
    AM_UNROLL for (int i = 0; i < kLaneSteps; ++i) steps.step[i] = tokens[kDelta][i] + bias;
    if (in.softplus) {
      AM_UNROLL for (int i = 0; i < kLaneSteps; ++i) steps.step[i] = softplus(steps.step[i]);
    }
    mover.mask(steps.step);
    steps.sum = 0.0f;
    AM_UNROLL for (int i = 0; i < kLaneSteps; ++i) {
      steps.output[i] = skip * tokens[kU][i];
      steps.input[i] = tokens[kU][i] * steps.step[i];
      steps.sum += steps.step[i];
    }
    step_total += steps.sum;
  }

  // One state's steps, scanned from zero.
  struct Begun {
    Number decays[kLaneSteps], added[kLaneSteps], alone, through, carried;
  };

  // The second scan of each state runs beside the first of the next, step by step. That spreads the
  // exponentials evenly, and gives each chain of dependent instructions another to hide behind.
  AM_DEVICE void scan_states(const Tile& tile, i32 first, i32 count, Steps& steps) const {
    const i32 time = afresh(lane.time), within = time * kLaneSteps, step = tile.base + within;
    const bool keeps = p.checkpoints.present() && step % kCheckpointSteps == 0 && step > 0 &&
                       within >= tile.lo && within < tile.hi && has_channel();
    // Every second lane may be at a checkpoint. It collects its states behind the rows.
    Number* const collected = reinterpret_cast<Number*>(room() + in.state_block * Rows::kPitch) +
                              (lane.channel * LANES + time) / 2 * (in.state_block + 1);
    const float* row = room() + 4 * time;
    Record* record = records() + first;
    Number* kept = collected;
    Begun begun;
    advance<false, true>(first - 1, row - Rows::kPitch, record - 1, begun, steps);
    const i32 last = first + count - 1;
    AM_NO_UNROLL for (i32 n = first; n < last; ++n, ++record, ++kept, row += Rows::kPitch) {
      const Number entered = advance<true, true>(n, row, record, begun, steps);
      if (keeps) *kept = entered;
    }
    const Number entered = advance<true, false>(last, row, record, begun, steps);
    if (!keeps) return;
    *kept = entered;
    const i64 offset = p.checkpoints.offset(tile.row, u32(step) / kCheckpointSteps - 1, channel());
    Number* const to = reinterpret_cast<Number*>(p.checkpoints.as<float>() + offset) + first;
    AM_NO_UNROLL for (i32 n = 0; n < count; n += kTogether) {
      Packed<Number, kTogether> states;
      AM_UNROLL for (int i = 0; i < kTogether; ++i) states[i] = collected[n + i];
      store_packed(to + n, states);
    }
  }

  // Adds state `n` to the outputs if FINISH, and returns its value before the lane's first step.
  // Starts on state `n + 1` if BEGIN.
  template <bool FINISH, bool BEGIN>
  AM_DEVICE Number advance(i32 n, const float* row, Record* record, Begun& begun,
                           Steps& steps) const {
    Number entered = {}, b[kLaneSteps], c[kLaneSteps], next_rate, b_factor, c_factor, carried;
    if constexpr (BEGIN) {
      const Record next = record[1];
      carried = next[0];
      if constexpr (GENERAL)
        next_rate = rate(n + 1);
      else
        next_rate = next[1];
      if constexpr (GENERAL) b_factor = load_factor<Number>(in.b_constant, channel(), n + 1);
      Rows::read(b, row + Rows::kPitch);
    }
    if constexpr (FINISH) {
      entered = entering<LANES>(lane.time, begun.carried, begun.through, begun.alone);
      if constexpr (GENERAL)
        c_factor = load_factor<Number>(in.c_constant, channel(), n) * float(kParts<Number>);
      Rows::read(c, row + Rows::kOfC);
    }
    Number state = entered;
    AM_UNROLL for (int i = 0; i < kLaneSteps; ++i) {
      if constexpr (FINISH) {
        if constexpr (GENERAL) c[i] = c[i] * c_factor;
        state = mad(begun.decays[i], state, begun.added[i]);
        steps.output[i] = real_mad(c[i], state, steps.output[i]);
      }
      if constexpr (BEGIN) {
        if constexpr (GENERAL) b[i] = b[i] * b_factor;
        begun.decays[i] = decay(next_rate, steps.step[i]);
        begun.added[i] = b[i] * steps.input[i];
        begun.alone = i == 0 ? begun.added[0] : mad(begun.decays[i], begun.alone, begun.added[i]);
      }
    }
    if constexpr (BEGIN) begun.through = decay(next_rate, steps.sum), begun.carried = carried;
    if constexpr (FINISH) {
      wave_barrier();
      if (lane.time == LANES - 1) record[0][0] = state;
    }
    return entered;
  }

  AM_DEVICE void write_outputs(const Mover& mover, const float* output) const {
    if (!p.outputs[kOut].present()) return;
    float values[2][kLaneSteps];
    AM_UNROLL for (int i = 0; i < kLaneSteps; ++i)
      values[kOut][i] = values[kUngated][i] = output[i];
    if (in.tokens[kZ].present()) {
      float z[1][kLaneSteps];
      mover.template read<kZ, 1>(z);
      AM_UNROLL for (int i = 0; i < kLaneSteps; ++i) values[kOut][i] *= silu(z[0][i]);
    }
    mover.write(p.outputs, values);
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
