// The forward pass of walker.h by two teams of E::kThreads, for a plain output and copyable tokens.
//
// A wave does little else while its products run, so a lone team leaves half of its unit idle.
// Here the carrier has the state, and hands `state C^T` on. The server does all that does not
// depend on the state: it loads the chunks, makes M x, and a chunk later adds the two and stores y.
// It works on tokens by features, so that M never leaves its registers. They meet once for each
// chunk.
//
// No launch comes before this one to find a segment's first state. Its block takes the state alone
// from the last restart, which is quicker than a full walk, so later segments are shorter.
#pragma once

#include "teams.h"
#include "walker.h"

namespace am::ssd {

// Round `k` works on chunk `k`, and loads chunk `k + kAhead`.
constexpr int kStages = 4, kAhead = kStages - 1;

// `state C^T`. The padding spares both teams every bank conflict.
template <class E>
struct Baton {
  static constexpr int kPitch = E::kSize + 8, kOdd = E::kSize / 2 * kPitch + 16;
  alignas(16) float value[2 * kOdd];

  static constexpr int offset(u32 feature) { return feature % 2 * kOdd + feature / 2 * kPitch; }
  AM_DEVICE float* at(u32 feature, u32 token) { return value + offset(feature) + token; }
};

// Shared memory.
template <class E, int N_TILES>
struct Track {
  typename E::Tile stages[kStages][Walker<E, N_TILES>::kTiles], outgoing;
  Step stage_steps[kStages][E::kSize];
  Baton<E> batons[2];

  AM_DEVICE auto* tiles(u32 k) { return stages[k % kStages]; }
  AM_DEVICE Step* steps(u32 k) { return stage_steps[k % kStages]; }
  AM_DEVICE Baton<E>& baton(u32 k) { return batons[k % 2]; }
};

// A block's chunks: the state alone from `restart`, and outputs too from `first`.
struct Leg {
  i32 restart, first, end;

  AM_DEVICE bool has_output(i32 k) const { return k >= first && k < end; }
};

// Each segment is 2^`taper` times as long as the one before.
AM_DEVICE i32 segment_start(const SsdForwardParams& p, u32 segment, i32 chunks) {
  if (segment == p.segments.value) return chunks;
  const float share = (1.0f - exp2_fast(p.taper * segment)) *
                      rcp_fast(1.0f - exp2_fast(p.taper * p.segments.value));
  return segment == 0 ? 0 : min(i32(fma(share, chunks, 0.5f)), chunks);
}

template <class E, int N_TILES>
class Carrier {
 public:
  AM_DEVICE Carrier(const Walker<E, N_TILES>& walker) : walker(walker) {}

  AM_DEVICE void run(const Leg& leg) {
    AM_NO_UNROLL for (i32 k = leg.restart; k < leg.end; ++k) {
      const Chunk chunk = walker.row[k];
      if (chunk.origin != kCarried) walker.enter(chunk);
      meet_teams<2 * E::kThreads>();
      if (k < leg.first) {
        advance(k);
      } else {
        hand_on_and_advance(k);
        walker.leave(chunk);
      }
    }
    meet_teams<2 * E::kThreads>();
  }

 private:
  static AM_DEVICE auto& shared() { return *shared_memory<Track<E, N_TILES>>(); }

  template <class Meanwhile>
  AM_DEVICE void advance(i32 k, Meanwhile meanwhile) {
    typename E::Operand x;
    x.template read<true>(*shared().tiles(k));
    walker.advance(x, shared().tiles(k) + 1, shared().steps(k));
    meanwhile();
    E::template await<0>();
    walker.receive_state();
  }

  AM_DEVICE void advance(i32 k) {
    advance(k, [] {});
  }

  // Each product runs while the factors of the next are made.
  AM_DEVICE void hand_on_and_advance(i32 k) {
    Sums<E> y;
    typename E::WideOperand held[N_TILES];
    AM_UNROLL for (int n = 0; n < N_TILES; ++n) {
      held[n].set(walker.state[n].value);
      E::begin();
      E::template multiply<true>(y.value, n == 0, held[n], shared().tiles(k)[1 + N_TILES + n]);
      E::end();
    }
    advance(k, [&] {
      E::template await<N_TILES>();
      y.receive();
      AM_UNROLL for (int i = 0; i < E::kValues; i += 2) {
        float* const row = shared().baton(k).at(E::row(E::slot(i)), E::column(0));
        store_packed(row + E::column_step(i), Packed<float, 2>{{y[i], y[i + 1]}});
      }
    });
  }

  Walker<E, N_TILES> walker;
};

template <class E, int N_TILES>
class Server {
 public:
  AM_DEVICE Server(const Walker<E, N_TILES>& walker, const Leg& leg)
      : p(walker.p),
        leg(leg),
        row(walker.row),
        head(walker.head.remainder),
        feature(walker.feature()),
        streams{{walker.source(0), u32(thread_index())},
                {walker.source(1), u32(thread_index())},
                {walker.source(1 + N_TILES), u32(thread_index())}} {}

  AM_DEVICE void run() {
    AM_NO_UNROLL for (i32 k = leg.restart; k < leg.restart + kAhead; ++k) load(k);
    load_skips();
    AM_NO_UNROLL for (i32 k = leg.restart; k <= leg.end; ++k) {
      await_copies<kAhead - 1>();
      meet_teams<2 * E::kThreads>();
      const auto chores = [&] {
        load(k + kAhead);
        if (leg.has_output(k - 1)) finish(k - 1);
      };
      if (leg.has_output(k)) {
        begin(k, chores);
      } else {
        chores();
      }
    }
  }

 private:
  static AM_DEVICE auto& shared() { return *shared_memory<Track<E, N_TILES>>(); }

  AM_DEVICE void load_skips() {
    const View<4>& d = p.emit.d;
    if (!d.present()) return;
    u32 words[E::kColumns] = {};
    // A thread's columns are pairs, 8 apart.
    AM_UNROLL for (int odd = 0; odd < 2; ++odd) {
      constexpr int kPairs = E::kColumns / 2;
      const i32 first = feature + E::column(odd);
      fetch_elements<kPairs>(words + odd * kPairs, d, d.offset(0, 0, head, first), 8 * d.stride[3],
                             bits_within(first, 3, kPairs, 0, p.layout.headdim));
    }
    widen_elements<E::kColumns>(skips, d.dtype, words);
  }

  AM_DEVICE float skip(int column) const {
    return skips[column % 2 * E::kColumns / 2 + column / 2];
  }

  AM_DEVICE void load(i32 k) const {
    if (k < leg.end) {
      const Chunk chunk = row[k];
      auto* const tiles = shared().tiles(k);
      streams[0].copy(*tiles, chunk);
      AM_UNROLL for (int n = 0; n < N_TILES; ++n) streams[1].copy(tiles[1 + n], chunk, n);
      AM_UNROLL for (int n = 0; n < N_TILES; ++n) {
        if (k >= leg.first) streams[2].copy(tiles[1 + N_TILES + n], chunk, n);
      }
      load_steps<E>(shared().steps(k), row.steps(head), chunk);
    }
    commit_copies();
  }

  // Makes `y` what the chunk's own tokens give. Until `meanwhile` is over, it is the last chunk's.
  template <class Meanwhile>
  AM_DEVICE void begin(i32 k, Meanwhile meanwhile) {
    const auto *const x_tile = shared().tiles(k), *const b = x_tile + 1, *const c = b + N_TILES;
    const Step* const step = shared().steps(k);
    Sums<E> scores;
    scores.template set_products<true, N_TILES>(c, b);
    meanwhile();
    typename E::Operand x;
    x.read(*x_tile);
    AM_UNROLL for (int i = 0; i < E::kValues; ++i) y[i] = skip(E::column_slot(i)) * x[i];
    AM_UNROLL for (int r = 0; r < E::kRows; ++r)
      decays[r] = step[E::row(r)].template from_start<E::kFine>();
    E::template await<0>();
    scores.receive();
    y.template add_product<false>(mixed(scores, step), *x_tile);
    E::template await<0>();
    y.receive();
  }

  AM_DEVICE void finish(i32 k) {
    AM_UNROLL for (int i = 0; i < E::kValues; ++i) {
      const float* const token = shared().baton(k).at(E::column(0), E::row(E::slot(i)));
      y[i] = fma(token[Baton<E>::offset(E::column_step(i))], decays[E::slot(i)], y[i]);
    }
    typename E::Operand rounded;
    rounded.set(y.value);
    rounded.write(shared().outgoing);
    wave_barrier();

    // A wave stores its own 16 tokens.
    constexpr u32 kRuns = E::kSize / 8, kRowsAtOnce = kWave / kRuns;
    const Chunk chunk = row[k];
    const View<4>& out = p.emit.out;
    const u32 lane = thread_index() % kWave, run = lane % kRuns;
    const i32 token = E::first_row() + lane / kRuns, column = feature + run * 8;
    const i32 tokens = column < p.layout.headdim ? chunk.length() : 0;
    u16* to = out.as<u16>() + out.offset(row.index, chunk.start + token, head) + column;
    AM_UNROLL for (i32 i = 0; i < 16; i += kRowsAtOnce, to += kRowsAtOnce * out.stride[1]) {
      const auto values =
          load_packed<4>(static_cast<const u32*>(shared().outgoing.run(token + i, run)));
      if (token + i < tokens) store_packed(reinterpret_cast<u32*>(to), values);
    }
  }

  const SsdForwardParams& p;
  const Leg leg;
  const Row row;
  const i32 head, feature;
  const Stream<E> streams[3];
  Sums<E> y;
  // From the chunk's start through each of the thread's tokens; D for each of its features.
  float decays[E::kRows] = {}, skips[E::kColumns] = {};
};

template <class E, int N_TILES>
AM_DEVICE void relay(const SsdForwardParams& p, u32 block) {
  const Walker<E, N_TILES> walker(p, block);
  const i32 first = segment_start(p, walker.segment.remainder, walker.row.count),
            end = segment_start(p, walker.segment.remainder + 1, walker.row.count);
  if (first >= end) return;
  const Leg leg = {walker.row.last_restart(0, first + 1), first, end};
  if (uniform(thread_index() < E::kThreads)) {
    Server<E, N_TILES>(walker, leg).run();
  } else {
    Carrier<E, N_TILES>(walker).run(leg);
  }
}

}  // namespace am::ssd
