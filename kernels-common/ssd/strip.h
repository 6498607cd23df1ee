// What both teams of backward.h see of one strip.
#pragma once

#include "fragments.h"
#include "tiles.h"

namespace am::ssd {

// The tiles of the state that one launch takes. Two of 64 do not fit in AMD's shared memory.
template <class E>
constexpr int kMostTiles = kAsyncCopies || E::kFine ? 2 : 1;

// What the waves have found for each token, before it is added up.
template <class E>
struct Notes {
  Findings within[E::kSize];
  // Their `to_earlier` and `through_end`.
  Packed<float, 2> across[E::kSize];
  float columns[E::kSize / 16][E::kSize];
  float through_chunk[4];
};

template <class E>
struct Strip {
  using Tile = typename E::Tile;

  const SsdBackwardParams& p;
  const Chunk& chunk;
  const i32 row, head, feature;
  // Which partial sums of dD this block has.
  const i32 part;
  const Tile *const tokens, *const coefficients;
  const Step* const steps;
  Notes<E>& notes;

  AM_DEVICE const Tile& x() const { return tokens[0]; }
  AM_DEVICE const Tile& dy() const { return tokens[1]; }
  AM_DEVICE const Tile& before(int n) const { return tokens[2 + 2 * n]; }
  AM_DEVICE const Tile& after(int n) const { return tokens[3 + 2 * n]; }
  AM_DEVICE const Tile& remainder() const { return tokens[2 + 2 * p.n_tiles]; }
  AM_DEVICE const Tile& b(int n) const { return coefficients[2 * n]; }
  AM_DEVICE const Tile& c(int n) const { return coefficients[2 * n + 1]; }
  AM_DEVICE bool has(int n) const { return n == 0 || n < p.n_tiles; }

  // The decay from after a token to the chunk's end.
  AM_DEVICE float to_end(const Step& step) const {
    return exp2_fast(steps[E::kSize - 1].template log_since<E::kFine>(step));
  }
};

}  // namespace am::ssd
