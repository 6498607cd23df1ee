// What the engines with float32 operands share. engine.h describes the interface.
//
// ROW_LANES lanes share a few rows. In each 32 columns, a lane's are neighbours.
#pragma once

#include "math.h"
#include "view.h"

namespace am::ssd {

template <int SIZE, int ROW_LANES>
struct FloatTiles {
  static constexpr int kSize = SIZE;
  static constexpr int kThreads = SIZE / 16 * kWave;
  static constexpr int kRows = 16 * ROW_LANES / kWave;
  static constexpr int kColumns = SIZE / ROW_LANES, kNeighbours = 32 / ROW_LANES;
  static constexpr int kValues = kColumns * kRows;
  static constexpr int kSwizzledRows = 32;
  static constexpr int kRowLanesFrom = ROW_LANES, kRowLanesTo = kWave;
  static constexpr bool kFine = true;
  static constexpr int kCopied = kF32;

  static constexpr int slot(u32 i) { return i / kColumns; }
  static AM_DEVICE int first_row() { return u32(thread_index()) % kThreads / kWave * 16; }
  // Lanes that read together have rows four apart.
  static AM_DEVICE int row(int slot) {
    const u32 team = u32(thread_index()) % kThreads / ROW_LANES;
    if constexpr (ROW_LANES == 8) return team * kRows + slot;
    return first_row() + 8 * slot + team % 2 * 4 + team % 8 / 2;
  }
  static constexpr int column_slot(u32 i) { return i % kColumns; }
  static constexpr int column_step(u32 i) {
    return i % kColumns / kNeighbours * 32 + i % kNeighbours;
  }
  static AM_DEVICE int column(u32 i) {
    return u32(thread_index()) % ROW_LANES * kNeighbours + column_step(i);
  }
  static constexpr int value_at(u32 row, u32 column) { return kColumns * row + column; }
  static AM_DEVICE float row_sum(float value) { return wave_sum<ROW_LANES>(value); }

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

    template <bool TRANSPOSED = false>
    AM_DEVICE void write(Tile& tile) const {
      AM_UNROLL for (int i = 0; i < kValues; i += TRANSPOSED ? 1 : 4) {
        if constexpr (TRANSPOSED) {
          tile.value[Tile::index(column(i), row(slot(i)))] = value[i];
        } else {
          store_run<4>(tile.value + Tile::index(row(slot(i)), column(i)), value + i);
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
};

}  // namespace am::ssd
