// The forward pass of walker.h by one team of E::kThreads, for any problem on any card. states.h
// has first found the state at which each segment starts.
#pragma once

#include "output.h"
#include "states.h"
#include "walker.h"

namespace am::ssd {

template <class E, int N_TILES>
class Forward {
 public:
  AM_DEVICE Forward(const SsdForwardParams& p, u32 block) : p(p), walker(p, block) {}

  AM_DEVICE void run() {
    const i32 first = row.segment_start(walker.segment.remainder, p.segments);
    const i32 end = row.segment_start(walker.segment.remainder + 1, p.segments);
    // Round `k` loads chunk `k + ahead`, into the stage that the round before has finished with.
    const i32 ahead = stages_for<E>(p.stages) - 1;
    AM_NO_UNROLL for (i32 k = first - ahead, now = ahead > 0, spare = 0; k < end;
                      ++k, spare = now, now = now == ahead ? 0 : now + 1) {
      // With three stages that can wait until the waves have nothing else to do.
      const bool is_late = kAsyncCopies && ahead == 2 && k >= first;
      // With one, it can start once the round before has read its tiles.
      const bool is_early = Output<E, false>::kSparesTile && layout.copyable;
      const bool is_loaded = is_early && k > first;
      if (is_late) await_copies<1>();
      if (!is_late && k >= first) await_copies<0>();
      barrier();
      if (!is_late && !is_loaded) load<true>(k + ahead, end, spare);
      if (k == first - min(ahead, 1)) walker.load_skips();
      if (k < first) continue;
      // B and C are mostly in the cache already.
      if (E::kSplitsCopies && layout.copyable && k + 1 < end) streams[0].expect(row[k + 1]);
      if (ahead == 0 && !is_loaded) await_copies<0>(), barrier();
      split_copies<E>(
          layout, kTiles, [&](int i) { return tiles(now) + i; },
          [&](int i) { return p.tokens[(i + N_TILES - 1) / N_TILES].dtype; });
      const Chunk chunk = row[k];
      if (k == first || chunk.origin != kCarried) walker.enter(chunk);
      scan(chunk, now, [&] {
        if (is_late || is_early) load<false>(k + max(ahead, 1), end, spare);
      });
      walker.leave(chunk);
    }
  }

 private:
  using Tile = typename E::Tile;
  // A chunk's tiles: x, then those of B, then those of C.
  static constexpr int kTiles = 1 + 2 * N_TILES;

  AM_DEVICE Source source(int i) const {
    return i == 0 ? walker.x() : walker.coefficients((i - 1) / N_TILES, (i - 1) % N_TILES);
  }

  static AM_DEVICE typename E::WideTile& mixing() { return *shared_memory<typename E::WideTile>(); }
  static AM_DEVICE Tile* tiles(i32 stage) {
    return reinterpret_cast<Tile*>(&mixing() + 1) + stage * kTiles;
  }
  AM_DEVICE Step* steps(i32 stage) const {
    return reinterpret_cast<Step*>(tiles(stages_for<E>(p.stages))) + stage * E::kSize;
  }

  template <bool MAY_CONVERT>
  AM_DEVICE void load(i32 k, i32 end, i32 stage) const {
    if (k < end) {
      const Chunk chunk = row[k];
      if (!MAY_CONVERT || layout.copyable) {
        AM_UNROLL for (int i = 0; i < kTiles; ++i) {
          streams[(i + N_TILES - 1) / N_TILES].copy(tiles(stage)[i], chunk,
                                                    i == 0 ? 0 : (i - 1) % N_TILES);
        }
      } else {
        convert_tiles<E>(
            kTiles, chunk, [&](int i) { return tiles(stage) + i; },
            [&](int i) { return source(i); });
      }
      load_steps<E>(steps(stage), walker.steps(), chunk);
    }
    commit_copies();
  }

  template <class Meanwhile>
  AM_DEVICE void scan(const Chunk& chunk, i32 stage, Meanwhile meanwhile) {
    Tile *const x_tile = tiles(stage), *const b = x_tile + 1, *const c = b + N_TILES;
    const Step* const step = steps(stage);
    const Output<E, false> output(walker, chunk, *x_tile);
    if constexpr (kAsyncCopies) output.expect();
    Sums<E> scores, y;
    scores.template set_products<true, N_TILES>(c, b);
    typename E::WideOperand held[N_TILES];
    AM_UNROLL for (int n = 0; n < N_TILES; ++n) held[n].set(walker.state[n].value);
    y.template set_products<true, N_TILES>(held, c);
    E::template await<1>();
    scores.receive();
    mix(scores, step, mixing());

    typename E::Operand x;
    x.template read<true>(*x_tile);
    E::template await<0>();
    y.receive();
    walker.advance(x, b, step, [&] { walker.decay_and_skip(y, x, step); });
    E::publish();
    // Only a fine engine has the registers to load these early.
    const Sums<E> earlier = E::kDrifts ? output.earlier() : Sums<E>{};
    barrier();
    y.template add_product<true>(x, mixing());
    meanwhile();
    E::template await<0>();
    y.receive();
    walker.receive_state();
    if (output.finish(y, E::kDrifts ? earlier : output.earlier())) output.store_runs();
  }

  const SsdForwardParams& p;
  const SsdLayout& layout = p.layout;
  Walker<E, N_TILES> walker;
  const Row row = walker.row;
  const Stream<E> streams[3] = {{source(0), u32(thread_index())},
                                {source(1), u32(thread_index())},
                                {source(1 + N_TILES), u32(thread_index())}};
};

template <class E, int N_TILES>
AM_DEVICE void forward(const SsdForwardParams& p, u32 block) {
  Forward<E, N_TILES>(p, block).run();
}

}  // namespace am::ssd
