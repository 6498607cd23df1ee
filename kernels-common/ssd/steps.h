// The work on scalars, before and after the products. 32 lanes take one chunk of one head.
#pragma once

#include "elements.h"
#include "gate.h"
#include "schedule.h"

namespace am::ssd {

constexpr int kStepThreads = 256, kStepLanes = 32, kStepHeads = kStepThreads / kStepLanes;
// The most tokens of a chunk that a lane has.
constexpr int kLaneTokens = 2;

template <class T>
AM_DEVICE T from_lane(T value, i32 lane) {
  return shuffle(value, (thread_index() & (kWave - kStepLanes)) + lane);
}

AM_DEVICE double from_lane(double value, i32 lane) {
  const u64 bits = bit_cast<u64>(value);
  return bit_cast<double>(u64(from_lane(u32(bits >> 32), lane)) << 32 | from_lane(u32(bits), lane));
}

// The sum over the lanes before this one, or with DIRECTION -1 after it.
template <int DIRECTION, class T>
AM_DEVICE T sum_of_others(T value) {
  const i32 lane = thread_index() % kStepLanes;
  const auto away = [&](i32 by) {
    const i32 other = lane - DIRECTION * by;
    const T moved = from_lane(value, other & (kStepLanes - 1));
    return u32(other) < kStepLanes ? moved : T(0);
  };
  value = away(1);
  AM_UNROLL for (int by = 1; by < kStepLanes; by *= 2) value += away(by);
  return value;
}

// A lane's place. Blocks take a row's chunks in turn, as a packed row has any number of them.
struct StepLane {
  const SsdSteps& in;
  Division heads, turn;
  // Lanes past the last head repeat it, and store nothing.
  i32 head;
  bool is_real;

  AM_DEVICE StepLane(const SsdSteps& in, u32 block)
      : in(in), heads(divide(block, in.head_blocks)), turn(divide(heads.quotient, in.turns)) {
    const i32 wanted = heads.remainder * kStepHeads + thread_index() / kStepLanes;
    head = min(wanted, in.layout.nheads - 1), is_real = wanted == head;
  }

  AM_DEVICE i32 token(const Chunk& chunk, int i) const {
    return chunk.start + thread_index() % kStepLanes * kLaneTokens + i;
  }

  // dt plus its bias for the lane's tokens. All the loads start before any is waited for.
  AM_DEVICE void read_biased(float* to, i32 row, const Chunk& chunk, const Own& bias) const {
    u32 words[kLaneTokens] = {};
    const u32 used = bits_within(token(chunk, 0), 0, kLaneTokens, 0, chunk.start + chunk.used());
    fetch_elements<kLaneTokens>(words, in.dt, in.dt.offset(row, token(chunk, 0), head),
                                in.dt.stride[1], used);
    widen_elements<kLaneTokens>(to, in.dt.dtype, words);
    AM_UNROLL for (int i = 0; i < kLaneTokens; ++i) to[i] += bias.value();
  }

  AM_DEVICE float activated(float biased) const { return in.softplus ? softplus(biased) : biased; }
  // A NaN stays one.
  AM_DEVICE float clamped(float step) const {
    return step < in.least ? in.least : step > in.most ? in.most : step;
  }
};

// Gives states that no chunk will write their values: those of empty ranges, or zero.
AM_DEVICE void fill_state(const SsdFill& fill, const SsdLayout& layout, u32 block) {
  const i32 index = block / layout.nheads, head = block % layout.nheads;
  const i64* offsets = fill.offsets.as<i64>();
  const bool is_empty =
      fill.offsets.present() ? offsets[index] == offsets[index + 1] : layout.seqlen == 0;
  const i64 slot = fill.slots.present() ? load_index(fill.slots, fill.slots.offset(index)) : index;
  if ((fill.only_empty && !is_empty) || u64(slot) >= u64(fill.pool)) return;
  AM_NO_UNROLL for (i32 p = thread_index() / kStepLanes; p < layout.headdim; p += kStepHeads) {
    AM_NO_UNROLL for (i32 n = thread_index() % kStepLanes; n < layout.dstate; n += kStepLanes) {
      const float value =
          is_empty ? load_or(fill.from, fill.from.offset(index, head, p, n), 0.0f) : 0.0f;
      store(fill.to, fill.to.offset(slot, head, p, n), value);
    }
  }
}

AM_DEVICE void prepare(const SsdPrepareParams& p, u32 block) {
  AM_NO_UNROLL for (int i = 0; i < 2; ++i) {
    if (block < p.fills[i].blocks) return fill_state(p.fills[i], p.steps.layout, block);
    block -= p.fills[i].blocks;
  }
  const StepLane lane(p.steps, block);
  const Row row{p.steps.layout, i32(lane.turn.quotient)};
  const Own a(p.steps.a, lane.head), bias(p.steps.dt_bias, lane.head);
  AM_NO_UNROLL for (i32 k = lane.turn.remainder; k < row.count; k += p.steps.turns.value) {
    const Chunk chunk = row[k];
    float sizes[kLaneTokens];
    lane.read_biased(sizes, row.index, chunk, bias);
    const double rate = a.value() * 1.4426950408889634;
    // Differences of these sums are exponents, so they need more digits than the sums suggest.
    double logs[kLaneTokens], own = 0.0;
    AM_UNROLL for (int i = 0; i < kLaneTokens; ++i) {
      const bool is_used = lane.token(chunk, i) < chunk.start + chunk.used();
      sizes[i] = is_used ? lane.clamped(lane.activated(sizes[i])) : 0.0f;
      logs[i] = own += is_used ? rate * sizes[i] : 0.0;
    }
    const double before = sum_of_others<1>(own), total = from_lane(before + own, kStepLanes - 1);
    AM_UNROLL for (int i = 0; i < kLaneTokens; ++i) {
      const double log = before + logs[i];
      const float extra = p.fine ? float(log - float(log)) : exp2_fast(float(log));
      const Step step = {float(log), sizes[i], sizes[i] * exp2_fast(float(total - log)), extra};
      if (lane.is_real && lane.token(chunk, i) < chunk.end)
        store_record(row.steps(lane.head) + lane.token(chunk, i), step);
    }
  }
}

// Turns what backward.h found for each token into ddt, and into partial sums for each head.
AM_DEVICE void finish(const SsdFinishParams& p, u32 block) {
  const StepLane lane(p.steps, block);
  const SsdLayout& layout = p.steps.layout;
  const Row row{layout, i32(lane.turn.quotient)};
  const Own a(p.steps.a, lane.head), bias(p.steps.dt_bias, lane.head);
  float da = 0.0f, dbias = 0.0f, dd = 0.0f;
  AM_NO_UNROLL for (i32 k = lane.turn.remainder; k < row.count; k += p.steps.turns.value) {
    const Chunk chunk = row[k];
    const auto findings = [&](i32 part, int i) {
      return p.findings
          .as<Findings>()[p.findings.offset(part, row.index, lane.head) / 4 + lane.token(chunk, i)];
    };
    Findings found[kLaneTokens] = {};
    AM_UNROLL for (int i = 0; i < kLaneTokens; ++i) {
      if (lane.token(chunk, i) < chunk.start + chunk.used()) found[i] = findings(0, i);
    }
    float biased[kLaneTokens];
    lane.read_biased(biased, row.index, chunk, bias);
    float sizes[kLaneTokens] = {}, slopes[kLaneTokens] = {}, own_back = 0.0f, own_on = 0.0f;
    AM_UNROLL for (int i = 0; i < kLaneTokens; ++i) {
      if (lane.token(chunk, i) >= chunk.start + chunk.used()) continue;
      const float step = lane.activated(biased[i]);
      sizes[i] = lane.clamped(step);
      slopes[i] = step < p.steps.least || step > p.steps.most ? 0.0f
                  : p.steps.softplus                          ? sigmoid(biased[i])
                                                              : 1.0f;
      AM_NO_UNROLL for (i32 part = 1; part < p.parts; ++part) found[i].add(findings(part, i));
      own_back += found[i].to_earlier;
      own_on += found[i].through_end * sizes[i];
    }
    float dlogs[kLaneTokens], back = sum_of_others<-1>(own_back), on = sum_of_others<1>(own_on);
    AM_UNROLL for (int i = kLaneTokens - 1; i >= 0; --i) dlogs[i] = back += found[i].to_earlier;
    AM_UNROLL for (int i = 0; i < kLaneTokens; ++i) {
      const i32 token = lane.token(chunk, i);
      const float dlog = dlogs[i] + on;
      on += found[i].through_end * sizes[i];
      const float ddt = slopes[i] == 0.0f ? 0.0f
                                          : slopes[i] * fma(a.value(), dlog,
                                                            found[i].through_end + found[i].within);
      if (token < chunk.start + chunk.used()) da = fma(sizes[i], dlog, da);
      dbias += ddt;
      dd += found[i].skip;
      if (lane.is_real && token < chunk.end)
        store(p.ddt, p.ddt.offset(row.index, token, lane.head), ddt);
    }
  }
  const float sums[] = {wave_sum<kStepLanes>(da), wave_sum<kStepLanes>(dbias),
                        wave_sum<kStepLanes>(dd)};
  AM_UNROLL for (int i = 0; i < 3; ++i) {
    if (p.sums[i].present() && lane.is_real && thread_index() % kStepLanes == 0) {
      p.sums[i].as<float>()[p.sums[i].offset(lane.heads.quotient, lane.head)] = sums[i];
    }
  }
}

}  // namespace am::ssd
