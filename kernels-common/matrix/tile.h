// The operand that matrix units read from shared memory: 64 x 64 values of 16 bits.
#pragma once

#include "view.h"

namespace am::matrix {

constexpr int kTileSize = 64;
// A wave multiplies blocks of 16 x 16. Four side by side are a strip, and four strips a tile.
constexpr int kBlockSize = 16;
constexpr int kBlocks = kTileSize / kBlockSize;
constexpr int kBlockValues = kBlockSize * kBlockSize / kWave;
constexpr int kBlockWords = kBlockValues / 2;

// The 16-byte runs of each row are permuted, so that those of one column lie in different banks.
// This is the order that Hopper's matrix units expect, from a multiple of 1024 bytes.
struct alignas(16) Tile {
  u16 value[kTileSize * kTileSize];

  static AM_DEVICE int index(int row, int column) {
    return row * kTileSize + (column ^ (row & 7) << 3);
  }
  AM_DEVICE u16* at(int row, int column) { return value + index(row, column); }
  AM_DEVICE const u16* at(int row, int column) const { return value + index(row, column); }
};

AM_DEVICE int lane() { return thread_index() & (kWave - 1); }

}  // namespace am::matrix
