// Decode steps: new tokens x (requests, dim, seqlen) continue states (slots, dim, columns).
// `out` may be `x`. A thread reads all that it needs of its channels before it overwrites them.
#pragma once

#include "conv/filter.h"
#include "conv/sequences.h"
#include "conv/strip.h"
#include "divisor.h"

namespace am::conv::update {

// The numbers of `Layout` in src/ops/conv/gpu/update.rs.
enum Layout : i32 { kQueue = 0, kRing = 1, kSpeculative = 2 };

constexpr int kWidth = 4;

// One token for each request, into a queue of COLUMNS columns, with a filter of at most four taps.
// A lane owns CHANNELS channels. Their state is a piece for each column if CHANNEL_LAST, or else
// one dense run. A wave owns `requests_per_wave` requests, and a block's waves share their filters.
template <int CHANNELS, int COLUMNS, bool CHANNEL_LAST>
AM_DEVICE void one_token(const ConvUpdateParams& p, u32 block, Predecessor predecessor = {}) {
  constexpr int kMostRequests = 8 / CHANNELS, kElements = CHANNELS * COLUMNS;
  constexpr int kPiece = !CHANNEL_LAST && kElements % 8 == 0 ? 8 : CHANNELS,
                kPieces = kElements / kPiece;
  const Division at = divide(block, p.tiles);
  const i32 channel = (at.remainder * kWave + thread_index() % kWave) * CHANNELS;
  const i32 first = (at.quotient * p.waves + uniform(thread_index() / kWave)) * p.requests_per_wave;
  const i32 count = min(p.requests_per_wave, p.requests - first);
  if (channel >= p.dim || count <= 0) return;
  const i64 within = CHANNEL_LAST ? channel : i64(channel) * COLUMNS;
  const i64 piece_stride = CHANNEL_LAST ? p.state.stride[2] : kPiece;
  const auto index = [](int c, int column) {
    return CHANNEL_LAST ? column * CHANNELS + c : c * COLUMNS + column;
  };

  // The slot's index is a trip to memory of its own, and the launch before may not have ended.
  // All that can travel meanwhile does.
  Piece<1>::prefetch(p.filter.weight, p.filter.weight.offset(channel));
  if (p.filter.bias.present()) Piece<1>::prefetch(p.filter.bias, p.filter.bias.offset(channel));
  AM_UNROLL for (int r = 0; r < kMostRequests; ++r) {
    if (!Predecessor::kMayStillRun || r >= count || block >= p.first_blocks) break;
    Piece<1>::prefetch(p.x, p.x.offset(first + r) + channel);
    const i64 state = p.state.offset(expected_slot(p.slots, first + r)) + within;
    AM_UNROLL for (int i = 0; i < kPieces; ++i)
      Piece<1>::prefetch(p.state, state + i * piece_stride);
  }
  predecessor.await();

  Piece<CHANNELS> tokens[kMostRequests];
  Piece<kPiece> states[kMostRequests][kPieces];
  i64 slots[kMostRequests];
  AM_UNROLL for (int r = 0; r < kMostRequests; ++r) {
    if (r < count) tokens[r].fetch(p.x, p.x.offset(first + r) + channel);
  }
  AM_UNROLL for (int r = 0; r < kMostRequests; ++r)
    slots[r] = r < count ? slot_of(p.slots, first + r) : -1;
  AM_UNROLL for (int r = 0; r < kMostRequests; ++r) {
    if (slots[r] < 0) continue;
    AM_UNROLL for (int i = 0; i < kPieces; ++i) {
      states[r][i].fetch(p.state, p.state.offset(slots[r]) + within + i * piece_stride);
    }
  }
  const Taps<CHANNELS, kWidth> taps(p.filter, channel);

  AM_UNROLL for (int r = 0; r < kMostRequests; ++r) {
    if (r >= count) break;
    float out[CHANNELS] = {};
    if (slots[r] >= 0) {
      float x[CHANNELS], state[kElements];
      tokens[r].widen(p.x, x);
      AM_UNROLL for (int i = 0; i < kPieces; ++i) states[r][i].widen(p.state, state + i * kPiece);
      AM_UNROLL for (int c = 0; c < CHANNELS; ++c) {
        out[c] = fma(taps.weight[0][c], x[c], taps.bias[c]);
        AM_UNROLL for (int age = 1; age < min(kWidth, COLUMNS + 1); ++age) {
          if (age < p.filter.width)
            out[c] = fma(taps.weight[age][c], state[index(c, COLUMNS - age)], out[c]);
        }
        AM_UNROLL for (int i = 0; i < COLUMNS; ++i) {
          state[index(c, i)] = i + 1 < COLUMNS ? state[index(c, i + 1)] : x[c];
        }
      }
      AM_UNROLL for (int i = 0; i < kPieces; ++i) {
        Piece<kPiece>::write(p.state, p.state.offset(slots[r]) + within + i * piece_stride,
                             state + i * kPiece);
      }
      activate_all<CHANNELS>(p.filter, out);
    }
    Piece<CHANNELS>::write(p.out, p.out.offset(first + r) + channel, out);
  }
}

// Copies a request's history into `window`, and then puts its `count` new tokens in its state.
AM_DEVICE void advance(const ConvUpdateParams& p, i32 request, const Strip<3>& state,
                       const Strip<3>& x, i32 count, const LaneArray& window) {
  const i32 size = p.columns, history = p.filter.width - 1;
  if (size == 0) return;
  const i64 cursor = p.layout == kQueue ? 0 : load_index(p.cursors, p.cursors.offset(request));
  const auto remember = [&](i32 i, float value) { window[i] = value; };
  if (p.layout == kRing) {
    const i32 next = i32((cursor % size + size) % size), skipped = max(count - size, 0);
    const i32 wrapped = max(history - next, 0);
    state.from(size - wrapped).each(wrapped, remember);
    state.from(next - history + wrapped).each(history - wrapped, [&](i32 i, float value) {
      window[wrapped + i] = value;
    });
    x.from(skipped).each(count - skipped, [&](i32 i, float value) {
      state.set(u32(next + u32(skipped + i)) % size, value);
    });
    return;
  }
  // Otherwise `moved` old columns from `source` on go to the front, and `added` new tokens follow.
  const bool queue = p.layout == kQueue;
  const i32 start = queue ? size - history : i32(clamp(cursor, 1, size - history + 1)) - 1;
  const i32 moved = max(queue ? size - count : history - 1, 0), source = queue ? count : start + 1;
  const i32 skipped = queue ? max(count - size, 0) : history == 0;
  state.from(start).each(history, remember);
  state.from(source).each(moved, [&](i32 i, float value) { state.set(i, value); });
  x.from(skipped).each(min(count - skipped, size - moved),
                       [&](i32 i, float value) { state.set(moved + i, value); });
}

// Any step. A block is one wave and owns a request, and a lane owns a channel. Shared memory holds
// the filter and a ring of the last inputs, 2 * width values for each lane.
AM_DEVICE void any(const ConvUpdateParams& p, u32 block) {
  const Division at = divide(block, p.tiles);
  const i32 request = at.quotient, channel = at.remainder * kWave + thread_index();
  if (channel >= p.dim) return;
  const bool packed = p.offsets.values.present();
  const Range range = packed ? range_of(p.offsets, request) : Range{0, p.offsets.tokens};
  const i32 row = packed ? 0 : request, count = i32(range.end - range.start);
  if (count == 0) return;
  const Strip<3> x = {p.x, p.x.offset(row, channel, range.start)};
  const Strip<3> out = {p.out, p.out.offset(row, channel, range.start)};
  const Strip<2> weight = {p.filter.weight, p.filter.weight.offset(channel)};
  prefetch(p.filter.weight.address(weight.origin));
  AM_NO_UNROLL for (i32 t = 0; t < min(count, kBatch); ++t) prefetch(p.x.address(x.at(t)));
  const i64 slot = slot_of(p.slots, request);
  if (slot < 0) {
    AM_NO_UNROLL for (i32 t = 0; t < count; ++t) out.set(t, 0.0f);
    return;
  }

  const i32 width = p.filter.width;
  const LaneArray taps = {0}, window = {width};
  const float bias = bias_at(p.filter, channel);
  advance(p, request, {p.state, p.state.offset(slot, channel)}, x, count, window);
  weight.each(width, [&](i32 k, float value) { taps[k] = value; });
  const auto following = [&](i32 place) { return place + 1 < width ? place + 1 : 0; };
  i32 newest = width - 1;
  x.each(count, [&](i32 t, float value) {
    window[newest] = value;
    newest = following(newest);
    float sum = bias;
    AM_NO_UNROLL for (i32 k = 0, place = newest; k < width; ++k, place = following(place)) {
      sum = fma(taps[k], window[place], sum);
    }
    out.set(t, activate(p.filter, sum));
  });
}

}  // namespace am::conv::update
