// Fragments in which a lane holds a run of one row: AMD's MFMA and WMMA.
// Of a block, lane 16h + r holds run h of row r. The instructions give each lane part of a column,
// so they are asked for the transposed product, whose result is then a valid operand as it is.
// The platform supplies `instruction::{multiply, kWholeRows}`.
#pragma once

#include "math.h"
#include "matrix/tile.h"

namespace am::matrix {

// Value i of a block is in row `lane_row(row_slot(i))` and column `lane_column() + column_step(i)`.
constexpr int kLaneRows = 1;
constexpr int row_slot(int) { return 0; }
constexpr int column_step(int i) { return i; }
AM_DEVICE int lane_row(int) { return u32(afresh(lane())) % kBlockSize; }
AM_DEVICE int lane_column() { return u32(afresh(lane())) / kBlockSize * kBlockValues; }

// The sum over the lanes that share a row, in each of them.
AM_DEVICE float row_sum(float value) { return wave_sum<kWave, kBlockSize>(value); }

// A run of row `own` of the block at (row, column), or of its transpose, from index `first`.
template <bool TRANSPOSED>
AM_DEVICE void read_run(u32* words, const Tile& tile, int row, int column, int own, int first) {
  if constexpr (TRANSPOSED) {
    AM_UNROLL for (int i = 0; i < kBlockWords; ++i) {
      const int pair = row + first + 2 * i;
      words[i] = *tile.at(pair, column + own) | u32(*tile.at(pair + 1, column + own)) << 16;
    }
  } else {
    const u32* from = reinterpret_cast<const u32*>(tile.at(row + own, column + first));
    const auto run = load_packed<kBlockWords>(from);
    AM_UNROLL for (int i = 0; i < kBlockWords; ++i) words[i] = run[i];
  }
}

// The block whose first element is at (row, column) of the tile, two values to a word.
template <bool TRANSPOSED>
AM_DEVICE void read_block(u32* words, const Tile& tile, int row, int column) {
  read_run<TRANSPOSED>(words, tile, row, column, lane_row(0), lane_column());
}

template <bool TRANSPOSED>
AM_DEVICE void write_block(Tile& tile, int row, int column, const u32* words) {
  const int own = lane_row(0), first = lane_column();
  if constexpr (TRANSPOSED) {
    AM_UNROLL for (int i = 0; i < kBlockValues; ++i) {
      *tile.at(row + first + i, column + own) = u16(words[i / 2] >> i % 2 * 16);
    }
  } else {
    Packed<u32, kBlockWords> run;
    AM_UNROLL for (int i = 0; i < kBlockWords; ++i) run[i] = words[i];
    store_packed(reinterpret_cast<u32*>(tile.at(row + own, column + first)), run);
  }
}

// On gfx11 each half of the wave must hold the whole of both operands.
struct Factor {
  u32 words[instruction::kWholeRows ? 2 * kBlockWords : kBlockWords];
};

AM_DEVICE Factor left_factor(const u32* words) {
  Factor factor;
  AM_UNROLL for (int i = 0; i < kBlockWords; ++i) {
    if constexpr (instruction::kWholeRows) {
      const u32 other = shuffle_xor<kBlockSize>(words[i]);
      factor.words[i] = lane() < kBlockSize ? words[i] : other;
      factor.words[i + kBlockWords] = lane() < kBlockSize ? other : words[i];
    } else {
      factor.words[i] = words[i];
    }
  }
  return factor;
}

template <bool TRANSPOSED>
AM_DEVICE Factor right_factor(const Tile& tile, int row, int column) {
  Factor factor;
  if constexpr (instruction::kWholeRows) {
    // gfx11 deals results to the two halves in turn. Shuffling the rows alike leaves each a run.
    const u32 at = afresh(lane()), own = at % 2 * kBlockValues + at % kBlockSize / 2;
    read_run<TRANSPOSED>(factor.words, tile, row, column, own, 0);
    read_run<TRANSPOSED>(factor.words + kBlockWords, tile, row, column, own, kBlockValues);
  } else {
    read_block<TRANSPOSED>(factor.words, tile, row, column);
  }
  return factor;
}

// sums[i, j] += left[i, :] . right[j, :]
template <int DTYPE>
AM_DEVICE void multiply_blocks(float* sums, const Factor& left, const Factor& right) {
  instruction::multiply<DTYPE>(sums, right.words, left.words);
}

}  // namespace am::matrix
