// The selective scan, backward.
//
// A block walks a chunk of a sequence from its end, 32 steps at a time. Four lanes share a channel,
// 8 steps each. For each state they replay the tile from its checkpoint and scan the adjoint back
// through it, with the same decays. Where sequences and channels alone cannot fill the GPU, a
// sequence has several chunks, and a first launch (SUMMARISE) finds what each does to the adjoint.
#pragma once

#include "adjoint.h"
#include "channel_sums.h"
#include "coefficients.h"
#include "lanes.h"
#include "tokens.h"

namespace am::scan {

// softplus'(x), from step = softplus(x). The series keeps the digits of a small step.
AM_DEVICE float softplus_slope(float step) {
  const float series =
      fma(fma(fma(fma(step, 1.0f / 120, -1.0f / 24), step, 1.0f / 6), step, -0.5f), step, 1.0f);
  return step < 0.2f ? series * step : 1.0f - exp_fast(-step);
}

// GENERAL allows a constant B or C. Without it a lane has two channels, which share their loads of
// B and C and the shuffles that sum dB and dC.
template <class Number, bool GENERAL, bool SUMMARISE>
class Backward {
 public:
  AM_DEVICE Backward(const ScanBackwardParams& p, u32 channel_block, i32 worker)
      : p(p),
        in(p.inputs),
        channels(channels_of(p.inputs, channel_block, kChannels)),
        worker(worker) {}

  AM_DEVICE void run() {
    if constexpr (!SUMMARISE) {
      records().clear_sums(p.da);
      if constexpr (GENERAL) {
        records().clear_sums(p.db_constant);
        records().clear_sums(p.dc_constant);
      }
    }
    AM_NO_UNROLL for (i32 job = worker; job < p.jobs; job += p.workers) {
      const Division chunk = divide(job, p.chunks);
      if (!SUMMARISE || (chunk.remainder > 0 && i32(chunk.quotient) < in.sequences))
        walk(chunk.quotient, chunk.remainder);
    }
    if constexpr (!SUMMARISE) {
      store_channel_sums(p.dd, dd);
      store_channel_sums(p.dbias, dbias);
    }
  }

 private:
  enum Output { kDu, kDdelta, kDz, kOut };
  static constexpr int kLanes = 4, kLaneSteps = kCheckpointSteps / kLanes;
  static constexpr int kOwn = GENERAL ? 1 : 2, kChannels = kOwn * kThreads / kLanes,
                       kEach = kOwn * kLaneSteps;
  using Rows = Coefficients<Number, kLanes, kLaneSteps>;
  using Mover = Tokens<kChannels, kCheckpointSteps, false>;
  using Sums = ChannelSums<kLanes, kLaneSteps * kParts<Number>>;

  // The last three are sums over the states.
  struct Steps {
    float step[kEach], input[kEach], dy[kEach], sum[kOwn];
    float y[kEach], dinput[kEach], dstep[kEach];
  };

  // One state of one channel, before the lanes have been joined.
  struct Begun {
    // Entry `i + 1` of `states` is first what step `i` adds, and then the state after it.
    Number decays[kLaneSteps], states[kLaneSteps + 1], rate, da;
    Relay<1, kLanes, Number> on;
    Relay<-1, kLanes, Number> back;
  };

  AM_DEVICE Records<Number, kChannels> records() const { return {p, channels, worker}; }
  AM_DEVICE float* rows() const {
    return reinterpret_cast<float*>(records().all() + in.state_block * kChannels);
  }
  AM_DEVICE float* room() const { return rows() + in.state_block * Rows::kPitch; }
  AM_DEVICE i32 own(int j) const { return lane.channel + j * kChannels / 2; }
  AM_DEVICE i32 channel(int j) const {
    return channels.first + min(afresh(own(j)), channels.count - 1);
  }
  AM_DEVICE bool speaks_for(int j) const { return lane.time == 0 && own(j) < channels.count; }

  AM_DEVICE Mover mover_of(const Tile& tile) const {
    return {in, channels, tile, lane.channel, lane.time * kLaneSteps, room()};
  }

  // Chunks meet at checkpoints. A sequence that runs past the end of its row has only one.
  AM_DEVICE Range chunk_of(const Range& whole, i32 sequence, i32 chunk) const {
    if (p.chunks.value == 1) return whole;
    const i32 step = Cursor(in, sequence, whole.begin, whole.begin).step_in_row();
    if (step + whole.end - whole.begin > in.seqlen)
      return {chunk == 0 ? whole.begin : whole.end, whole.end};
    const i64 origin = whole.begin - step % kCheckpointSteps;
    const u32 tiles = ceil_div(u32(whole.end - origin), u32(kCheckpointSteps));
    const i64 length =
        i64(divide(tiles + p.chunks.value - 1, p.chunks).quotient) * kCheckpointSteps;
    const auto bound = [&](i32 k) { return min(max(origin + k * length, whole.begin), whole.end); };
    return {bound(chunk), bound(chunk + 1)};
  }

  AM_DEVICE void walk(i32 sequence, i32 chunk) {
    const Range whole = positions_of(in, sequence), range = chunk_of(whole, sequence, chunk);
    const i32 start = sequence < in.sequences && p.tensors.start_states.present() ? sequence : -1;
    barrier();
    records().template enter<SUMMARISE>(sequence, chunk);
    barrier();
    const bool resident = in.dstate <= in.state_block;
    bool cut = false, ever_cut = false;
    float span[kOwn] = {};
    for (Cursor cursor(in, sequence, whole.begin, range.end); cursor.position > range.begin;) {
      const bool is_first = cursor.position == range.end;
      const Tile tile = cursor.retreat(range.begin);
      const bool at_start = cursor.position == whole.begin;
      Staging<Rows, GENERAL> staging(in, channels, tile, rows());
      staging.request(0);
      auto states = records().template request<SUMMARISE>(0, tile, at_start);
      Steps steps;
      read_steps(mover_of(tile), steps);
      if constexpr (!SUMMARISE) records().prefetch_before(tile);
      for (i32 first = 0; first < in.dstate;) {
        const i32 count = min(in.state_block, in.dstate - first);
        const bool from_rest = !resident || is_first, is_cut = cut || tile.padding;
        records().template load<SUMMARISE>(first, count, states, from_rest, is_cut,
                                           at_start && !tile.restarts ? start : -1);
        staging.fill(first, count);
        barrier();
        scan_states(first, count, steps);
        barrier();
        if constexpr (!SUMMARISE) Sums::store(p, channels, tile, first, count, room());
        if (!resident || cursor.position == range.begin)
          records().template rest<SUMMARISE>(first, count);
        first += count;
        if (first == in.dstate) break;
        staging.request(first);
        states = records().template request<SUMMARISE>(first, tile, at_start);
      }
      if constexpr (!SUMMARISE) write_gradients(mover_of(tile), steps);
      AM_UNROLL for (int j = 0; j < kOwn; ++j) span[j] += steps.sum[j];
      cut = tile.restarts;
      ever_cut |= cut;
    }
    barrier();
    if (SUMMARISE || (chunk == 0 && sequence < in.sequences && p.tensors.dstart_states.present())) {
      records().template leave<SUMMARISE>(sequence, cut);
    }
    if constexpr (SUMMARISE) {
      AM_UNROLL for (int j = 0; j < kOwn; ++j) {
        const Packed<float, 2> summary = {{span[j], float(ever_cut)}};
        if (speaks_for(j))
          store_packed(p.spans.as<float>() + p.spans.offset(worker, channel(j)), summary);
      }
    }
  }

  AM_DEVICE void read_steps(const Mover& mover, Steps& steps) {
    const Own biases[] = {{in.delta_bias, channel(0)}, {in.delta_bias, channel(kOwn - 1)}};
    const Own skips[] = {{in.d, channel(0)}, {in.d, channel(kOwn - 1)}};
    float tokens[4][kEach];
    mover.template read<kDelta, 4>(tokens);
    mover.prefetch(kDelta, kDout + 1, -kCheckpointSteps);
    const float bias[] = {biases[0].value(), biases[1].value()},
                skip[] = {skips[0].value(), skips[1].value()};

    AM_UNROLL for (int i = 0; i < kEach; ++i)
      steps.step[i] = tokens[kDelta][i] + bias[i / kLaneSteps];
    if (in.softplus) {
      AM_UNROLL for (int i = 0; i < kEach; ++i) steps.step[i] = softplus(steps.step[i]);
    }
    mover.mask(steps.step);
    if (in.tokens[kZ].present()) {
      AM_UNROLL for (int i = 0; i < kEach; ++i) tokens[kDout][i] *= silu(tokens[kZ][i]);
    }
    AM_UNROLL for (int j = 0; j < kOwn; ++j) steps.sum[j] = 0.0f;
    AM_UNROLL for (int i = 0; i < kEach; ++i) {
      const int j = i / kLaneSteps;
      steps.sum[j] += steps.step[i];
      steps.dy[i] = tokens[kDout][i];
      if constexpr (!SUMMARISE) {
        dd[j] = fma(steps.dy[i], tokens[kU][i], dd[j]);
        steps.y[i] = skip[j] * tokens[kU][i];
        steps.input[i] = tokens[kU][i] * steps.step[i];
        steps.dinput[i] = steps.dstep[i] = 0.0f;
      }
    }
    if constexpr (SUMMARISE) accumulate(steps);
    // Or the compiler would add them up again for every state.
    AM_UNROLL for (int j = 0; j < kOwn; ++j)
      steps.sum[j] = bit_cast<float>(afresh(bit_cast<i32>(steps.sum[j])));
  }

  // Makes each step the sum of the tile's steps through it, and `sum` that of them all.
  AM_DEVICE void accumulate(Steps& steps) const {
    AM_UNROLL for (int j = 0; j < kOwn; ++j) {
      float before = entering<kLanes>(lane.time, 0.0f, 1.0f, steps.sum[j]);
      AM_UNROLL for (int i = j * kLaneSteps; i < (j + 1) * kLaneSteps; ++i)
        steps.step[i] = before += steps.step[i];
      steps.sum[j] = sum_over_time<kLanes>(steps.sum[j]);
    }
  }

  // The adjoint before a tile is a plain sum over its steps, so a summary needs no scan.
  AM_DEVICE void summarise(Record<Number>* record, const Number* c, const Steps& steps) const {
    constexpr int kLast = kOwn - 1, kApart = Lane<kLanes>::kApart;
    Number added[kOwn] = {}, rates[kOwn];
    AM_UNROLL for (int j = 0; j < kOwn; ++j) {
      rates[j] = record[j * kChannels / 2].rate;
      AM_UNROLL for (int i = 0, at = j * kLaneSteps; i < kLaneSteps; ++i, ++at) {
        added[j] = mad(decay(rates[j], steps.step[at]), c[i] * steps.dy[at], added[j]);
      }
    }
    // Even lanes finish one channel and odd lanes the other, with half the shuffles and decays.
    const bool is_odd = lane.time & kLast;
    Number& adjoint = record[is_odd ? kChannels / 2 : 0].adjoint;
    const float span = is_odd ? steps.sum[kLast] : steps.sum[0];
    const Number through = decay(choose(is_odd, rates[kLast], rates[0]), span) * adjoint;
    const auto from_neighbour = [](float part) { return shuffle_xor<kApart>(part); };
    const auto from_other_pair = [](float part) { return shuffle_xor<2 * kApart>(part); };
    Number sum = choose(is_odd, added[kLast], added[0]);
    sum = sum + each_part(choose(is_odd, added[0], added[kLast]), from_neighbour);
    sum = sum + each_part(sum, from_other_pair) + through;
    wave_barrier();
    if (lane.time < kOwn) adjoint = sum;
  }

  AM_DEVICE void scan_states(i32 first, i32 count, Steps& steps) const {
    const float* row = rows() + 4 * afresh(lane.time);
    Record<Number>* record = records().all() + afresh(lane.channel);
    float* sums = Sums::place(room(), afresh(lane.time));
    AM_NO_UNROLL for (i32 n = first; n < first + count;
                      ++n, row += Rows::kPitch, record += kChannels, sums += Sums::kPitch) {
      scan_state(n, row, record, sums, steps);
    }
  }

  AM_DEVICE void scan_state(i32 n, const float* row, Record<Number>* record, float* channel_sums,
                            Steps& steps) const {
    Number b[kLaneSteps], c[kLaneSteps];
    if constexpr (!SUMMARISE) Rows::read(b, row);
    Rows::read(c, row + Rows::kOfC);
    if constexpr (GENERAL) {
      const Number b_factor = load_factor<Number>(in.b_constant, channel(0), n);
      const Number c_factor =
          load_factor<Number>(in.c_constant, channel(0), n) * float(kParts<Number>);
      AM_UNROLL for (int i = 0; i < kLaneSteps; ++i) {
        if constexpr (!SUMMARISE) b[i] = b[i] * b_factor;
        c[i] = c[i] * c_factor;
      }
    }
    if constexpr (SUMMARISE) return summarise(record, c, steps);
    Begun begun[kOwn];
    AM_UNROLL for (int j = 0; j < kOwn; ++j)
      begin(j, record[j * kChannels / 2], b, c, steps, begun[j]);
    // Taking the scans in turn lets each one's shuffles travel while the others' are issued.
    AM_UNROLL for (int i = 1; i < kLanes; ++i) {
      AM_UNROLL for (int j = 0; j < kOwn; ++j)
        begun[j].on.pass(lane.time), begun[j].back.pass(lane.time);
    }
    // dB for each step, then dC.
    Number sums[2 * kLaneSteps], adjoints[kOwn], das[kOwn];
    AM_UNROLL for (int j = 0; j < kOwn; ++j)
      finish(j, begun[j], b, c, steps, sums, adjoints[j], das[j]);
    AM_UNROLL for (int j = 0; j < kOwn; ++j) das[j] = begun[j].da + sum_over_time<kLanes>(das[j]);
    if constexpr (GENERAL) {
      AM_UNROLL for (int i = kLaneSteps; i < 2 * kLaneSteps; ++i)
        sums[i] = sums[i] * float(kParts<Number>);
      add_to_constant(p.db_constant, n, sums);
      add_to_constant(p.dc_constant, n, sums + kLaneSteps);
    }
    Array<float, 2 * kLaneSteps * kParts<Number>> floats = bit_cast<decltype(floats)>(sums);
    Sums::add_lanes(channel_sums, floats.value);
    wave_barrier();
    AM_UNROLL for (int j = 0; j < kOwn; ++j) {
      if (lane.time == 0)
        record[j * kChannels / 2].adjoint = adjoints[j], record[j * kChannels / 2].da = das[j];
    }
  }

  // Scans one state of channel `j` through the lane's steps from zero, both ways.
  AM_DEVICE void begin(int j, const Record<Number> record, const Number* b, const Number* c,
                       const Steps& steps, Begun& begun) const {
    const float *step = steps.step + j * kLaneSteps, *input = steps.input + j * kLaneSteps,
                *dy = steps.dy + j * kLaneSteps;
    const Number through = decay(record.rate, steps.sum[j]);
    Number alone;
    AM_UNROLL for (int i = kLaneSteps - 1; i >= 0; --i) {
      begun.decays[i] = decay(record.rate, step[i]);
      alone = begun.decays[i] * (i == kLaneSteps - 1 ? c[i] * dy[i] : mad(c[i], dy[i], alone));
    }
    begun.back = {record.adjoint, through, alone};
    AM_UNROLL for (int i = 0; i < kLaneSteps; ++i) {
      begun.states[i + 1] = b[i] * input[i];
      alone = i == 0 ? begun.states[1] : mad(begun.decays[i], alone, begun.states[i + 1]);
    }
    begun.on = {record.state, through, alone};
    begun.rate = in_base_two(record.rate), begun.da = record.da;
  }

  // `adjoint` becomes that before the lane's steps.
  AM_DEVICE void finish(int j, Begun& begun, const Number* b, const Number* c, Steps& steps,
                        Number* sums, Number& adjoint, Number& da) const {
    const int at = j * kLaneSteps;
    const float *step = steps.step + at, *input = steps.input + at, *dy = steps.dy + at;
    Number* const states = begun.states;
    states[0] = begun.on.value;
    AM_UNROLL for (int i = 0; i < kLaneSteps; ++i) {
      states[i + 1] = mad(begun.decays[i], states[i], states[i + 1]);
      steps.y[at + i] = real_mad(c[i], states[i + 1], steps.y[at + i]);
      sums[kLaneSteps + i] =
          j == 0 ? states[i + 1] * dy[i] : mad(states[i + 1], dy[i], sums[kLaneSteps + i]);
    }
    adjoint = begun.back.value, da = {};
    AM_UNROLL for (int i = kLaneSteps - 1; i >= 0; --i) {
      adjoint = mad(c[i], dy[i], adjoint);
      steps.dinput[at + i] = real_mad(adjoint, b[i], steps.dinput[at + i]);
      sums[i] = j == 0 ? adjoint * input[i] : mad(adjoint, input[i], sums[i]);
      adjoint = adjoint * begun.decays[i];
      const Number dexponent = adjoint * states[i];
      steps.dstep[at + i] = real_mad(begun.rate, dexponent, steps.dstep[at + i]);
      da = mad(dexponent, step[i], da);
    }
  }

  AM_DEVICE void add_to_constant(const View<4>& gradient, i32 n, const Number* values) const {
    if (!gradient.present()) return;
    Number sum = values[0];
    AM_UNROLL for (int i = 1; i < kLaneSteps; ++i) sum = sum + values[i];
    sum = conjugate(sum_over_time<kLanes>(sum));
    const i64 offset = gradient.offset(worker, channel(0), n);
    if (speaks_for(0)) store_number(gradient, offset, sum + load_number<Number>(gradient, offset));
  }

  // Reading the inputs again, from the cache, spares their registers while the states are scanned.
  AM_DEVICE void write_gradients(const Mover& mover, Steps& steps) {
    const Own skips[] = {{in.d, channel(0)}, {in.d, channel(kOwn - 1)}};
    float tokens[3][kEach], outputs[4][kEach];
    mover.template read<kU, 3>(tokens);
    const float skip[] = {skips[0].value(), skips[1].value()};
    const float *u = tokens[0], *z = tokens[kZ - kU], *dout = tokens[kDout - kU];
    AM_UNROLL for (int i = 0; i < kEach; ++i) {
      outputs[kDdelta][i] = fma(steps.dinput[i], u[i], steps.dstep[i] * kLn2);
      outputs[kDu][i] = fma(steps.dinput[i], steps.step[i], skip[i / kLaneSteps] * steps.dy[i]);
      outputs[kOut][i] = outputs[kDz][i] = steps.y[i];
    }
    if (in.softplus) {
      AM_UNROLL for (int i = 0; i < kEach; ++i)
        outputs[kDdelta][i] *= softplus_slope(steps.step[i]);
    }
    mover.mask(outputs[kDdelta]);
    AM_UNROLL for (int i = 0; i < kEach; ++i) dbias[i / kLaneSteps] += outputs[kDdelta][i];
    if (in.tokens[kZ].present()) {
      AM_UNROLL for (int i = 0; i < kEach; ++i) {
        const float open = sigmoid(z[i]);
        outputs[kDz][i] *= dout[i] * silu_slope(z[i], open);
        outputs[kOut][i] *= z[i] * open;
      }
    }
    mover.write(p.tensors.outputs, outputs);
  }

  AM_DEVICE void store_channel_sums(const View<2>& partials, const float* sums) const {
    if (!partials.present()) return;
    AM_UNROLL for (int j = 0; j < kOwn; ++j) {
      const float sum = sum_over_time<kLanes>(sums[j]);
      if (speaks_for(j)) partials.as<float>()[partials.offset(worker, channel(j))] = sum;
    }
  }

  const ScanBackwardParams& p;
  const ScanInputs& in;
  const Channels channels;
  const i32 worker;
  const Lane<kLanes> lane{};
  float dd[kOwn] = {}, dbias[kOwn] = {};
};

template <class Number, bool GENERAL, bool SUMMARISE>
AM_DEVICE void backward(const ScanBackwardParams& p, u32 block) {
  const Division worker = divide(block, p.inputs.channel_blocks);
  Backward<Number, GENERAL, SUMMARISE>(p, worker.remainder, worker.quotient).run();
}

}  // namespace am::scan
