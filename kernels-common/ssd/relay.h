// The forward pass of walker.h by several teams of E::kThreads, for copyable tokens and an `Output`
// that is PLAIN.
//
// A lone team leaves its unit idle whenever it waits for a product. Here the server does all that
// does not depend on the state: it loads chunks, makes M a chunk ahead, and stores y a chunk
// behind. Each of STRIPS carriers has one strip's state. They meet once for each chunk. Two strips
// of a group share the loads of B and C, and C B^T. Giving the server x^T M^T too, so that M stays
// in its registers, is 7% slower on an H100.
//
// Unless states.h has found it, a block takes the state alone from the last restart to its segment.
// That is quicker than a full walk, so later segments are shorter.
#pragma once

#include "output.h"
#include "walker.h"

namespace am::ssd {

template <class E, int N_TILES, int STRIPS>
class Relay {
 public:
  AM_DEVICE Relay(const SsdForwardParams& p, u32 block)
      : p(p), lead(p, STRIPS * block), block(block) {}

  AM_DEVICE void run() const {
    if (first >= end) return;
    const i32 restart = p.resumed.present() ? first : uniform(row.last_restart(0, first + 1));
    const i32 team = uniform(u32(thread_index()) / E::kThreads);
    if (team == 0) {
      if constexpr (STRIPS > 1) matrix::release_registers<kServerRegisters>();
      wave_barrier();
      serve(restart);
    } else {
      if constexpr (STRIPS > 1) matrix::claim_registers<kCarrierRegisters>();
      wave_barrier();
      carry(restart, STRIPS > 1 ? team - 1 : 0);
    }
  }

 private:
  using Tile = typename E::Tile;
  static constexpr int kStages = STRIPS * N_TILES > 2 ? 3 : 4, kAhead = kStages - 1;
  // With three stages, a chunk is awaited in the round after its request.
  static constexpr bool kLoadsFirst = kStages == 3;
  // Three teams start with 168 each.
  static constexpr int kServerRegisters = 104, kCarrierRegisters = 200;

  struct Stage {
    Tile x[STRIPS], b[N_TILES], c[N_TILES];
    Step steps[STRIPS][E::kSize];
  };

  struct Shared {
    typename E::WideTile mixing[2][STRIPS];
    Stage stages[kStages];
  };

  static AM_DEVICE Stage& stage(u32 k) { return shared_memory<Shared>()->stages[k % kStages]; }
  static AM_DEVICE auto* mixing(u32 k) { return shared_memory<Shared>()->mixing[k % 2]; }
  // Teams come here from different places on purpose. The simulator knows a barrier by its line.
  static AM_DEVICE void meet() { barrier(); }

  // Each segment is 2^`taper` times as long as the one before.
  AM_DEVICE i32 segment_start(u32 segment) const {
    if (p.resumed.present()) return row.segment_start(segment, p.segments);
    if (segment == p.segments.value) return row.count;
    const float share = (1.0f - exp2_fast(p.taper * segment)) *
                        rcp_fast(1.0f - exp2_fast(p.taper * p.segments.value));
    // A chunk costs the later segment less, as that would otherwise catch up over it.
    return segment == 0 ? 0 : min(i32(fma(share, row.count, 0.375f)), row.count);
  }

  // Whether the inner chunks have loops of their own, with fewer instructions and waits. A short
  // row would only pay for fetching that code, and two carriers hide each other's waits.
  AM_DEVICE bool hurries() const { return STRIPS == 1 && row.count >= 16; }
  static AM_DEVICE Chunk whole(i32 k) {
    return {k * E::kSize, (k + 1) * E::kSize, kCarried, -1, 0, true, {}};
  }
  AM_DEVICE bool has_output(i32 k) const { return k >= first && k < end; }
  // Whether the state after chunk `k`, which is not the row's last, goes only to the next.
  AM_DEVICE bool is_inner(i32 k) const {
    if (!p.layout.table.present()) return true;
    const Chunk& chunk = row.table()[k];
    return uniform(chunk.continues & (chunk.closes < 0));
  }
  AM_DEVICE Place<E> place(i32 strip) const { return {p, STRIPS * block + strip}; }
  // Strips of one head have the same M.
  AM_DEVICE i32 heads() const {
    return STRIPS > 1 && lead.tile.remainder + 1 == p.p_tiles.value ? 2 : 1;
  }

  // A thread of the server stores the very runs of y that it then loads anew with x.
  class Mover {
   public:
    AM_DEVICE Mover(const Place<E>& place) : x(place.x(), thread_index()), out(place.p.out) {
      const i32 feature = u32(thread_index()) % kRuns * 8;
      start = out.as<u16>() + place.offset(out, token()) + feature;
      exists = feature < place.features();
    }

    AM_DEVICE void store(Tile& tile, const Chunk& chunk) const {
      const i32 tokens = exists ? chunk.length() - token() : 0;
      const i64 pitch = i32(out.stride[1]);
      u16* to = start + chunk.start * pitch;
      Packed<u32, 4> runs[E::kSize / kRowsAtOnce];
      AM_UNROLL for (i32 i = 0; i < E::kSize; i += kRowsAtOnce) {
        const void* from = tile.run(token() + i, u32(thread_index()) % kRuns);
        runs[i / kRowsAtOnce] = load_packed<4>(static_cast<const u32*>(from));
        matrix::settle<4>(runs[i / kRowsAtOnce].value);
      }
      AM_UNROLL for (i32 i = 0; i < E::kSize; i += kRowsAtOnce, to += kRowsAtOnce * pitch) {
        if (i < tokens) store_packed(reinterpret_cast<u32*>(to), runs[i / kRowsAtOnce]);
      }
    }

    const Stream<E> x;

   private:
    static constexpr u32 kRuns = E::kSize / 8, kRowsAtOnce = E::kThreads / kRuns;
    static AM_DEVICE i32 token() { return u32(thread_index()) / kRuns; }

    const View<4>& out;
    u16* start;
    bool exists;
  };

  AM_DEVICE void serve(i32 restart) const {
    const u32 thread = thread_index();
    const Mover movers[2] = {place(0), place(STRIPS - 1)};
    const Stream<E> b(lead.coefficients(0), thread), c(lead.coefficients(1), thread);
    const Step* const steps = place(STRIPS > 1 ? thread / E::kSize : 0).steps();
    const auto store = [&](i32 k, const Chunk& chunk) {
      AM_UNROLL for (int s = 0; s < STRIPS; ++s) movers[s].store(stage(k).x[s], chunk);
    };
    // The state alone needs no C.
    const auto load = [&](i32 k, const Chunk& chunk, bool with_c) {
      Stage& to = stage(k);
      AM_UNROLL for (int s = 0; s < STRIPS; ++s) movers[s].x.copy(to.x[s], chunk);
      AM_UNROLL for (int n = 0; n < N_TILES; ++n) b.copy(to.b[n], chunk, n);
      if (with_c) {
        AM_UNROLL for (int n = 0; n < N_TILES; ++n) c.copy(to.c[n], chunk, n);
      }
      load_steps<E>(to.steps[STRIPS > 1 ? thread / E::kSize : 0], steps, chunk,
                    STRIPS > 1 ? thread % E::kSize : thread);
    };
    const i32 until = p.out.dtype != kF32 ? min(end, row.count - 1) - kAhead : first;
    // Takes the rounds from `k` on that only load, or else those that do everything.
    const auto hurry = [&](i32& k, auto chunk_at) {
      AM_NO_UNROLL for (; k + kAhead < first; ++k) {
        const Chunk next = chunk_at(k + kAhead);
        await_copies<kAhead - 2>();
        meet();
        load(k + kAhead, next, false);
        commit_copies();
      }
      AM_NO_UNROLL for (; k > first && k < until; ++k) {
        const Chunk last = chunk_at(k - 1), next = chunk_at(k + kAhead);
        await_copies<kAhead - 2>();
        meet();
        prepare(k + 1, [&] { store(k - 1, last), load(k + kAhead, next, true), commit_copies(); });
      }
    };
    AM_NO_UNROLL for (i32 k = restart - kAhead; k <= end; ++k) {
      // The hint moves this code out of a short row's way.
      if (__builtin_expect(hurries(), false)) {
        p.layout.table.present() ? hurry(k, [&](i32 at) { return row.table()[at]; })
                                 : hurry(k, [](i32 at) { return whole(at); });
      }
      const bool reads_ahead = has_output(k + 1) || (hurries() && k + 1 < first);
      reads_ahead ? await_copies<kAhead - 2>() : await_copies<kAhead - 1>();
      meet();
      if (!kLoadsFirst && has_output(k + 1)) prepare(k + 1, [] {});
      if (has_output(k - 1) && p.out.dtype != kF32) store(k - 1, row[k - 1]);
      if (k + kAhead < end) load(k + kAhead, row[k + kAhead], k + kAhead >= first);
      commit_copies();
      if (kLoadsFirst && has_output(k + 1)) prepare(k + 1, [] {});
    }
  }

  // Makes M. `meanwhile` runs during its product.
  template <class Meanwhile>
  AM_DEVICE void prepare(i32 k, Meanwhile meanwhile) const {
    const Stage& from = stage(k);
    Sums<E> scores;
    scores.template set_products<true, N_TILES>(from.c, from.b);
    meanwhile();
    E::template await<0>();
    scores.receive();
    AM_NO_UNROLL for (i32 s = 0; s < heads(); ++s) mix(scores, from.steps[s], mixing(k)[s]);
    E::publish();
  }

  AM_DEVICE void carry(i32 restart, i32 strip) const {
    Walker<E, N_TILES> walker(p, STRIPS * block + strip);
    walker.load_skips();
    const bool is_simple = !p.z.present() && !p.earlier.present() && p.out.dtype != kF32;
    AM_NO_UNROLL for (i32 k = restart - kAhead; k <= end; ++k) {
      meet();
      if (k >= restart && k < first) catch_up(walker, k, strip);
      if (has_output(k)) {
        if (!is_simple) Output<E, true>(walker, row[k], stage(k).x[strip]).expect();
        Sums<E> y;
        // Within a run of the state, a simple output needs nothing looked up.
        AM_NO_UNROLL for (;; ++k, meet()) {
          const bool goes_on = is_simple && k + 1 < end && is_inner(k);
          scan(walker, k, strip, y);
          if (!goes_on) break;
          Output<E, true>::put(stage(k).x[strip], y);
        }
        const Chunk chunk = row[k];
        const Output<E, true> output(walker, chunk, stage(k).x[strip]);
        output.finish(y, output.earlier());
        walker.leave(chunk);
      }
      if (k + 1 < restart || k + 1 >= end) continue;
      const Chunk next = row[k + 1];
      if (k + 1 == restart || next.origin != kCarried) walker.enter(next);
    }
  }

  // Takes the state alone from chunk `k` to the segment's first, and leaves `k` there.
  AM_DEVICE void catch_up(Walker<E, N_TILES>& walker, i32& k, i32 strip) const {
    using Factor = typename E::WideOperand;
    const auto factor = [&](i32 of) {
      typename E::Operand x;
      x.template read<true>(stage(of).x[strip]);
      return weighted<E>(x, stage(of).steps[strip], [](const Step& at) { return at.weight; });
    };
    const auto advance = [&](const Factor& left, auto meanwhile) {
      update<E, N_TILES>(walker.state, left, stage(k).b, stage(k).steps[strip], meanwhile);
      E::template await<0>();
      walker.receive_state();
      ++k, meet();
      return k < first;
    };
    if (hurries()) {
      Factor even = factor(k), odd;
      AM_NO_UNROLL while (advance(even, [&] { odd = factor(k + 1); }) &&
                          advance(odd, [&] { even = factor(k + 1); })) {}
    } else {
      AM_NO_UNROLL while (advance(factor(k), [] {})) {}
    }
  }

  // Each product runs while the factors of the next are made.
  AM_DEVICE void scan(Walker<E, N_TILES>& walker, i32 k, i32 strip, Sums<E>& y) const {
    const Stage& from = stage(k);
    const Step* const step = from.steps[strip];
    typename E::WideOperand held[N_TILES];
    AM_UNROLL for (int n = 0; n < N_TILES; ++n) {
      held[n].set(walker.state[n].value);
      E::begin();
      E::template multiply<true>(y.value, n == 0, held[n], from.c[n]);
      E::end();
    }
    // A carrier of a pair has too few registers to keep the first factor, or x, any longer.
    if constexpr (STRIPS > 1) E::template await<1>();
    typename E::Operand x;
    x.template read<true>(from.x[strip]);
    walker.advance(x, from.b, step, [] {});
    E::template await<N_TILES>();
    y.receive();
    if constexpr (STRIPS > 1) x.template read<true>(from.x[strip]);
    walker.decay_and_skip(y, x, step);
    y.template add_product<true>(x, mixing(k)[min(strip, heads() - 1)]);
    E::template await<0>();
    y.receive();
    walker.receive_state();
  }

  const SsdForwardParams& p;
  const Place<E> lead;
  const u32 block;
  const Row row = lead.row;
  const i32 first = segment_start(lead.segment.remainder),
            end = segment_start(lead.segment.remainder + 1);
};

template <class E, int N_TILES, int STRIPS>
AM_DEVICE void relay(const SsdForwardParams& p, u32 block) {
  Relay<E, N_TILES, STRIPS>(p, block).run();
}

}  // namespace am::ssd
