// One token of attention: turn q and k by the row's position, store k and v in the cache there,
// and out = softmax(scale * q . keys) . values over the positions up to it.
//
// qkv is (batch, nheads + 2 * kv_heads, headdim), the cache (batch, capacity, 2, kv_heads, headdim)
// and out (batch, nheads, headdim). The position is read on the device, and the earlier keys are
// divided among `splits` blocks there, so one captured launch suits every length.
//
// A block owns one share of one key head's keys, for HEADS of its query heads. A team of LANES
// lanes owns a key at a time, and a lane eight of its features. Each team keeps a running softmax;
// the block merges its teams', and `merge` the blocks'.
#pragma once

#include "decode_attention/rotary.h"
#include "math.h"
#include "piece.h"

namespace am::decode_attention {

// The twins of the constants in src/ops/decode_attention/gpu.rs.
constexpr int kThreads = 256;
constexpr int kRun = 8;
constexpr int kKeysAtOnce = 4;

// Finite, so that the difference of two empty softmaxes' peaks is not NaN.
constexpr float kNoPeak = -3e38f;

// A softmax over some of the keys. Scores are in units of log 2; both sums are over 2^peak.
struct Partial {
  float peak = kNoPeak, weight = 0.0f, value = 0.0f;

  template <int COUNT>
  AM_DEVICE void absorb(const Partial (&others)[COUNT]) {
    float top = peak;
    AM_UNROLL for (int i = 0; i < COUNT; ++i) top = max(top, others[i].peak);
    const float shrink = exp2_fast(peak - top);
    *this = {top, weight * shrink, value * shrink};
    AM_UNROLL for (int i = 0; i < COUNT; ++i) {
      const float share = exp2_fast(others[i].peak - top);
      weight = fma(others[i].weight, share, weight);
      value = fma(others[i].value, share, value);
    }
  }
};

// What a block works on.
struct Share {
  i32 row, kv_head, first_head, heads, split;
  // -1 if the row is outside the cache. It then has no keys at all, and its result is 0 / 0.
  i32 position;
};

template <int HEADS>
AM_DEVICE Share share_of(const DecodeAttentionParams& p, u32 block) {
  const u32 tiles = ceil_div(p.group, HEADS), tile = block % tiles, rest = block / tiles;
  Share s;
  s.kv_head = rest % p.kv_heads;
  s.split = rest / p.kv_heads % p.splits;
  s.row = rest / p.kv_heads / p.splits;
  s.first_head = s.kv_head * p.group + tile * HEADS;
  s.heads = min(HEADS, p.group - i32(tile) * HEADS);
  const i64 at = p.lengths.present() ? load_index(p.lengths, p.lengths.offset(s.row)) : p.position;
  s.position = at >= 0 && at < p.capacity ? i32(at) : -1;
  return s;
}

// Puts one feature of the block's queries, the new key and the new value into rows of `token`.
template <int HEADS, int WIDTH>
AM_DEVICE void take_token(const DecodeAttentionParams& p, const Share& s, i32 feature,
                          float* token) {
  const bool exists = feature < p.headdim, turns = feature < 2 * p.pairs;
  const bool second = p.interleaved ? feature & 1 : feature >= p.pairs;
  const i32 own = exists ? feature : 0, gap = p.interleaved ? 1 : p.pairs;
  const i32 partner = !turns ? own : second ? feature - gap : feature + gap;

  Piece<1> owns[HEADS + 2], partners[HEADS + 2];
  AM_UNROLL for (int i = 0; i < HEADS + 2; ++i) {
    const i32 head = i < HEADS ? s.first_head + min(i, s.heads - 1)
                               : (p.group + i - HEADS) * p.kv_heads + s.kv_head;
    owns[i].fetch(p.qkv, p.qkv.offset(s.row, head, own));
    partners[i].fetch(p.qkv, p.qkv.offset(s.row, head, partner));
  }
  const i32 pair = !turns ? 0 : p.interleaved ? feature / 2 : min(feature, partner);
  const Turn turn = turn_by(float(max(s.position, 0)) * frequency(bit_cast<double>(p.ratio), pair));
  const float cos = rounded(p.qkv.dtype, turn.cos);
  const float sin = rounded(p.qkv.dtype, second ? turn.sin : -turn.sin);

  const bool stores = exists && s.position >= 0 && s.split == 0 && s.first_head % p.group == 0;
  AM_UNROLL for (int i = 0; i < HEADS + 2; ++i) {
    float value, other;
    owns[i].widen(p.qkv, &value);
    partners[i].widen(p.qkv, &other);
    if (turns && i <= HEADS) value = fma(value, cos, other * sin);
    if (i < HEADS) {
      value *= p.scale * kLog2e;
    } else {
      value = rounded(p.cache.dtype, value);
      if (stores) {
        store(p.cache, p.cache.offset(s.row, s.position, i - HEADS, s.kv_head, feature), value);
      }
    }
    token[i * WIDTH + feature] = exists ? value : 0.0f;
  }
}

// One lane's part of a team's running softmaxes.
template <int HEADS, int LANES>
struct Team {
  float query[HEADS][kRun], peak[HEADS], weight[HEADS] = {}, sum[HEADS][kRun] = {};

  // Takes in the first `count` of KEYS keys. `read(i, 0, to)` gives a key and `read(i, 1, to)` its
  // value; beyond `count` they must repeat one that the row does attend to.
  template <int KEYS, class Read>
  AM_DEVICE void attend(i32 count, Read read) {
    float scores[KEYS][HEADS], run[kRun];
    AM_UNROLL for (int i = 0; i < KEYS; ++i) {
      read(i, 0, run);
      AM_UNROLL for (int h = 0; h < HEADS; ++h) {
        float dot = 0.0f;
        AM_UNROLL for (int j = 0; j < kRun; ++j) dot = fma(query[h][j], run[j], dot);
        dot = wave_sum<LANES>(dot);
        scores[i][h] = i < count ? dot : bit_cast<float>(0xff800000u);
      }
    }
    AM_UNROLL for (int h = 0; h < HEADS; ++h) {
      float top = peak[h];
      AM_UNROLL for (int i = 0; i < KEYS; ++i) top = max(top, scores[i][h]);
      const float shrink = exp2_fast(peak[h] - top);
      peak[h] = top;
      weight[h] *= shrink;
      AM_UNROLL for (int j = 0; j < kRun; ++j) sum[h][j] *= shrink;
    }
    AM_UNROLL for (int i = 0; i < KEYS; ++i) {
      read(i, 1, run);
      AM_UNROLL for (int h = 0; h < HEADS; ++h) {
        const float share = exp2_fast(scores[i][h] - peak[h]);
        weight[h] += share;
        AM_UNROLL for (int j = 0; j < kRun; ++j) sum[h][j] = fma(share, run[j], sum[h][j]);
      }
    }
  }
};

// Has the teams attend to the block's share of the cached keys. Lanes past the head's last feature
// reread earlier ones, against a query of zero.
template <int HEADS, int LANES>
AM_DEVICE void attend_cached(const DecodeAttentionParams& p, const Share& s, i32 team_index,
                             i32 feature, Team<HEADS, LANES>& team) {
  constexpr int kTeams = kThreads / LANES;
  const i32 cached = max(s.position, 0), each = ceil_div(cached, p.splits);
  const i32 begin = s.split * each, end = min(begin + each, cached);
  const i64 head = p.cache.offset(s.row, 0, 0, s.kv_head);

  if (p.cache.dtype != kF32 && p.cache.is_aligned_along(4) && p.headdim % kRun == 0) {
    const i64 base = head + min(feature, p.headdim - kRun);
    for (i32 start = begin; start < end; start += kTeams * kKeysAtOnce) {
      const i32 first = start + team_index * kKeysAtOnce;
      Piece<kRun, Bits::k16> pieces[kKeysAtOnce][2];
      AM_UNROLL for (int i = 0; i < 2 * kKeysAtOnce; ++i) {
        const i64 offset = base + p.cache.offset(0, min(first + i / 2, end - 1), i % 2);
        pieces[i / 2][i % 2].fetch(p.cache, offset);
      }
      team.template attend<kKeysAtOnce>(
          end - first, [&](int i, int part, float* to) { pieces[i][part].widen(p.cache, to); });
    }
    return;
  }
  for (i32 start = begin; start < end; start += kTeams) {
    const i32 key = start + team_index;
    Piece<1> pieces[2][kRun];
    AM_UNROLL for (int i = 0; i < 2 * kRun; ++i) {
      const i32 column = min(feature + i % kRun, p.headdim - 1);
      const i64 offset = head + p.cache.offset(0, min(key, end - 1), i / kRun, 0, column);
      pieces[i / kRun][i % kRun].fetch(p.cache, offset);
    }
    team.template attend<1>(end - key, [&](int, int part, float* to) {
      AM_UNROLL for (int j = 0; j < kRun; ++j) pieces[part][j].widen(p.cache, to + j);
    });
  }
}

AM_DEVICE void finish(const DecodeAttentionParams& p, i32 row, i32 head, i32 feature, Partial all) {
  store(p.out, p.out.offset(row, head, feature), all.value * rcp_fast(all.weight));
}

template <int HEADS, int LANES>
AM_DEVICE void attend(const DecodeAttentionParams& p, u32 block) {
  constexpr int kWidth = LANES * kRun, kTeams = kThreads / LANES;
  float* token = shared_memory<float>();          // (HEADS + 2, kWidth)
  float* sums = token + (HEADS + 2) * kWidth;     // (kTeams, HEADS, kWidth)
  float* stats = sums + kTeams * HEADS * kWidth;  // (kTeams, HEADS, 2)
  const i32 thread = thread_index(), team_index = thread / LANES, feature = thread % LANES * kRun;
  const Share s = share_of<HEADS>(p, block);

  if (thread < kWidth) take_token<HEADS, kWidth>(p, s, thread, token);
  barrier();
  Team<HEADS, LANES> team;
  AM_UNROLL for (int h = 0; h < HEADS; ++h) {
    load_run<kRun>(team.query[h], token + h * kWidth + feature);
    team.peak[h] = kNoPeak;
  }
  attend_cached(p, s, team_index, feature, team);
  // No block reads the new token from the cache, where another may be storing it.
  if (s.split == p.splits - 1 && s.position >= 0) {
    team.template attend<1>(team_index == 0, [&](int, int part, float* to) {
      load_run<kRun>(to, token + (HEADS + part) * kWidth + feature);
    });
  }

  AM_UNROLL for (int h = 0; h < HEADS; ++h) {
    const i32 slot = team_index * HEADS + h;
    store_run<kRun>(sums + slot * kWidth + feature, team.sum[h]);
    if (feature == 0) stats[2 * slot] = team.peak[h], stats[2 * slot + 1] = team.weight[h];
  }
  barrier();
  for (i32 item = thread; item < s.heads * kWidth; item += kThreads) {
    const i32 h = item / kWidth, column = item % kWidth;
    if (column >= p.headdim) continue;
    Partial all, teams[8];
    for (i32 first = 0; first < kTeams; first += 8) {
      AM_UNROLL for (int i = 0; i < 8; ++i) {
        const i32 slot = (first + i) * HEADS + h;
        teams[i] = {stats[2 * slot], stats[2 * slot + 1], sums[slot * kWidth + column]};
      }
      all.absorb(teams);
    }
    if (p.splits == 1) {
      finish(p, s.row, s.first_head + h, column, all);
    } else {
      float* to = p.partials.as<float>() + p.partials.offset(s.row, s.first_head + h, s.split);
      to[2 + column] = all.value;
      if (column == 0) to[0] = all.peak, to[1] = all.weight;
    }
  }
}

// Merges the splits' partials, (batch, nheads, splits, 2 + headdim). A block owns a query head.
AM_DEVICE void merge(const DecodeAttentionParams& p, u32 block) {
  constexpr int kAtOnce = 16;
  const u32 nheads = p.group * p.kv_heads;
  const i32 row = block / nheads, head = block % nheads, feature = thread_index();
  if (feature >= p.headdim) return;
  Partial all, splits[kAtOnce];
  for (i32 first = 0; first < p.splits; first += kAtOnce) {
    AM_UNROLL for (int i = 0; i < kAtOnce; ++i) {
      const i32 split = min(first + i, p.splits - 1);
      const float* from = p.partials.as<float>() + p.partials.offset(row, head, split);
      splits[i] = {from[0], from[1], from[2 + feature]};
      if (first + i != split) splits[i] = {};
    }
    all.absorb(splits);
  }
  finish(p, row, head, feature, all);
}

}  // namespace am::decode_attention
