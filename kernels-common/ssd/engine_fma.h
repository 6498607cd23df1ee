// The chunk scan's arithmetic in plain float32, for any dtype. engine.h describes the interface.
//
// Tiles are 32 x 32. Eight lanes share a few rows, four neighbouring columns each, and pass the
// left factor round by shuffles.
#pragma once

#include "float_tiles.h"

namespace am::ssd {

struct Fma : FloatTiles<32, 8> {
  template <bool TRANSPOSED>
  static AM_DEVICE void multiply(float* sums, bool overwrite, const Operand& left,
                                 const Tile& right) {
    const int first_lane = thread_index() & (kWave - 8);
    accumulate<TRANSPOSED>(sums, overwrite, right, [&](float* terms, int slot, int inner) {
      AM_UNROLL for (int k = 0; k < 4; ++k) {
        terms[k] = shuffle(left[4 * slot + k], first_lane + inner / 4);
      }
    });
  }

  template <bool TRANSPOSED>
  static AM_DEVICE void multiply(float* sums, bool overwrite, const Tile& left, const Tile& right) {
    accumulate<TRANSPOSED>(sums, overwrite, right, [&](float* terms, int slot, int inner) {
      load_run<4>(terms, left.value + Tile::index(row(slot), inner));
    });
  }

 private:
  template <bool TRANSPOSED, class ReadLeft>
  static AM_DEVICE void accumulate(float* sums, bool overwrite, const Tile& right,
                                   ReadLeft read_left) {
    AM_UNROLL for (int i = 0; i < kValues; ++i) sums[i] = overwrite ? 0.0f : sums[i];
    AM_NO_UNROLL for (int inner = 0; inner < kSize; inner += 4) {
      float block[4][4];
      AM_UNROLL for (int i = 0; i < 4; ++i) {
        const int at =
            TRANSPOSED ? Tile::index(column(i), inner) : Tile::index(inner + i, column(0));
        load_run<4>(block[i], right.value + at);
      }
      AM_UNROLL for (int slot = 0; slot < kRows; ++slot) {
        float terms[4];
        read_left(terms, slot, inner);
        AM_UNROLL for (int k = 0; k < 4; ++k) {
          AM_UNROLL for (int j = 0; j < 4; ++j) {
            const float other = TRANSPOSED ? block[j][k] : block[k][j];
            sums[4 * slot + j] = fma(terms[k], other, sums[4 * slot + j]);
          }
        }
      }
    }
  }
};

}  // namespace am::ssd
