// The chunk scan's arithmetic in plain float32, for any dtype. engine.h describes the interface.
//
// Tiles are 32 x 32. Eight lanes share a few rows, four neighbouring columns each, and pass the
// left factor round by shuffles.
#pragma once

#include "math.h"
#include "view.h"

namespace am::ssd {

struct Fma {
  static constexpr int kSize = 32, kRowLanes = 8;
  static constexpr int kThreads = kSize / 16 * kWave;
  static constexpr int kRows = 16 * kRowLanes / kWave, kRowsApart = 1, kColumns = kSize / kRowLanes;
  static constexpr int kValues = kColumns * kRows;
  static constexpr int kSwizzledRows = 32;
  static constexpr int kRowLanesFrom = kRowLanes, kRowLanesTo = kWave;
  static constexpr bool kFine = true, kSplitsCopies = false, kDrifts = false;
  static constexpr int kRowBytes = 4 * kSize, kCopied = kF32;

  static constexpr int slot(u32 i) { return i / kColumns; }
  static AM_DEVICE int first_row() { return u32(thread_index()) % kThreads / kWave * 16; }
  static AM_DEVICE int row(int slot) {
    return u32(thread_index()) % kThreads / kRowLanes * kRows + slot;
  }
  static constexpr int column_slot(u32 i) { return i % kColumns; }
  static constexpr int column_step(u32 i) { return i % kColumns; }
  static AM_DEVICE int column(u32 i) {
    return u32(thread_index()) % kRowLanes * kColumns + column_step(i);
  }
  static constexpr int value_at(u32 row, u32 column) { return kColumns * row + column; }
  static AM_DEVICE float row_sum(float value) { return wave_sum<kRowLanes>(value); }

  // Runs of four are permuted within a row, so that those four rows apart lie in different banks.
  struct alignas(16) Tile {
    float value[kSize * kSize];

    static AM_DEVICE int index(int row, int column) { return row * kSize + (column ^ (row & 28)); }
    AM_DEVICE void* run(int row, int which) { return value + index(row, 4 * which); }

    AM_DEVICE void put_eight(int row, int column, const float* values) {
      store_run<4>(value + index(row, column), values);
      store_run<4>(value + index(row, column + 4), values + 4);
    }

    AM_DEVICE void get_eight(int row, int column, float* values) const {
      load_run<4>(values, value + index(row, column));
      load_run<4>(values + 4, value + index(row, column + 4));
    }

    template <bool TRANSPOSED = false>
    AM_DEVICE void put(const float* values) {
      AM_UNROLL for (int i = 0; i < kValues; i += TRANSPOSED ? 1 : 4) {
        if constexpr (TRANSPOSED) {
          value[index(column(i), row(slot(i)))] = values[i];
        } else {
          store_run<4>(value + index(row(slot(i)), column(i)), values + i);
        }
      }
    }
  };

  struct Operand {
    float value[kValues];

    AM_DEVICE float operator[](int i) const { return value[i]; }

    AM_DEVICE void set(const float* values) {
      AM_UNROLL for (int i = 0; i < kValues; ++i) value[i] = values[i];
    }

    template <bool TRANSPOSED = false>
    AM_DEVICE void read(const Tile& tile) {
      AM_UNROLL for (int i = 0; i < kValues; i += TRANSPOSED ? 1 : 4) {
        if constexpr (TRANSPOSED) {
          value[i] = tile.value[Tile::index(column(i), row(slot(i)))];
        } else {
          load_run<4>(value + i, tile.value + Tile::index(row(slot(i)), column(i)));
        }
      }
    }
  };

  using WideTile = Tile;
  using WideOperand = Operand;

  static AM_DEVICE void begin() {}
  static AM_DEVICE void end() {}
  template <int PENDING>
  static AM_DEVICE void await() {}
  static AM_DEVICE void receive(float*) {}
  static AM_DEVICE void publish() {}

  template <bool TRANSPOSED>
  static AM_DEVICE void multiply(float* sums, bool overwrite, const Operand& left,
                                 const Tile& right) {
    const int first_lane = thread_index() & (kWave - kRowLanes);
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
