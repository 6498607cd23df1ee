// What one walker of the forward pass has to do: a segment of a row, for a strip, which is one tile
// of one head's features.
#pragma once

#include "tiles.h"

namespace am::ssd {

template <class E>
struct Place {
  const SsdForwardParams& p;
  const Division tile, head, segment;
  const Row row;

  AM_DEVICE Place(const SsdForwardParams& p, u32 walker)
      : p(p),
        tile(divide(walker, p.p_tiles)),
        head(divide(tile.quotient, p.heads)),
        segment(divide(head.quotient, p.segments)),
        row{p.layout, i32(segment.quotient)} {}

  AM_DEVICE i32 feature() const { return tile.remainder * E::kSize; }
  // The features from the strip's first on: too many, unless it is the head's last.
  AM_DEVICE i32 features() const { return p.layout.headdim - feature(); }
  AM_DEVICE const Step* steps() const { return row.steps(head.remainder); }

  // Where the strip starts at `token`, in a tensor shaped like x.
  AM_DEVICE i64 offset(const View<4>& view, i32 token) const {
    return view.offset(row.index, token, head.remainder, feature());
  }

  AM_DEVICE Source x() const {
    return {p.tokens[0], row.index, i32(head.remainder), feature(), p.layout.headdim};
  }

  // Tile `n` of this launch's B, or with `which` 1 of its C.
  AM_DEVICE Source coefficients(int which, int n = 0) const {
    const i32 group = divide(head.remainder, p.layout.group_heads).quotient;
    return {p.tokens[1 + which], row.index, group, p.first_state + n * E::kSize, p.layout.dstate};
  }
};

}  // namespace am::ssd
