// The backward pass. A block takes 64 channels through a chunk of a row, from its end, a tile of 32
// steps at a time, and through each tile in rounds of one plane of 8 states.
//
// A wave has 8 seats of four lanes, and a seat two channels. In turn `i` of a round, seat `k` has
// state (k + i) % 8, and then hands its sums of dB and dC to the seat that has that state next. So
// summing over channels takes one shuffle a value, and no addition of its own. With 1, 2 or 4
// states in all, a round has only that many turns, and seats that end on the same state add up.
#pragma once

#include "pair_sum.h"
#include "replay.h"

namespace am::dense {

// RESIDENT: whether the records are in shared memory. A round then has two turns at least.
template <bool RESIDENT>
class Backward {
 public:
  AM_DEVICE Backward(const DenseBackwardParams& p, u32 block)
      : p(p),
        in(p.inputs),
        block(block),
        job(divide(block, in.channel_blocks)),
        chunk(divide(job.quotient, p.workers)),
        channels(in, job.remainder, wave, kPair * kSeats) {}

  AM_DEVICE void run() {
    AM_UNROLL for (int j = 0; j < kPair; ++j)
      bias[j] = channels.value(in.delta_bias, own(j)), skip[j] = channels.value(in.d, own(j));
    const i32 end = p.head_steps + i32(chunk.quotient) * p.tail_steps;
    AM_NO_UNROLL for (row = chunk.remainder; row < p.batch; row += p.workers.value)
      walk(chunk.quotient == 0 ? 0 : end - p.tail_steps, end);
    store_sums();
  }

 private:
  enum Output { kDu, kDdelta, kDz, kOut };
  static constexpr int kSeats = kPlaneStates, kBlockSeats = kWaves * kSeats;
  static constexpr int kSteps = kCheckpointSteps;
  using Mover = Windows<kSteps, kPair>;

  // What a round needs and what it leaves. The padding keeps lanes in different banks.
  struct Stage {
    Quad coefficients[kTimeLanes][2 * kPlanePitch + 2];
    float checkpoints[kWaves][kPair * kSeats][kPlaneStates];
    float sums[kWaves][2 * kPlaneStates][kSteps + 4];
  };

  // What every seat has in one turn.
  struct Turn {
    Record records[kBlockSeats];
    Pair da[kWaves * kWave];
  };

  // Shared memory has two stages, two tiles of tokens for each wave, and the turns if RESIDENT.
  AM_DEVICE Stage& stage_at(i32 which) const { return shared_memory<Stage>()[which]; }
  AM_DEVICE u8* room(i32 index) const {
    return reinterpret_cast<u8*>(&stage_at(2)) + index * p.tile_bytes;
  }
  // There is one more than there are states, so that the last turn can look ahead.
  AM_DEVICE Turn* turns() const {
    return RESIDENT ? reinterpret_cast<Turn*>(room(2 * kWaves))
                    : p.turns.as<Turn>() + i64(block) * (p.rounds * kPlaneStates + 1);
  }

  AM_DEVICE Mover windows(i32 base) const {
    return {in, channels, row, base, seat, time * kRun, room(2 * wave + u32(base) / kSteps % 2)};
  }

  AM_DEVICE i32 own(int j) const { return seat + j * kSeats; }
  AM_DEVICE i32 wrapped(i32 state) const { return state & (p.turns_each - 1); }
  AM_DEVICE i32 block_seat() const { return u32(thread_index()) / kTimeLanes; }

  // Deals out the turns of the seat's channels to its lanes, with the state that each is of.
  template <class Visit>
  AM_DEVICE void each_turn(Visit visit) const {
    AM_NO_UNROLL for (i32 first = 0; first < p.rounds * p.turns_each; first += kTimeLanes) {
      const i32 turn = first + time, n = (turn & -p.turns_each) + wrapped(seat + turn);
      AM_UNROLL for (int j = 0; j < kPair; ++j)
        visit(turns()[turn], j, channels.first + own(j), n,
              own(j) < channels.left && n < in.dstate);
    }
  }

  AM_DEVICE void walk(i32 begin, i32 end) {
    i32 base = (min(end, in.seqlen) - 1) & -kSteps;
    windows(base).template request<4>(-kSteps);
    request_round(base, 0);
    enter(end < in.seqlen);
    for (bool is_first = true; base >= begin; base -= kSteps, is_first = false) {
      next_stage();
      if (base > begin) windows(base - kSteps).template request<4>(-kSteps);
      if (!is_first) add_waves(base + kSteps, p.rounds - 1);
      Steps steps;
      read_steps(windows(base), steps);
      Record record = turns()->records[block_seat()];
      for (i32 round = 0;; ++round) {
        const bool more = round + 1 < p.rounds;
        if (more || base > begin) request_round(more ? base : base - kSteps, more ? round + 1 : 0);
        scan_round(turns() + round * kPlaneStates, record, steps);
        if (!more) break;
        next_stage();
        add_waves(base, round);
      }
      write_gradients(windows(base), steps);
    }
    next_stage();
    add_waves(begin, p.rounds - 1);
    if (begin == 0 && p.tensors.dstart_states.present()) {
      each_turn([&](Turn& turn, int j, i32 c, i32 n, bool exists) {
        const float adjoint = turn.records[block_seat()].adjoint[j];
        if (exists) store(p.tensors.dstart_states, p.tensors.dstart_states.offset(row, c, n), adjoint);
      });
    }
  }

  // Sets the adjoints at the end of the chunk.
  AM_DEVICE void enter(bool has_later_chunk) const {
    const View<4>& from = has_later_chunk ? p.adjoints : p.tensors.dend_states;
    const bool is_first_row = row == i32(chunk.remainder);
    each_turn([&](Turn& turn, int j, i32 c, i32 n, bool exists) {
      const i64 offset =
          has_later_chunk ? from.offset(row, chunk.quotient, c, n) : from.offset(row, c, n);
      u32 words[2] = {};
      fetch_elements<1>(words, from, offset, 0, exists && from.present());
      fetch_elements<1>(words + 1, in.a, in.a.offset(c, n), 0, exists && is_first_row);
      Record& record = turn.records[block_seat()];
      widen_elements<1>(&record.adjoint[j], from.dtype, words);
      if (!is_first_row) return;
      float a;
      widen_elements<1>(&a, in.a.dtype, words + 1);
      record.rate[j] = a * kLog2e;
      AM_UNROLL for (int i = 0; i < kTimeLanes; ++i)
        turn.da[block_seat() * kTimeLanes + i][j] = 0.0f;
    });
  }

  AM_DEVICE void next_stage() {
    await_copies<0>();
    barrier();
    stage ^= 1;
  }

  AM_DEVICE void request_round(i32 base, i32 round) const {
    Stage& to = stage_at(stage ^ 1);
    const u32 thread = afresh(thread_index());
    const Quad* plane = staged_plane(in, row, channels.group, round, base);
    copy_async(&to.coefficients[thread / kWave][thread % kWave], plane + thread, true, plane);
    // Many states' records outgrow the L2 cache.
    if (!RESIDENT && thread < sizeof(Turn) * kPlaneStates / 128)
      prefetch(reinterpret_cast<const u8*>(turns() + round * kPlaneStates) + 128 * thread);
    const i32 c = thread % kWave / 2, within = thread % 2 * 4, n = round * kPlaneStates + within;
    float* const states = to.checkpoints[wave][c] + within;
    const bool exists = c < channels.left && n < in.dstate;
    if (base > 0) {
      const float* from =
          element<float>(p.tensors.checkpoints, row, u32(base) / kSteps - 1, channels.first + c);
      copy_async(states, from + n, exists, plane);
    } else {
      const View<4>& given = p.tensors.start_states;
      u32 words[4] = {};
      fetch_elements<4>(words, given, given.offset(row, channels.first + c, n), given.stride[2],
                        exists && given.present() ? bits_within(n, 0, 4, 0, in.dstate) : 0);
      Quad quad;
      widen_elements<4>(quad.value, given.dtype, words);
      store_packed(states, quad);
    }
    commit_copies();
  }

  AM_DEVICE void read_steps(const Mover& mover, Steps& steps) {
    float tokens[4][Mover::kEach];
    mover.template read<4>(tokens);
    mover.activate(steps.step, tokens[kDelta], bias);
    if (in.tokens[kZ].present()) {
      AM_UNROLL for (int i = 0; i < Mover::kEach; ++i) tokens[kDout][i] *= silu(tokens[kZ][i]);
    }
    AM_UNROLL for (int i = 0; i < Mover::kEach; ++i) {
      const int j = i / kRun;
      steps.span[j] = i % kRun == 0 ? steps.step[i] : steps.span[j] + steps.step[i];
      steps.dy[i] = tokens[kDout][i];
      dd[j] = fma(steps.dy[i], tokens[kU][i], dd[j]);
      steps.y[i] = skip[j] * tokens[kU][i];
      steps.input[i] = held(tokens[kU][i] * steps.step[i]);
      steps.dinput[i] = steps.dstep[i] = 0.0f;
    }
    AM_UNROLL for (int j = 0; j < kPair; ++j) steps.span[j] = held(steps.span[j]);
  }

  // Takes state `n` through the tile, and leaves `record` and `da` as the next tile needs them.
  AM_DEVICE void take_turn(i32 n, Record& record, Pair& da, Steps& steps, float* db,
                           float* dc) const {
    const Stage& at = stage_at(stage);
    float b[kRun], c[kRun];
    AM_UNROLL for (int half = 0; half < 2; ++half) {
      const Quad* const coefficients = at.coefficients[time] + n;
      load_run<4>(c + 4 - 4 * half, coefficients[(1 - half) * kPlanePitch + kOfC].value);
      load_run<4>(b + 4 * half, coefficients[half * kPlanePitch].value);
    }
    Decays decays[kPair];
    Replay replays[kPair];
    const auto begin = [&](int j) {
      decays[j].set(record.rate[j], steps, j);
      replays[j].begin(steps, j, decays[j], b, c, at.checkpoints[wave][own(j)][n],
                       record.adjoint[j]);
    };
    const auto take = [&](float* sums) {
      const i32 donor = u32(thread_index() + kTimeLanes) % kWave;
      AM_UNROLL for (int k = 0; k < kRun; ++k) sums[k] = shuffle(sums[k], donor);
    };
    // Out of step, so that one channel's shuffles pass under the other's arithmetic.
    take(dc);
    begin(0);
    replays[0].pass(time);
    take(db);
    begin(1);
    replays[0].pass(time), replays[1].pass(time);
    replays[0].pass(time), replays[1].pass(time);
    replays[1].pass(time);
    AM_UNROLL for (int j = 0; j < kPair; ++j) {
      replays[j].finish(steps, j, time, decays[j], b, c, record.rate[j], da[j], db, dc);
      record.adjoint[j] = replays[j].adjoint;
    }
  }

  // Each turn fetches the next one's record.
  AM_DEVICE void scan_round(Turn* turn, Record& record, Steps& steps) const {
    // The turns that are unrolled together. Their stores come last, so that no load waits for one.
    constexpr int kTogether = RESIDENT ? 2 : 1;
    float db[kRun] = {}, dc[kRun] = {};
    i32 n = wrapped(seat), left = p.turns_each;
    AM_NO_UNROLL do {
      Pair das[kTogether], adjoints[kTogether];
      AM_UNROLL for (int i = 0; i < kTogether; ++i, n = wrapped(n + 1)) {
        const Record next = turn[i + 1].records[block_seat()];
        das[i] = turn[i].da[thread_index()];
        // The seat's lanes have all read a record before one writes it. Here the barrier also keeps
        // the compiler from putting off loads that are slow.
        if constexpr (!RESIDENT) wave_barrier();
        take_turn(n, record, das[i], steps, db, dc);
        adjoints[i] = record.adjoint, record = next;
      }
      if constexpr (RESIDENT) wave_barrier();
      AM_UNROLL for (int i = 0; i < kTogether; ++i, ++turn) {
        turn->da[thread_index()] = das[i];
        if (time == 0) turn->records[block_seat()].adjoint = adjoints[i];
      }
    } while ((left -= kTogether) > 0);
    AM_NO_UNROLL for (i32 apart = p.turns_each * kTimeLanes; apart < kWave; apart *= 2) {
      const i32 other = u32(thread_index()) % kWave ^ apart;
      AM_UNROLL for (int k = 0; k < kRun; ++k)
        db[k] += shuffle(db[k], other), dc[k] += shuffle(dc[k], other);
    }
    float* const sums = stage_at(stage).sums[wave][u32(seat - 1) % kPlaneStates] + time * kRun;
    store_run<kRun>(sums, db);
    store_run<kRun>(sums + kOfC * (kSteps + 4), dc);
  }

  // Adds the block's share of dB and dC for the round before this stage's to its neighbour's.
  AM_DEVICE void add_waves(i32 base, i32 round) const {
    constexpr int kRows = 2 * kPlaneStates / kWaves;
    const Stage& from = stage_at(stage ^ 1);
    const i32 step = u32(afresh(thread_index())) % kWave, first = wave * kRows;
    const i32 n = round * kPlaneStates + first % kPlaneStates;
    const View<2>& view = p.dbc[first / kOfC];
    const i32 line = (row * in.groups + channels.group) * in.dstate + n;
    float* const to = moved(view.as<float>() + u32(channels.block_in_group) / 2 * view.stride[0],
                            line, in.seqlen) +
                      u32(base + step);
    float sums[kRows];
    AM_UNROLL for (int i = 0; i < kRows * kWaves; ++i) {
      const float part = from.sums[i / kRows][first + i % kRows][step];
      sums[i % kRows] = i < kRows ? part : sums[i % kRows] + part;
    }
    AM_UNROLL for (int i = 0; i < kRows; ++i) {
      add_to_pair(moved(to, i, in.seqlen), sums[i], n + i < in.dstate && base + step < in.seqlen);
    }
    // Without this the compiler doubts that the lanes are together in the turns that follow.
    wave_barrier();
  }

  // Reading the inputs again spares their registers while the states are scanned.
  AM_DEVICE void write_gradients(const Mover& mover, Steps& steps) {
    float tokens[4][Mover::kEach], values[Mover::kEach];
    mover.template read<4>(tokens);
    AM_UNROLL for (int i = 0; i < Mover::kEach; ++i)
      values[i] = fma(steps.dinput[i], steps.step[i], skip[i / kRun] * steps.dy[i]);
    mover.write(p.tensors.outputs[kDu], kDu, values);
    AM_UNROLL for (int i = 0; i < Mover::kEach; ++i)
      values[i] = fma(steps.dinput[i], tokens[kU][i], steps.dstep[i] * kLn2);
    // The slope of softplus is exp(x - softplus(x)).
    if (in.softplus) {
      AM_UNROLL for (int i = 0; i < Mover::kEach; ++i)
        values[i] *= exp2_fast((tokens[kDelta][i] + bias[i / kRun] - steps.step[i]) * kLog2e);
    }
    mover.mask(values);
    AM_UNROLL for (int i = 0; i < Mover::kEach; ++i) dbias[i / kRun] += values[i];
    mover.write(p.tensors.outputs[kDdelta], kDdelta, values);
    if (in.tokens[kZ].present()) {
      AM_UNROLL for (int i = 0; i < Mover::kEach; ++i) {
        const float z = tokens[kZ][i], open = sigmoid(z), opened = steps.y[i] * open;
        values[i] = opened * tokens[kDout][i] * fma(z, 1.0f - open, 1.0f);
        steps.y[i] = opened * z;
      }
      mover.write(p.tensors.outputs[kDz], kDz, values);
    }
    if (p.tensors.outputs[kOut].present()) mover.write(p.tensors.outputs[kOut], kOut, steps.y);
  }

  AM_DEVICE void store_sums() const {
    each_turn([&](Turn& turn, int j, i32 c, i32 n, bool exists) {
      float sum = 0.0f;
      AM_UNROLL for (int i = 0; i < kTimeLanes; ++i)
        sum += turn.da[block_seat() * kTimeLanes + i][j];
      if (exists) p.da.as<float>()[p.da.offset(job.quotient, c, n)] = sum;
    });
    AM_UNROLL for (int j = 0; j < kPair; ++j) {
      const float sums[] = {wave_sum<kTimeLanes>(dd[j]), wave_sum<kTimeLanes>(dbias[j])};
      if (time >= 2 || own(j) >= channels.left) continue;
      const View<2>& view = p.channel_sums[time];
      if (view.present())
        view.as<float>()[view.offset(job.quotient, channels.first + own(j))] =
            time ? sums[1] : sums[0];
    }
  }

  const DenseBackwardParams& p;
  const DenseInputs& in;
  const u32 block;
  const i32 wave = uniform(u32(thread_index()) / kWave);
  const i32 seat = u32(thread_index()) % kWave / kTimeLanes,
            time = u32(thread_index()) % kTimeLanes;
  const Division job, chunk;
  const Channels channels;
  i32 row, stage = 1;
  float bias[kPair], skip[kPair], dd[kPair] = {}, dbias[kPair] = {};
};

template <bool RESIDENT>
AM_DEVICE void backward(const DenseBackwardParams& p, u32 block) {
  Backward<RESIDENT>(p, block).run();
}

}  // namespace am::dense
