// The states that backward keeps on either side of each chunk, as tiles ready to be multiplied.
#pragma once

#include "chunks.h"

namespace am::ssd {

// A state that is known to be zero is not kept.
AM_DEVICE bool has_before(const SsdKept& kept, const Chunk& chunk) {
  return chunk.origin == kCarried || (chunk.origin >= 0 && kept.starts_given);
}

AM_DEVICE bool has_after(const SsdKept& kept, const SsdLayout& layout, const Chunk& chunk) {
  const bool is_given =
      (chunk.closes >= 0 && kept.ends_given) || (chunk.end == layout.seqlen && kept.final_given);
  return chunk.origin != kPadding && (chunk.continues || is_given);
}

// `strip` counts the tiles of features of the heads that are kept at once.
AM_DEVICE u8* kept_tile(const SsdKept& kept, bool after, i32 slot, i32 strip, i32 n_tile) {
  return kept.tiles.data + 4 * kept.tiles.offset(slot, strip, n_tile, after);
}

}  // namespace am::ssd
