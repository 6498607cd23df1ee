// What states add to a pass. These kernels run after the bulk, and replace its results at the
// head of a sequence (its first width - 1 tokens) and, in a backward pass, at its tail.
//
// A block is one wave and owns a sequence. A lane owns a channel.
#pragma once

#include "conv/filter.h"
#include "conv/sequences.h"
#include "conv/strip.h"
#include "divisor.h"

namespace am::conv::edges {

// Neighbouring tokens of one row that share a history.
struct Run {
  i32 row, start, length;
  bool opens;  // Whether the sequence's initial state comes before it.
};

// A sequence's first run, cut off beyond what a state can reach, and its last, likewise.
struct Ends {
  Run first, last;
};

AM_DEVICE Ends ends_by_offset(const ConvEdgeParams& p, i32 sequence) {
  const Range range = range_of(p.offsets, sequence);
  if (range.start == range.end) return {{0, 0, 0, true}, {0, 0, 0, true}};
  const auto row_of = [&](i64 position) {
    return position < p.seqlen ? 0 : i32(u64(position) / p.seqlen);
  };
  const auto run_in = [&](i32 row) {
    const i64 origin = i64(row) * p.seqlen;
    const i64 start = max(range.start, origin), end = min(range.end, origin + p.seqlen);
    return Run{row, i32(start - origin), i32(end - start), start == range.start};
  };
  return {run_in(row_of(range.start)), run_in(row_of(range.end - 1))};
}

template <int STRIDE = 1>
AM_DEVICE i32 wave_max(i32 value) {
  if constexpr (STRIDE < kWave) {
    return wave_max<2 * STRIDE>(max(value, shuffle_xor<STRIDE>(value)));
  } else {
    return value;
  }
}

// Every lane of the wave must call this.
AM_DEVICE Ends ends_by_id(const ConvEdgeParams& p, i32 row) {
  const auto id_at = [&](i32 t) { return load_index(p.seq_idx, p.seq_idx.offset(row, t)); };
  i32 end = 0;
  for (i32 top = p.seqlen; top > 0 && end == 0; top -= kWave) {
    const i32 t = top - 1 - thread_index();
    end = wave_max(t >= 0 && id_at(t) >= 0 ? t + 1 : 0);
  }
  // The gradient of a state's oldest column depends on tokens a further filter away.
  const i32 reach = p.columns + 2 * p.filter.width;
  i32 length = 0, start = end;
  const i64 first_id = id_at(0), last_id = id_at(max(end - 1, 0));
  while (first_id >= 0 && length < min(reach, end) && id_at(length) == first_id) ++length;
  while (start > max(end - reach, 0) && id_at(start - 1) == last_id) --start;
  return {{row, 0, length, true}, {row, start, end - start, start == 0}};
}

AM_DEVICE Ends ends_of(const ConvEdgeParams& p, i32 sequence) {
  if (p.offsets.values.present()) return ends_by_offset(p, sequence);
  if (p.seq_idx.present()) return ends_by_id(p, sequence);
  return {{sequence, 0, p.seqlen, true}, {sequence, 0, p.seqlen, true}};
}

AM_DEVICE Strip<3> tokens_of(const View<3>& view, const Run& run, i32 channel) {
  return {view, view.offset(run.row, channel, run.start)};
}

// Each index tensor is a trip to memory; this lets them travel together.
AM_DEVICE void prefetch_indices(const ConvEdgeParams& p, i32 sequence) {
  prefetch_index(p.resumes, sequence);
  prefetch_index(p.slots.indices, sequence);
  prefetch_index(p.offsets.values, sequence);
}

AM_DEVICE bool is_resumed(const ConvEdgeParams& p, i32 sequence, i64 slot) {
  if (!p.initial.present() || slot < 0) return false;
  return !p.resumes.present() || load_index(p.resumes, p.resumes.offset(sequence)) != 0;
}

// A lane reads its initial state before it writes its final one, so they may be the same memory.
// Shared memory holds 3 * width values for each lane.
AM_DEVICE void forward(const ConvEdgeParams& p, u32 block) {
  const Division at = divide(block, p.tiles);
  const i32 sequence = at.quotient, channel = at.remainder * kWave + thread_index();
  prefetch_indices(p, sequence);
  const i64 slot = slot_of(p.slots, sequence);
  const Ends ends = ends_of(p, sequence);
  if (channel >= p.dim) return;
  const bool resumed = is_resumed(p, sequence, slot);

  const i32 width = p.filter.width, history = width - 1;
  const i32 heads = p.out.present() ? min(history, ends.first.length) : 0;
  const Strip<2> weight = {p.filter.weight, p.filter.weight.offset(channel)};
  const Strip<3> initial = {p.initial, p.initial.offset(slot, channel)};
  const Strip<3> head = tokens_of(p.x, ends.first, channel),
                 tail = tokens_of(p.x, ends.last, channel);
  const i32 oldest_kept = ends.last.length - p.columns;
  Piece<kBatch> kept = tail.fetch(oldest_kept, ends.last.length);
  Piece<1> bias;
  if (p.filter.bias.present()) bias.fetch(p.filter.bias, p.filter.bias.offset(channel));
  const LaneArray taps = {0}, inputs = {width};
  AM_NO_UNROLL for (i32 i = 0; i < width; i += kBatch) {
    const auto some_taps = weight.fetch(i, heads > 0 ? width : 0);
    const auto some_history = initial.fetch(i, resumed ? history : 0);
    const auto some_heads = head.fetch(i, heads);
    weight.visit(some_taps, i, width, [&](i32 k, float value) { taps[k] = value; });
    initial.visit(some_history, i, history, [&](i32 k, float value) { inputs[k] = value; });
    head.visit(some_heads, i, heads, [&](i32 k, float value) { inputs[history + k] = value; });
  }

  const Strip<3> out = tokens_of(p.out, ends.first, channel);
  AM_NO_UNROLL for (i32 t = 0; t < heads; ++t) {
    float sum = bias.value_or(p.filter.bias, 0.0f);
    AM_NO_UNROLL for (i32 k = 0; k < width; ++k) sum = fma(taps[k], inputs[t + k], sum);
    out.set(t, activate(p.filter, sum));
  }

  if (slot < 0) return;
  const Strip<3> state = {p.tails, p.tails.offset(slot, channel)};
  AM_NO_UNROLL for (i32 i = 0; i < p.columns; i += kBatch) {
    if (i > 0) kept = tail.fetch(oldest_kept + i, ends.last.length);
    tail.visit(kept, i, p.columns, [&](i32 column, float value) {
      const i32 t = oldest_kept + column;
      state.set(column, t < 0 && t >= -history && ends.last.opens ? inputs[history + t] : value);
    });
  }
}

// `forward` as a server calls it: one packed row with an output, at most four taps and three
// columns, and channels that move four at a time. All of a lane's loads are in flight together.
AM_DEVICE void forward_in_pieces(const ConvEdgeParams& p, u32 block, Predecessor bulk = {}) {
  constexpr int kChannels = 4, kHistory = 3;
  using Values = Piece<kChannels>;
  const Division at = divide(block, p.tiles);
  const i32 sequence = at.quotient, channel = (at.remainder * kWave + thread_index()) * kChannels;
  if (at.remainder == 0) prefetch_indices(p, sequence);
  if (Predecessor::kMayStillRun && p.initial.present() && channel < p.dim) {
    const i64 state = p.initial.offset(expected_slot(p.slots, sequence)) + channel;
    AM_UNROLL for (int i = 0; i < kHistory; ++i) {
      if (i < p.filter.width - 1) Values::prefetch(p.initial, state + i * p.initial.stride[2]);
    }
  }
  bulk.await();
  const Range range = range_by_wave(p.offsets, sequence);
  if (channel >= p.dim) return;
  const i32 start = i32(range.start), length = i32(range.end) - start, history = p.filter.width - 1;
  Values head[kHistory], tail[kHistory], initial[kHistory];
  AM_UNROLL for (int i = 0; i < kHistory; ++i) {
    if (i >= length) break;
    head[i].fetch(p.x, p.x.offset(0, 0, start + i) + channel);
    tail[i].fetch(p.x, p.x.offset(0, 0, start + length - 1 - i) + channel);
  }
  const i64 slot = slot_of(p.slots, sequence);
  if (is_resumed(p, sequence, slot)) {
    AM_UNROLL for (int age = 0; age < kHistory; ++age) {
      if (age < history)
        initial[age].fetch(p.initial, p.initial.offset(slot, 0, history - 1 - age) + channel);
    }
  }
  const Taps<kChannels, kHistory + 1> taps(p.filter, channel);

  float inputs[2 * kHistory][kChannels];  // The sequence starts in the middle.
  AM_UNROLL for (int i = 0; i < kHistory; ++i) {
    initial[i].widen(p.initial, inputs[kHistory - 1 - i]);
    head[i].widen(p.x, inputs[kHistory + i]);
  }
  AM_UNROLL for (int t = 0; t < kHistory; ++t) {
    if (t >= min(history, length)) break;
    float out[kChannels];
    AM_UNROLL for (int c = 0; c < kChannels; ++c) {
      out[c] = taps.bias[c];
      AM_UNROLL for (int age = 0; age <= kHistory; ++age) {
        if (age <= history)
          out[c] = fma(taps.weight[age][c], inputs[kHistory + t - age][c], out[c]);
      }
    }
    activate_all<kChannels>(p.filter, out);
    Values::write(p.out, p.out.offset(0, 0, start + t) + channel, out);
  }
  AM_UNROLL for (int age = 0; age < kHistory; ++age) {
    if (slot < 0 || age >= p.columns) break;
    float kept[kChannels];
    tail[age].widen(p.x, kept);
    AM_UNROLL for (int tokens = 0; tokens <= age; ++tokens) {
      AM_UNROLL for (int c = 0; c < kChannels; ++c) {
        kept[c] = length == tokens ? inputs[kHistory - 1 - age + tokens][c] : kept[c];
      }
    }
    Values::write(p.tails, p.tails.offset(slot, 0, p.columns - 1 - age) + channel, kept);
  }
}

// One channel of one run in a backward pass. Times are negative in the initial state.
struct Adjoint {
  const ConvEdgeParams& p;
  Run run;
  i32 sequence, channel;

  AM_DEVICE float input(i32 t) const {
    if (t >= 0) return tokens_of(p.x, run, channel).get(t);
    if (!run.opens || !p.initial.present()) return 0.0f;
    return load(p.initial, p.initial.offset(sequence, channel, p.filter.width - 1 + t));
  }

  // Of the sum before the activation.
  AM_DEVICE float gradient(i32 t) const {
    const float dout = tokens_of(p.dout, run, channel).get(t);
    if (!p.filter.silu) return dout;
    float sum = bias_at(p.filter, channel);
    AM_NO_UNROLL for (i32 age = 0; age < p.filter.width; ++age) {
      sum = fma(weight_at(p.filter, channel, age), input(t - age), sum);
    }
    return dout * silu_slope_at(sum);
  }
};

// A sequence has `jobs` blocks for each tile of channels. In order, they do: the columns of
// dinitial and the head's dx (2 * `heads`), the tail's dx (`columns`), and the head's share of
// the gradients of the weights and the bias (width + 1, if there are heads).
AM_DEVICE void backward(const ConvEdgeParams& p, u32 block) {
  const Division tile = divide(block, p.tiles), at = divide(tile.quotient, p.jobs);
  const i32 sequence = at.quotient, job = at.remainder,
            channel = tile.remainder * kWave + thread_index();
  const Ends ends = ends_of(p, sequence);
  if (channel >= p.dim) return;
  const i32 width = p.filter.width, heads = p.initial.present() ? width - 1 : 0;
  const i32 tail_job = job - 2 * heads, age = tail_job - p.columns;
  const bool in_tail = tail_job >= 0 && age < 0;
  const Adjoint adjoint = {p, in_tail ? ends.last : ends.first, sequence, channel};
  const i32 length = adjoint.run.length;

  // Either sum is over outputs from `first` to `end`, of the gradient times a factor.
  const i32 t = in_tail ? length + age : job - heads;
  if (age < 0 && (t >= length || (in_tail && t < (adjoint.run.opens ? heads : 0)))) return;
  const i32 first = age < 0 ? max(t, 0) : 0, end = min(age < 0 ? t + width : heads, length);
  float sum = 0.0f;
  AM_NO_UNROLL for (i32 output = first; output < end; ++output) {
    const float factor = age < 0       ? weight_at(p.filter, channel, output - t)
                         : age < width ? adjoint.input(output - age)
                                       : 1.0f;
    sum = fma(adjoint.gradient(output), factor, sum);
  }

  if (age >= width) {
    if (p.dbias.present()) store(p.dbias, p.dbias.offset(sequence, channel), sum);
  } else if (age >= 0) {
    store(p.dweight, p.dweight.offset(sequence, channel, width - 1 - age), sum);
  } else {
    const i32 column = t - (ends.last.length - p.columns);
    if (column >= 0 && (in_tail || ends.last.opens))
      sum += load(p.tails, p.tails.offset(sequence, channel, column));
    if (t >= 0) {
      tokens_of(p.out, adjoint.run, channel).set(t, sum);
    } else if (p.dinitial.present()) {
      store(p.dinitial, p.dinitial.offset(sequence, channel, heads + t), sum);
    }
  }
}

}  // namespace am::conv::edges
