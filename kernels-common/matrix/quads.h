// Fragments in which four lanes share two rows, eight apart: NVIDIA's mma.
// Of a block, lane 4g + q holds columns 2q, 2q + 1, 2q + 8 and 2q + 9 of rows g and g + 8.
// The platform supplies `instruction::{mma, load_matrices, store_matrices}`.
#pragma once

#include "matrix/tile.h"

namespace am::matrix {

// Value i of a block is in row `lane_row(row_slot(i))` and column `lane_column() + column_step(i)`.
constexpr int kLaneRows = 2;
constexpr int row_slot(u32 i) { return i / 2 % 2; }
constexpr int column_step(u32 i) { return i / 4 * 8 + i % 2; }
AM_DEVICE int lane_row(int slot) { return lane() / 4 + 8 * slot; }
AM_DEVICE int lane_column() { return lane() % 4 * 2; }

// The sum over the lanes that share a row, in each of them.
AM_DEVICE float row_sum(float value) {
  value += shuffle_xor<1>(value);
  return value + shuffle_xor<2>(value);
}

// The block whose first element is at (row, column) of the tile, two values to a word.
template <bool TRANSPOSED>
AM_DEVICE void read_block(u32* words, const Tile& tile, int row, int column) {
  const int low = lane() & 8, high = lane() / 2 & 8;
  row += lane() % 8 + (TRANSPOSED ? high : low);
  instruction::load_matrices<TRANSPOSED>(words, tile.at(row, column + (TRANSPOSED ? low : high)));
}

template <bool TRANSPOSED>
AM_DEVICE void write_block(Tile& tile, int row, int column, const u32* words) {
  if constexpr (instruction::kStoresMatrices) {
    const int low = lane() & 8, high = lane() / 2 & 8;
    row += lane() % 8 + (TRANSPOSED ? high : low);
    instruction::store_matrices<TRANSPOSED>(tile.at(row, column + (TRANSPOSED ? low : high)),
                                            words);
  } else {
    AM_UNROLL for (int i = 0; i < kBlockValues; i += TRANSPOSED ? 1 : 2) {
      const int own = lane_row(row_slot(i)), along = lane_column() + column_step(i);
      if constexpr (TRANSPOSED) {
        *tile.at(row + along, column + own) = u16(words[i / 2] >> i % 2 * 16);
      } else {
        *reinterpret_cast<u32*>(tile.at(row + own, column + along)) = words[i / 2];
      }
    }
  }
}

struct Factor {
  u32 words[kBlockWords];
};

AM_DEVICE Factor left_factor(const u32* words) {
  return {{words[0], words[1], words[2], words[3]}};
}

template <bool TRANSPOSED>
AM_DEVICE Factor right_factor(const Tile& tile, int row, int column) {
  Factor factor;
  read_block<TRANSPOSED>(factor.words, tile, row, column);
  return factor;
}

// sums[i, j] += left[i, :] . right[j, :]
template <int DTYPE>
AM_DEVICE void multiply_blocks(float* sums, const Factor& left, const Factor& right) {
  instruction::mma<DTYPE>(sums, left.words, right.words[0], right.words[2]);
  instruction::mma<DTYPE>(sums + 4, left.words, right.words[1], right.words[3]);
}

}  // namespace am::matrix
