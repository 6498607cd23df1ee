// The forward pass of walker.h for two strips of a group, after common.h. With no team for the rest
// of the work, each has registers for a state twice as large as the other schedules hold.
//
// A chunk has two halves: one reads the state with C, and the other advances it with B. The second
// team is a half behind the first, so that one's products run while the other makes its factors.
// Three sets of tiles take turns: one for each team's half, and one that is on its way.
#pragma once

#include "common.h"
#include "output.h"
#include "walker.h"

namespace am::ssd {

template <class E, int N_TILES>
class Duet {
 public:
  AM_DEVICE Duet(const SsdDuetParams& duet, u32 block)
      : p(duet.walk),
        pair(divide(block, duet.pairs)),
        is_real(2 * i32(pair.remainder) + team < duet.group_strips),
        walker(p, pair.quotient * duet.group_strips + 2 * pair.remainder + (is_real ? team : 0)),
        common(duet.common, row.index,
               divide(walker.head.remainder, p.layout.group_heads).quotient) {}

  AM_DEVICE void run() {
    const i32 first = row.segment_start(walker.segment.remainder, p.segments);
    const i32 end = row.segment_start(walker.segment.remainder + 1, p.segments);
    if (first >= end) return;
    Chunk chunk = row[first];
    if (team == 1) common.load_tiles(shared().sets[0], chunk, 1);
    load(chunk, first);
    walker.load_skips();
    Sums<E> scores = common.load_scores(chunk);
    await_copies<0>();
    meet();
    if (team == 1) meet();
    // Chunk `k` has its C in `set`, and its B in the one after.
    AM_NO_UNROLL for (i32 k = first, set = 0; k < end; ++k, set = before(set)) {
      const bool has_next = k + 1 < end;
      const Chunk next = row[min(k + 1, end - 1)];
      // The first team brings this chunk's B, and the second the next one's C.
      if (team == 0 || has_next) {
        common.load_tiles(shared().sets[team == 0 ? after(set) : before(set)],
                          team == 0 ? Chunk(chunk) : Chunk(next), team);
        commit_copies();
      }
      if (k == first || chunk.origin != kCarried) walker.enter(chunk);
      const Output<E, false> output(walker, chunk, tokens(k));
      const Step* const step = own().steps[k & 1];
      mix(scores, step, own().mixing);
      // A fine engine has no room for tiles of x, and reads it into registers.
      Sums<E> floats;
      Sums<E> y = read_state(shared().sets[set], [&] {
        if constexpr (E::kFine) floats = output.load(p.tokens[0]);
        output.expect();
        if (p.layout.copyable) Stream<E>(walker.x(), thread()).expect(next);
      });
      await_copies<0>();
      E::publish();
      meet();

      typename E::Operand x;
      const auto second_half = [&](const auto& values) {
        walker.decay_and_skip(y, values, step);
        if constexpr (E::kFine) x.set(values.value);
        y.template add_product<true>(x, own().mixing);
        if (has_next) load(next, k + 1);
        E::template await<0>();
        y.receive();
        walker.advance(values, shared().sets[after(set)], step, [&] {
          if (is_real && output.finish(y, output.earlier())) output.store_runs();
        });
      };
      if constexpr (E::kFine) {
        second_half(floats);
      } else {
        x.template read<true>(tokens(k));
        second_half(x);
      }
      scores = common.load_scores(next);
      E::template await<0>();
      walker.receive_state();
      if (is_real) walker.leave(chunk);
      chunk = next;
      await_copies<0>();
      meet();
    }
    if (team == 0) meet();
  }

 private:
  using Tile = typename E::Tile;

  struct Own {
    typename E::WideTile mixing;
    Step steps[2][E::kSize];
  };

  struct Shared {
    Tile sets[3][N_TILES];
    Own teams[2];
  };

  static AM_DEVICE Shared& shared() { return *shared_memory<Shared>(); }
  static AM_DEVICE u32 thread() { return u32(afresh(thread_index())) % E::kThreads; }
  static AM_DEVICE i32 after(i32 set) { return set == 2 ? 0 : set + 1; }
  static AM_DEVICE i32 before(i32 set) { return set == 0 ? 2 : set - 1; }
  // Teams come here from different places on purpose. The simulator knows a barrier by its line.
  static AM_DEVICE void meet() { barrier(); }
  AM_DEVICE Own& own() const { return shared().teams[team]; }

  // The tile of chunk `k`'s x, which a fine engine never touches.
  AM_DEVICE Tile& tokens(i32 k) const {
    return reinterpret_cast<Tile*>(&shared() + 1)[2 * team + (k & 1)];
  }

  AM_DEVICE void load(const Chunk& chunk, i32 k) const {
    if constexpr (!E::kFine) {
      if (p.layout.copyable) {
        Stream<E>(walker.x(), thread()).copy(tokens(k), chunk);
      } else {
        convert_tile<E>(tokens(k), walker.x(), chunk, thread());
      }
    }
    load_steps<E>(own().steps[k & 1], walker.steps(), chunk, thread());
    commit_copies();
  }

  // state C^T. It calls `meanwhile` while the last product runs.
  template <class Meanwhile>
  AM_DEVICE Sums<E> read_state(const Tile* c, Meanwhile meanwhile) const {
    Sums<E> y;
    AM_UNROLL for (int n = 0; n < N_TILES; ++n) {
      typename E::WideOperand held;
      held.set(walker.state[n].value);
      if (n == 0) y.template set_products<true>(&held, c);
      if (n > 0) y.template add_product<true>(held, c[n]);
      if (n + 1 == N_TILES) meanwhile();
      E::template await<0>();
      y.receive();
    }
    return y;
  }

  const SsdForwardParams& p;
  const i32 team = uniform(u32(thread_index()) / E::kThreads);
  const Division pair;
  // The last strip of an odd number has a partner that repeats it, and stores nothing.
  const bool is_real;
  Walker<E, N_TILES> walker;
  const Row row = walker.row;
  const Common<E, N_TILES> common;
};

template <class E, int N_TILES>
AM_DEVICE void duet(const SsdDuetParams& p, u32 block) {
  Duet<E, N_TILES>(p, block).run();
}

}  // namespace am::ssd
