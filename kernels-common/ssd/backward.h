// The chunk scan, backward. With the state before each chunk (S) and the gradient of that after it
// (dS) at hand, chunks are independent. A block takes one chunk through several heads of a group,
// so that their dB and dC add up in its registers. A strip is one tile of one head's features.
//
// Two teams of E::kThreads work side by side. With L the decay from token s to token t, in rows s
// and columns t:
//
//   within.h   dx = (((B C^T) * L) dy + (B dS^T) * decay to the end) * step
//              K += (x dy^T) * L * step
//   across.h   dB += (x dS) * step * decay to the end,  and at last K C
//              dC += (dy S) * decay from the start,     and at last K^T B
//
// The gradient of a token's decay is the sum of the paths that pass it; steps.h adds those up.
#pragma once

#include "across.h"
#include "kept.h"
#include "within.h"

namespace am::ssd {

template <class E>
class Backward {
 public:
  AM_DEVICE Backward(const SsdBackwardParams& p, u32 block)
      : p(p),
        layout(p.layout),
        slice(divide(block, p.slices)),
        turn(divide(slice.quotient, p.turns)),
        row{p.layout, i32(turn.quotient)},
        first_head(p.first_head + slice.remainder * p.slice_heads),
        group(divide(first_head, p.layout.group_heads)),
        is_across(uniform(thread_index() >= E::kThreads)) {}

  AM_DEVICE void run() {
    const i32 strips = p.slice_heads * p.p_tiles.value, ahead = stages() - 1;
    if (p.dd.present()) clear_skip_sums<E>(p, slice.quotient, first_head);
    AM_NO_UNROLL for (i32 k = turn.remainder; k < row.count; k += p.turns.value) {
      const Chunk chunk = row[k];
      // What either team keeps from strip to strip. One array lets them use the same registers.
      Sums<E> held[2 * kMostTiles<E>];
      // With two stages, round `i` loads the strip after the one that it works on.
      AM_NO_UNROLL for (i32 i = -ahead;; ++i) {
        await_copies<0>();
        barrier();
        if (i + ahead < strips) load(chunk, i + ahead, (i + ahead) & ahead);
        if (i > 0 && is_across) report(chunk, i - 1);
        if (i == strips) break;
        if (i < 0) continue;
        if (E::kSplitsCopies && i + 1 < strips) expect(chunk, i + 1);
        if (ahead == 0) await_copies<0>(), barrier();
        split_copies<E>(
            layout, tiles_of(i), [&](i32 which) { return tile(which, i & ahead); },
            [&](i32 which) { return p.tokens[(which > 0 ? 2 : 0) + is_across].dtype; });
        if (is_across) {
          Across<E>::work(strip(chunk, i, i & ahead), held);
        } else {
          Within<E>::work(strip(chunk, i, i & ahead), i == 0, held);
        }
      }
      auto& k_sum = *reinterpret_cast<typename E::WideTile*>(tokens(0));
      if (!is_across) k_sum.put(held[0].value);
      barrier();
      if (is_across)
        Across<E>::finish(strip(chunk, 0, 0), k_sum, held, sums_patch(chunk), adds_to_sums());
    }
  }

 private:
  using Tile = typename E::Tile;

  AM_DEVICE i32 stages() const { return stages_for<E>(p.stages); }
  // Shared memory: a tile for dx; B and C; each stage's x, dy, S, dS and any remainder of dy; then
  // the scalars.
  AM_DEVICE Tile* coefficients() const { return shared_memory<Tile>() + 1; }
  AM_DEVICE Tile* tokens(i32 stage) const {
    return coefficients() + 2 * p.n_tiles + stage * (2 + 2 * p.n_tiles + kHasRemainder<E>);
  }
  AM_DEVICE Step* steps(i32 stage) const {
    return reinterpret_cast<Step*>(tokens(stages())) + stage * E::kSize;
  }
  AM_DEVICE Notes<E>& notes(i32 strip) const {
    return reinterpret_cast<Notes<E>*>(steps(stages()))[strip & 1];
  }

  AM_DEVICE Strip<E> strip(const Chunk& chunk, i32 index, i32 stage) const {
    const Division place = divide(index, p.p_tiles);
    return {p,
            chunk,
            row.index,
            first_head + i32(place.quotient),
            i32(place.remainder) * E::kSize,
            i32(slice.quotient),
            tokens(stage),
            coefficients(),
            steps(stage),
            notes(index)};
  }

  AM_DEVICE bool adds_to_sums() const { return i32(group.remainder) >= p.parts * p.slice_heads; }

  AM_DEVICE Patch sums_patch(const Chunk& chunk) const {
    const i32 n = p.first_n_tile * E::kSize, part = group.remainder / p.slice_heads % p.parts;
    return {p.db.offset(i64(part) * p.batch + row.index, group.quotient, chunk.start, n),
            chunk.length(), layout.dstate - n};
  }

  // One team brings x, B and S, and the other dy, C and dS. B and C come with the first strip.
  AM_DEVICE i32 tiles_of(i32 index) const { return index == 0 ? 1 + p.n_tiles : 1; }

  AM_DEVICE Tile* tile(i32 which, i32 stage) const {
    return (which == 0 ? tokens(stage) : coefficients() + 2 * (which - 1)) + is_across;
  }

  AM_DEVICE Source source(i32 which, i32 index) const {
    const Division place = divide(index, p.p_tiles);
    return which == 0 ? Source{p.tokens[is_across], row.index, first_head + i32(place.quotient),
                               i32(place.remainder) * E::kSize, layout.headdim}
                      : Source{p.tokens[2 + is_across], row.index, i32(group.quotient),
                               (p.first_n_tile + which - 1) * E::kSize, layout.dstate};
  }

  AM_DEVICE const u8* kept(const Chunk& chunk, i32 index) const {
    return kept_tile(p.kept, is_across, chunk.slot,
                     slice.remainder * p.slice_heads * p.p_tiles.value + index, p.first_n_tile);
  }

  // With room for one stage alone, the next waits in the cache.
  AM_DEVICE void expect(const Chunk& chunk, i32 index) const {
    const u32 thread = u32(afresh(thread_index())) % E::kThreads;
    if (layout.copyable) Stream<E>(source(0, index), thread).expect(chunk);
    if (!p.kept.tiles.present()) return;
    const u8* const from = kept(chunk, index) + thread * (sizeof(Tile) / E::kThreads);
    AM_NO_UNROLL for (int n = 0; n < p.n_tiles; ++n) prefetch(from + n * 2 * sizeof(Tile));
  }

  AM_DEVICE void load(const Chunk& chunk, i32 index, i32 stage) const {
    const i32 head = first_head + divide(index, p.p_tiles).quotient;
    if (layout.copyable) {
      AM_NO_UNROLL for (i32 i = 0; i < tiles_of(index); ++i) {
        Stream<E>(source(i, index), u32(afresh(thread_index())) % E::kThreads)
            .copy(*tile(i, stage), chunk);
      }
    } else {
      convert_tiles<E>(
          tiles_of(index), chunk, [&](i32 which) { return tile(which, stage); },
          [&](i32 which) { return source(which, index); });
    }
    if (kHasRemainder<E> && is_across) load_remainder(chunk, index, stage);
    if (kAsyncCopies && !p.is_first && !is_across) expect_carry(chunk, index);
    const bool exists = is_across ? has_after(p.kept, layout, chunk) : has_before(p.kept, chunk);
    const u8* from = kept(chunk, index);
    // No other steps may be read, as other blocks' findings may be replacing them.
    const Step* const own_steps = row.steps(head);
    u8* to = reinterpret_cast<u8*>(tokens(stage) + 2 + is_across);
    AM_UNROLL for (int n = 0; n < kMostTiles<E>; ++n) {
      constexpr int kBoth = 2 * sizeof(Tile);
      if (n >= p.n_tiles) continue;
      each_run_of_strip<E>([&](int at) {
        copy_async(to + n * kBoth + at, from + n * kBoth + at, exists, own_steps + chunk.start);
      });
    }
    load_steps<E>(steps(stage), own_steps, chunk);
    commit_copies();
  }

  AM_DEVICE void expect_carry(const Chunk& chunk, i32 index) const {
    const Source x = source(0, index);
    const u32 thread = afresh(thread_index());
    const i32 token = thread / 2, feature = x.first + thread % 2 * E::kSize / 2;
    if (token < chunk.used() && feature < x.total)
      prefetch(p.carry.as<float>() + p.carry.offset(x.row, x.head, chunk.start + token) + feature);
  }

  AM_DEVICE void load_remainder(const Chunk& chunk, i32 index, i32 stage) const {
    Stream<E>(source(0, index).in(p.remainder), u32(afresh(thread_index())) % E::kThreads)
        .copy(tokens(stage)[2 + 2 * p.n_tiles], chunk);
  }

  // Adds up what the teams found for one strip, and stores it.
  AM_DEVICE void report(const Chunk& chunk, i32 index) const {
    const i32 t = afresh(thread_index()) - E::kThreads;
    if (t >= chunk.used()) return;
    const Division place = divide(index, p.p_tiles);
    const Notes<E>& from = notes(index);
    Findings sum = from.within[t];
    sum.to_earlier += from.across[t][0], sum.through_end = from.across[t][1];
    AM_UNROLL for (int wave = 0; wave < E::kSize / 16; ++wave) {
      sum.to_earlier +=
          from.columns[wave][t] + (t == chunk.length() - 1 ? from.through_chunk[wave] : 0.0f);
    }
    Findings* to = p.findings.as<Findings>() +
                   p.findings.offset(place.remainder, row.index, first_head + place.quotient) / 4 +
                   chunk.start + t;
    if (!p.is_first) sum.skip = 0.0f, sum.add(*to);
    store_record(to, sum);
  }

  const SsdBackwardParams& p;
  const SsdLayout& layout;
  const Division slice, turn;
  const Row row;
  const i32 first_head;
  const Division group;
  const i32 is_across;
};

template <class E>
AM_DEVICE void backward(const SsdBackwardParams& p, u32 block) {
  Backward<E>(p, block).run();
}

}  // namespace am::ssd
