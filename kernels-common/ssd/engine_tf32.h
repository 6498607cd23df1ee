// The chunk scan's float32 arithmetic on NVIDIA's matrix units. engine.h describes the interface.
//
// An operand is the sum of two TF32 parts of 11 digits, and three of the four products are taken.
// The units cut their sums where they should round, so each block of 32 terms starts from zero and
// is added by an ordinary instruction.
#pragma once

#include "float_tiles.h"
#include "matrix.h"

#if defined(AM_MATRIX_TF32)

namespace am::ssd {

struct Tf32 : FloatTiles<64, 4> {
  template <bool TRANSPOSED>
  static AM_DEVICE void multiply(float* sums, bool overwrite, const Operand& left,
                                 const Tile& right) {
    AM_UNROLL for (int i = 0; i < kValues; ++i) sums[i] = overwrite ? -0.0f : sums[i];
    AM_UNROLL for (int inner = 0; inner < kSize; inner += 32)
      add_blocks<TRANSPOSED>(sums, left.value + inner / 4, kColumns, right, inner);
  }

  template <bool TRANSPOSED>
  static AM_DEVICE void multiply(float* sums, bool overwrite, const Tile& left, const Tile& right) {
    AM_UNROLL for (int i = 0; i < kValues; ++i) sums[i] = overwrite ? -0.0f : sums[i];
    AM_NO_UNROLL for (int inner = 0; inner < kSize; inner += 32) {
      float terms[16];
      AM_UNROLL for (int r = 0; r < 2; ++r)
        left.get_eight(row(r), inner + column(0), terms + 8 * r);
      add_blocks<TRANSPOSED>(sums, terms, 8, right, inner);
    }
  }

 private:
  // What is left of `value` beside the digits of `high` that a matrix unit reads.
  static AM_DEVICE u32 rest(float value, u32 high) {
    return bit_cast<u32>(value - bit_cast<float>(high & 0xffffe000u));
  }

  // Adds the 32 terms from `inner` on. The lane has eight for each of its rows, `pitch` apart.
  //
  // Terms may be taken in any order and columns dealt out in any, so here a lane's share of the
  // right factor is a block of 8 terms by 4 columns.
  template <bool TRANSPOSED>
  static AM_DEVICE void add_blocks(float* sums, const float* left, int pitch, const Tile& right,
                                   int inner) {
    const int across = u32(thread_index()) % kWave / 4 * 4;
    AM_UNROLL for (int first = 0; first < kSize; first += 32) {
      float found[4][4] = {};
      AM_UNROLL for (int half = 0; half < 8; half += 4) {
        float block[4][4];
        AM_UNROLL for (int i = 0; i < 4; ++i) {
          const int at = TRANSPOSED ? Tile::index(across + i, column(half)) + first * kSize + inner
                                    : Tile::index(column(half + i), across) + inner * kSize + first;
          load_run<4>(block[i], right.value + at);
        }
        AM_UNROLL for (int k = 0; k < 4; k += 2) {
          float terms[4][2];
          AM_UNROLL for (int i = 0; i < 8; ++i)
            terms[i / 2][i % 2] = TRANSPOSED ? block[i / 2][k + i % 2] : block[k + i % 2][i / 2];
          add_step(found, left + half + k, pitch, terms);
        }
      }
      AM_UNROLL for (int i = 0; i < 16; ++i)
        sums[i / 8 * kColumns + first / 4 + i % 8] += found[i % 4][i / 4];
    }
  }

  // The left factor's first part is rounded, so that the product left out has no sign of its own.
  static AM_DEVICE void add_step(float (*found)[4], const float* left, int pitch,
                                 const float (*right)[2]) {
    u32 high[4], low[4];
    AM_UNROLL for (int i = 0; i < 4; ++i) {
      const float value = left[i % 2 * pitch + i / 2];
      high[i] = bit_cast<u32>(value) + 0x1000, low[i] = rest(value, high[i]);
    }
    AM_UNROLL for (int product = 0; product < 3; ++product) {
      AM_UNROLL for (int j = 0; j < 4; ++j) {
        u32 terms[2];
        AM_UNROLL for (int k = 0; k < 2; ++k) {
          terms[k] = bit_cast<u32>(right[j][k]);
          if (product == 2) terms[k] = rest(right[j][k], terms[k]);
        }
        matrix::instruction::mma_tf32(found[j], product == 1 ? low : high, terms[0], terms[1]);
      }
    }
  }
};

}  // namespace am::ssd

#endif
