// Products of a strip and a tile, block by block, over the fragments that the platform chose.
//
// Four neighbouring waves make each call together, one for each strip of the left factor, between
// `begin_products` and `end_products`. The sums are valid after `await_products` and `receive`.
// Those do nothing here: they are for hardware that multiplies in the background.
#pragma once

namespace am::matrix {

AM_DEVICE void begin_products() {}
AM_DEVICE void end_products() {}

// Returns when at most PENDING of the latest groups of products are unfinished.
template <int PENDING>
AM_DEVICE void await_products() {}

AM_DEVICE void receive(float*) {}

template <int COUNT>
AM_DEVICE void settle(u32*) {}

// Follows a thread's writes to tiles, before the barrier that lets products read them.
AM_DEVICE void publish_tiles() {}

// Where teams can trade registers, these leave each lane COUNT.
template <int COUNT>
AM_DEVICE void release_registers() {}
template <int COUNT>
AM_DEVICE void claim_registers() {}

template <int DTYPE, bool TRANSPOSED>
AM_DEVICE void multiply_step(float* sums, const Factor* left, int parts, const Tile& right,
                             int inner) {
  AM_UNROLL for (int outer = 0; outer < kBlocks; ++outer) {
    const int row = (TRANSPOSED ? outer : inner) * kBlockSize;
    const int column = (TRANSPOSED ? inner : outer) * kBlockSize;
    const Factor block = right_factor<!TRANSPOSED>(right, row, column);
    AM_UNROLL for (int part = 0; part < parts; ++part) {
      multiply_blocks<DTYPE>(sums + outer * kBlockValues, left[part], block);
    }
    instruction::end_block(sums + outer * kBlockValues);
  }
}

// Adds left right, or left right^T, to the sums or puts it in their place.
// `left` is the sum of PARTS strips, one after the other.
template <int DTYPE, bool TRANSPOSED, int PARTS>
AM_DEVICE void multiply_strip(float* sums, bool overwrite, const u32* left, const Tile& right) {
  AM_UNROLL for (int i = 0; i < kBlocks * kBlockValues; ++i) sums[i] = overwrite ? 0.0f : sums[i];
  AM_UNROLL for (int inner = 0; inner < kBlocks; ++inner) {
    Factor factors[PARTS];
    AM_UNROLL for (int part = 0; part < PARTS; ++part) {
      factors[part] = left_factor(left + (part * kBlocks + inner) * kBlockWords);
    }
    multiply_step<DTYPE, TRANSPOSED>(sums, factors, PARTS, right, inner);
  }
}

// The same with the left factor in a tile, where this wave's strip starts at `row`.
template <int DTYPE, bool TRANSPOSED>
AM_DEVICE void multiply_tiles(float* sums, bool overwrite, const Tile& left, int row,
                              const Tile& right) {
  AM_UNROLL for (int i = 0; i < kBlocks * kBlockValues; ++i) sums[i] = overwrite ? 0.0f : sums[i];
  AM_UNROLL for (int inner = 0; inner < kBlocks; ++inner) {
    u32 words[kBlockWords];
    read_block<false>(words, left, row, inner * kBlockSize);
    const Factor factor = left_factor(words);
    multiply_step<DTYPE, TRANSPOSED>(sums, &factor, 1, right, inner);
  }
}

}  // namespace am::matrix
