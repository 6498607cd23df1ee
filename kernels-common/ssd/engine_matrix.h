// The chunk scan's arithmetic on matrix units. engine.h describes the interface.
//
// Inputs of 16 bits are exact operands. A computed value is the sum of two 16-bit parts, so that
// a product rounds far less than its result will.
#pragma once

#include "matrix.h"

#if defined(AM_MATRIX_UNITS)

namespace am::ssd {

// PART is the dtype that is multiplied.
template <int PART>
struct MatrixEngine {
  static constexpr int kSize = matrix::kTileSize;
  static constexpr int kThreads = matrix::kBlocks * kWave;
  static constexpr int kValues = matrix::kBlocks * matrix::kBlockValues;
  static constexpr int kRows = matrix::kLaneRows;
  // Rows this far apart have their runs in the same order.
  static constexpr int kSwizzledRows = 8;
  // A lane's columns, and the lanes that have the same ones: those this far apart, up to that far.
  static constexpr int kColumns = kValues / kRows;
  static constexpr int kRowLanesFrom = kRows == 2 ? 4 : 1, kRowLanesTo = kRows == 2 ? 32 : 16;
  static constexpr bool kFine = false;
  // The dtype that can be copied into a tile as it is.
  static constexpr int kCopied = PART;

  static constexpr int slot(u32 i) { return matrix::row_slot(i % matrix::kBlockValues); }
  static AM_DEVICE int first_row() {
    return u32(kRows == 1 ? afresh(thread_index()) : thread_index()) % kThreads / kWave * 16;
  }
  static AM_DEVICE int row(int slot) { return first_row() + matrix::lane_row(slot); }
  static constexpr int column_step(u32 i) {
    return i / matrix::kBlockValues * matrix::kBlockSize +
           matrix::column_step(i % matrix::kBlockValues);
  }
  static AM_DEVICE int column(u32 i) { return matrix::lane_column() + column_step(i); }
  static constexpr int column_slot(u32 i) { return kRows == 2 ? i / 4 * 2 + i % 2 : i; }
  static constexpr int value_at(u32 row, u32 column) {
    return kRows == 2 ? column / 2 * 4 + 2 * row + column % 2 : column;
  }
  static AM_DEVICE float row_sum(float value) { return matrix::row_sum(value); }

  static AM_DEVICE float half_of(u32 word, int which) {
    if constexpr (PART == kF16) return f16_to_float(u16(word >> 16 * which));
    return bit_cast<float>(which ? word & 0xffff0000u : word << 16);
  }

  // Writes the parts of two values `pitch` words apart. Cutting is cheaper than rounding, and
  // loses nothing when another part follows.
  template <int PARTS>
  static AM_DEVICE void split_pair(u32* words, int pitch, float lo, float hi) {
    AM_UNROLL for (int part = 0; part < PARTS; ++part) {
      u32 word = upper_halves(bit_cast<u32>(lo), bit_cast<u32>(hi));
      if (PART == kF16) word = pack_f16(lo, hi);
      if (PART == kBF16 && PARTS == 1) word = pack_bf16(lo, hi);
      words[part * pitch] = word;
      lo -= PART == kF16 ? half_of(word, 0) : bit_cast<float>(bit_cast<u32>(lo) & 0xffff0000u);
      hi -= PART == kF16 ? half_of(word, 1) : bit_cast<float>(bit_cast<u32>(hi) & 0xffff0000u);
    }
  }

  template <int PARTS>
  struct Planes {
    matrix::Tile plane[PARTS];

    AM_DEVICE void* run(int row, int index) { return plane[0].at(row, 8 * index); }

    AM_DEVICE void get_eight(int row, int column, float* values) const {
      AM_UNROLL for (int part = 0; part < PARTS; ++part) {
        const auto run = load_packed<4>(reinterpret_cast<const u32*>(plane[part].at(row, column)));
        AM_UNROLL for (int i = 0; i < 8; ++i) {
          values[i] =
              part == 0 ? half_of(run[i / 2], i % 2) : values[i] + half_of(run[i / 2], i % 2);
        }
      }
    }

    AM_DEVICE void put_eight(int row, int column, const float* values) {
      Packed<u32, 4> runs[PARTS];
      u32 words[PARTS * 4];
      AM_UNROLL for (int i = 0; i < 4; ++i) {
        split_pair<PARTS>(words + i, 4, values[2 * i], values[2 * i + 1]);
      }
      AM_UNROLL for (int part = 0; part < PARTS; ++part) {
        AM_UNROLL for (int i = 0; i < 4; ++i) runs[part][i] = words[4 * part + i];
        store_packed(reinterpret_cast<u32*>(plane[part].at(row, column)), runs[part]);
      }
    }
  };

  template <int PARTS>
  struct Parts {
    static constexpr int kWords = kValues / 2;
    u32 words[PARTS * kWords];

    AM_DEVICE float operator[](int i) const {
      float sum = half_of(words[i / 2], i % 2);
      AM_UNROLL for (int part = 1; part < PARTS; ++part) {
        sum += half_of(words[part * kWords + i / 2], i % 2);
      }
      return sum;
    }

    AM_DEVICE void set(const float* values) {
      AM_UNROLL for (int i = 0; i < kWords; ++i) {
        split_pair<PARTS>(words + i, kWords, values[2 * i], values[2 * i + 1]);
      }
      matrix::settle<PARTS * kWords>(words);
    }

    template <bool TRANSPOSED = false>
    AM_DEVICE void read(const Planes<PARTS>& tile) {
      AM_UNROLL for (int i = 0; i < PARTS * matrix::kBlocks; ++i) {
        const int along = i % matrix::kBlocks * matrix::kBlockSize;
        matrix::read_block<TRANSPOSED>(
            words + i * matrix::kBlockWords, tile.plane[i / matrix::kBlocks],
            TRANSPOSED ? along : first_row(), TRANSPOSED ? first_row() : along);
      }
    }

    template <bool TRANSPOSED = false>
    AM_DEVICE void write(Planes<PARTS>& tile) const {
      AM_UNROLL for (int i = 0; i < PARTS * matrix::kBlocks; ++i) {
        const int along = i % matrix::kBlocks * matrix::kBlockSize;
        matrix::write_block<TRANSPOSED>(
            tile.plane[i / matrix::kBlocks], TRANSPOSED ? along : first_row(),
            TRANSPOSED ? first_row() : along, words + i * matrix::kBlockWords);
      }
    }
  };

  using Tile = Planes<1>;
  using WideTile = Planes<2>;
  using Operand = Parts<1>;
  using WideOperand = Parts<2>;

  template <bool TRANSPOSED, int LEFT, int RIGHT>
  static AM_DEVICE void multiply(float* sums, bool overwrite, const Parts<LEFT>& left,
                                 const Planes<RIGHT>& right) {
    AM_UNROLL for (int i = 0; i < RIGHT; ++i) {
      matrix::multiply_strip<PART, TRANSPOSED, LEFT>(sums, overwrite && i == 0, left.words,
                                                     right.plane[i]);
    }
  }

  template <bool TRANSPOSED>
  static AM_DEVICE void multiply(float* sums, bool overwrite, const Tile& left, const Tile& right) {
    matrix::multiply_tiles<PART, TRANSPOSED>(sums, overwrite, left.plane[0], first_row(),
                                             right.plane[0]);
  }

  static AM_DEVICE void begin() { matrix::begin_products(); }
  static AM_DEVICE void end() { matrix::end_products(); }
  template <int PENDING>
  static AM_DEVICE void await() {
    matrix::await_products<PENDING>();
  }
  static AM_DEVICE void receive(float* sums) { matrix::receive(sums); }
  static AM_DEVICE void publish() { matrix::publish_tiles(); }
};

using Bf16 = MatrixEngine<kBF16>;
using F16 = MatrixEngine<kF16>;

}  // namespace am::ssd

#endif
