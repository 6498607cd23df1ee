// The forward pass of walker.h by two teams of E::kThreads, for a plain output and copyable tokens.
//
// A lone team leaves its unit idle whenever it waits for a product. Here the server does all that
// does not depend on the state: it loads chunks, makes M a chunk ahead, and stores y a chunk behind.
// The carrier has the state. They meet once for each chunk. Giving the server x^T M^T too, so that M
// stays in its registers, is 7% slower on an H100.
//
// No launch comes before this one to find a segment's first state. Its block takes the state alone
// from the last restart, which is quicker than a full walk, so later segments are shorter.
#pragma once

#include "walker.h"

namespace am::ssd {

template <class E, int N_TILES>
class Relay {
 public:
  AM_DEVICE Relay(const SsdForwardParams& p, u32 block) : p(p), walker(p, block) {}

  AM_DEVICE void run() {
    if (first >= end) return;
    const i32 restart = row.last_restart(0, first + 1);
    const bool is_carrier = uniform(thread_index() >= E::kThreads);
    if (is_carrier) walker.load_skips();
    AM_NO_UNROLL for (i32 k = restart - kAhead; k <= end; ++k) {
      await_copies<kAhead - 2>();  // Chunk k + 1 is here.
      barrier();
      if (is_carrier) {
        if (k >= restart && k < end) carry(k);
        if (k + 1 < restart || k + 1 >= end) continue;
        const Chunk next = row[k + 1];
        if (next.origin != kCarried) walker.enter(next);
      } else {
        if (has_output(k + 1)) prepare(k + 1);
        const u32 thread = afresh(thread_index());
        if (has_output(k - 1)) store(k - 1, thread);
        if (k + kAhead < end) load(k + kAhead, thread);
        commit_copies();
      }
    }
  }

 private:
  using Tile = typename E::Tile;
  static constexpr int kStages = 4, kAhead = kStages - 1;

  struct Shared {
    typename E::WideTile mixing[2];
    Tile tiles[kStages][Walker<E, N_TILES>::kTiles];
    Step steps[kStages][E::kSize];
  };

  static AM_DEVICE Shared& shared() { return *shared_memory<Shared>(); }
  static AM_DEVICE auto& mixing(u32 k) { return shared().mixing[k % 2]; }
  static AM_DEVICE Tile* tiles(u32 k) { return shared().tiles[k % kStages]; }
  static AM_DEVICE Step* steps(u32 k) { return shared().steps[k % kStages]; }

  // Each segment is 2^`taper` times as long as the one before.
  AM_DEVICE i32 segment_start(u32 segment) const {
    if (segment == p.segments.value) return row.count;
    const float share = (1.0f - exp2_fast(p.taper * segment)) *
                        rcp_fast(1.0f - exp2_fast(p.taper * p.segments.value));
    return segment == 0 ? 0 : min(i32(fma(share, row.count, 0.5f)), row.count);
  }

  AM_DEVICE bool has_output(i32 k) const { return k >= first && k < end; }

  AM_DEVICE void load(i32 k, u32 thread) const {
    const Chunk chunk = row[k];
    Stream<E>(walker.source(0), thread).copy(*tiles(k), chunk);
    AM_UNROLL for (int at = 1; at <= 1 + N_TILES; at += N_TILES) {
      if (at > 1 && k < first) break;  // The state alone needs no C.
      const Stream<E> stream(walker.source(at), thread);
      AM_UNROLL for (int n = 0; n < N_TILES; ++n) stream.copy(tiles(k)[at + n], chunk, n);
    }
    load_steps<E>(steps(k), row.steps(walker.head.remainder), chunk);
  }

  static AM_DEVICE void prepare(i32 k) {
    const Tile *const b = tiles(k) + 1, *const c = b + N_TILES;
    Sums<E> scores;
    scores.template set_products<true, N_TILES>(c, b);
    E::template await<0>();
    scores.receive();
    mix(scores, steps(k), mixing(k));
    E::publish();
  }

  // y has taken the place of x. A thread stores the very runs that it is about to load anew.
  AM_DEVICE void store(i32 k, u32 thread) const {
    constexpr u32 kRuns = E::kSize / 8, kRowsAtOnce = E::kThreads / kRuns;
    const Chunk chunk = row[k];
    const View<4>& out = p.emit.out;
    const i32 token = thread / kRuns, feature = walker.feature() + thread % kRuns * 8;
    const i32 tokens = feature < p.layout.headdim ? chunk.length() : 0;
    u16* to =
        out.as<u16>() + out.offset(row.index, chunk.start + token, walker.head.remainder) + feature;
    AM_UNROLL for (i32 i = 0; i < E::kSize; i += kRowsAtOnce, to += kRowsAtOnce * out.stride[1]) {
      const auto run =
          load_packed<4>(static_cast<const u32*>(tiles(k)->run(token + i, thread % kRuns)));
      if (token + i < tokens) store_packed(reinterpret_cast<u32*>(to), run);
    }
  }

  AM_DEVICE void carry(i32 k) {
    Tile *const x_tile = tiles(k), *const b = x_tile + 1, *const c = b + N_TILES;
    const Step* const step = steps(k);
    const auto weight = [](const Step& at) { return at.weight; };
    typename E::Operand x;
    if (k < first) {
      x.template read<true>(*x_tile);
      walker.advance(weighted<E>(x, step, weight), b, step);
      E::template await<0>();
      return walker.receive_state();
    }
    // Each product runs while the factors of the next are made.
    Sums<E> y;
    typename E::WideOperand held[N_TILES];
    AM_UNROLL for (int n = 0; n < N_TILES; ++n) {
      held[n].set(walker.state[n].value);
      E::begin();
      E::template multiply<true>(y.value, n == 0, held[n], c[n]);
      E::end();
    }
    x.template read<true>(*x_tile);
    walker.advance(weighted<E>(x, step, weight), b, step);
    E::template await<N_TILES>();
    y.receive();
    walker.decay_and_skip(y, x, step);
    y.template add_product<true>(x, mixing(k));
    E::template await<0>();
    y.receive();
    walker.receive_state();

    // No other wave reads this one's 16 features of x.
    x.set(y.value);
    wave_barrier();
    x.template write<true>(*x_tile);
    walker.leave(row[k]);
  }

  const SsdForwardParams& p;
  Walker<E, N_TILES> walker;
  const Row row = walker.row;
  const i32 first = segment_start(walker.segment.remainder),
            end = segment_start(walker.segment.remainder + 1);
};

template <class E, int N_TILES>
AM_DEVICE void relay(const SsdForwardParams& p, u32 block) {
  Relay<E, N_TILES>(p, block).run();
}

}  // namespace am::ssd
