// What all strips of a group have in common, made once for duet.h: B and C as the planes of their
// tiles, and C B^T. It is kept by token, as a packed row has any number of chunks.
#pragma once

#include "tiles.h"

namespace am::ssd {

template <class E, int N_TILES>
class Common {
 public:
  using Tile = typename E::Tile;

  AM_DEVICE Common(const View<4>& view, i32 row, i32 group)
      : tokens(reinterpret_cast<Token*>(view.as<u32>() + view.offset(row, group))) {}

  // Starts copying the tiles of B, or with `which` 1 of C.
  AM_DEVICE void load_tiles(Tile* tiles, const Chunk& chunk, i32 which) const {
    each_run(tiles, chunk, which, [&](u32* run, const u32* kept, bool exists) {
      copy_async(run, kept, exists, tokens);
    });
  }

  AM_DEVICE void store_tiles(Tile* tiles, const Chunk& chunk, i32 which) const {
    each_run(tiles, chunk, which, [](const u32* run, u32* kept, bool exists) {
      if (exists) store_packed(kept, load_packed<4>(run));
    });
  }

  AM_DEVICE Sums<E> load_scores(const Chunk& chunk) const {
    Sums<E> scores;
    each_four(chunk, [&](int r, int slot, const float* kept) {
      const Packed<float, 4> four = load_packed<4>(kept);
      AM_UNROLL for (int i = 0; i < 4; ++i) scores[E::value_at(r, slot + i)] = four[i];
    });
    return scores;
  }

  AM_DEVICE void store_scores(const Sums<E>& scores, const Chunk& chunk) const {
    each_four(chunk, [&](int r, int slot, float* kept) {
      Packed<float, 4> four;
      AM_UNROLL for (int i = 0; i < 4; ++i) four[i] = scores[E::value_at(r, slot + i)];
      store_packed(kept, four);
    });
  }

 private:
  static constexpr int kRowWords = E::kRowBytes / 4, kRuns = kRowWords / 4;
  static constexpr int kPlanes = N_TILES * sizeof(Tile) / (E::kSize * E::kRowBytes);

  // Its rows of the tiles as they lie, and its scores in the order that lanes read them.
  struct Token {
    u32 planes[2][kPlanes][kRowWords];
    float scores[E::kColumns / 4][E::kSize / E::kColumns][4];
  };

  template <class Move>
  AM_DEVICE void each_run(Tile* tiles, const Chunk& chunk, i32 which, Move move) const {
    const u32 thread = u32(afresh(thread_index())) % E::kThreads;
    u32* const run = reinterpret_cast<u32*>(tiles) + 4 * thread;
    Token* const token = tokens + (chunk.start + thread / kRuns);
    const i32 rows = chunk.length() - i32(thread / kRuns);
    AM_UNROLL for (int row = 0; row < E::kSize; row += E::kThreads / kRuns) {
      AM_UNROLL for (int plane = 0; plane < kPlanes; ++plane) {
        move(run + (plane * E::kSize + row) * kRowWords,
             token[row].planes[which][plane] + thread % kRuns * 4, row < rows);
      }
    }
  }

  // Calls `visit(row slot, first column slot, address)` for the thread's rows that exist.
  template <class Visit>
  AM_DEVICE void each_four(const Chunk& chunk, Visit visit) const {
    const i32 first = afresh(E::row(0));
    Token* const token = tokens + (chunk.start + first);
    AM_UNROLL for (int r = 0; r < E::kRows; ++r) {
      if (first + r * E::kRowsApart >= chunk.length()) continue;
      AM_UNROLL for (int slot = 0; slot < E::kColumns; slot += 4)
        visit(r, slot, token[r * E::kRowsApart].scores[slot / 4][E::column(0) / 2]);
    }
  }

  Token* const tokens;
};

// Blocks take a row's chunks in turn, for one group.
template <class E, int N_TILES>
AM_DEVICE void common(const SsdCommonParams& p, u32 block) {
  const Division group = divide(block, p.groups), turn = divide(group.quotient, p.turns);
  const Row row{p.layout, i32(turn.quotient)};
  const Common<E, N_TILES> out(p.out, row.index, group.remainder);
  const auto tile = [](i32 i) { return shared_memory<typename E::Tile>() + i; };
  const auto source = [&](i32 i) {
    return Source{p.coefficients[i / N_TILES], row.index, i32(group.remainder),
                  p.first_state + i % N_TILES * E::kSize, p.layout.dstate};
  };
  AM_NO_UNROLL for (i32 k = turn.remainder; k < row.count; k += p.turns.value) {
    const Chunk chunk = row[k];
    if (p.layout.copyable) {
      AM_NO_UNROLL for (i32 i = 0; i < 2 * N_TILES; ++i)
        Stream<E>(source(i), thread_index()).copy(*tile(i), chunk);
    } else {
      convert_tiles<E>(2 * N_TILES, chunk, tile, source);
    }
    commit_copies();
    await_copies<0>();
    barrier();
    split_copies<E>(p.layout, 2 * N_TILES, tile, [&](i32 i) { return source(i).view.dtype; });
    Sums<E> scores;
    scores.template set_products<true, N_TILES>(tile(N_TILES), tile(0));
    AM_UNROLL for (int which = 0; which < 2; ++which)
      out.store_tiles(tile(which * N_TILES), chunk, which);
    E::template await<0>();
    scores.receive();
    out.store_scores(scores, chunk);
    barrier();
  }
}

}  // namespace am::ssd
