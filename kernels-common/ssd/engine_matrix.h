// The chunk scan's arithmetic on matrix units. engine.h describes the interface.
//
// Inputs of 16 bits are exact operands. A computed value is the sum of two 16-bit parts, so that
// a product rounds far less than its result will. A fine engine splits its inputs too: three parts
// of bfloat16 hold float32 exactly, and two hold it to 3e-6.
#pragma once

#include "matrix.h"
#include "shared_run.h"

#if defined(AM_MATRIX_UNITS)

namespace am::ssd {

// PART is the dtype that is multiplied, and an input has INPUT_PARTS of it.
template <int PART, int INPUT_PARTS = 1>
struct MatrixEngine {
  static constexpr int kSize = matrix::kTileSize;
  static constexpr int kThreads = matrix::kBlocks * kWave;
  static constexpr int kValues = matrix::kBlocks * matrix::kBlockValues;
  static constexpr int kRows = matrix::kLaneRows, kRowsApart = 8;
  // Rows this far apart have their runs in the same order.
  static constexpr int kSwizzledRows = 8;
  // A lane's columns, and the lanes that have the same ones: those this far apart, up to that far.
  static constexpr int kColumns = kValues / kRows;
  static constexpr int kRowLanesFrom = kRows == 2 ? 4 : 1, kRowLanesTo = kRows == 2 ? 32 : 16;
  static constexpr bool kFine = INPUT_PARTS > 1, kSplitsCopies = kFine;
  // The units cut their sums where they should round, which a long run of them would show.
  static constexpr bool kDrifts = kFine;
  // The bytes of a row of one plane, and the dtype for which a tile has room as it is.
  static constexpr int kRowBytes = 2 * kSize, kCopied = kFine ? kF32 : PART;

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
  // serves where the parts have digits to spare.
  template <int PARTS>
  static AM_DEVICE void split_pair(u32* words, int pitch, float lo, float hi) {
    constexpr bool kCuts = PART == kBF16 && (PARTS > INPUT_PARTS || PARTS == 3);
    AM_UNROLL for (int part = 0; part < PARTS; ++part) {
      const u32 word = kCuts          ? upper_halves(bit_cast<u32>(lo), bit_cast<u32>(hi))
                       : PART == kF16 ? pack_f16(lo, hi)
                                      : pack_bf16(lo, hi);
      words[part * pitch] = word;
      lo -= kCuts ? bit_cast<float>(bit_cast<u32>(lo) & 0xffff0000u) : half_of(word, 0);
      hi -= kCuts ? bit_cast<float>(bit_cast<u32>(hi) & 0xffff0000u) : half_of(word, 1);
    }
  }

  template <int PARTS>
  struct Planes {
    matrix::Tile plane[PARTS];

    // Where 16 bytes of a row are copied. A row of floats waits in two planes. Runs that are not
    // neighbours there would be copied one by one.
    AM_DEVICE void* run(int row, u32 index) {
      return kFine ? plane[index / 8].at(row, 8 * (index % 8 ^ index / 8))
                   : plane[0].at(row, 8 * index);
    }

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
      u32 words[PARTS * 4];
      AM_UNROLL for (int i = 0; i < 4; ++i) {
        split_pair<PARTS>(words + i, 4, values[2 * i], values[2 * i + 1]);
      }
      AM_UNROLL for (int part = 0; part < PARTS; ++part) {
        store_shared_four(reinterpret_cast<u32*>(plane[part].at(row, column)), words + 4 * part);
      }
    }

    // Takes the thread's values, a block at a time.
    template <bool TRANSPOSED = false>
    AM_DEVICE void put(const float* values) {
      AM_UNROLL for (int block = 0; block < matrix::kBlocks; ++block) {
        u32 words[PARTS * matrix::kBlockWords];
        AM_UNROLL for (int i = 0; i < matrix::kBlockWords; ++i, values += 2)
          split_pair<PARTS>(words + i, matrix::kBlockWords, values[0], values[1]);
        AM_UNROLL for (int part = 0; part < PARTS; ++part) {
          const int along = block * matrix::kBlockSize;
          matrix::write_block<TRANSPOSED>(plane[part], TRANSPOSED ? along : first_row(),
                                          TRANSPOSED ? first_row() : along,
                                          words + part * matrix::kBlockWords);
        }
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
  };

  using Tile = Planes<INPUT_PARTS>;
  using WideTile = Planes<kFine ? INPUT_PARTS : 2>;
  using Operand = Parts<INPUT_PARTS>;
  using WideOperand = Parts<kFine ? INPUT_PARTS : 2>;

  // Calls `visit(i, j, is_first)` for the parts whose product counts, the smallest first.
  template <class Visit>
  static AM_DEVICE void each_pair_of_parts(Visit visit) {
    AM_UNROLL for (int order = INPUT_PARTS - 1; order >= 0; --order) {
      AM_UNROLL for (int i = 0; i <= order; ++i) visit(i, order - i, order - i == INPUT_PARTS - 1);
    }
  }

  template <bool TRANSPOSED, int LEFT, int RIGHT>
  static AM_DEVICE void multiply(float* sums, bool overwrite, const Parts<LEFT>& left,
                                 const Planes<RIGHT>& right) {
    if constexpr (kFine) {
      each_pair_of_parts([&](int i, int j, bool is_first) {
        matrix::multiply_strip<PART, TRANSPOSED, 1>(sums, overwrite && is_first,
                                                    left.words + i * left.kWords, right.plane[j]);
      });
    } else {
      AM_UNROLL for (int i = 0; i < RIGHT; ++i) {
        matrix::multiply_strip<PART, TRANSPOSED, LEFT>(sums, overwrite && i == 0, left.words,
                                                       right.plane[i]);
      }
    }
  }

  template <bool TRANSPOSED>
  static AM_DEVICE void multiply(float* sums, bool overwrite, const Tile& left, const Tile& right) {
    each_pair_of_parts([&](int i, int j, bool is_first) {
      matrix::multiply_tiles<PART, TRANSPOSED>(sums, overwrite && is_first, left.plane[i],
                                               first_row(), right.plane[j]);
    });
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
using Halves = MatrixEngine<kBF16, 2>;
using Thirds = MatrixEngine<kBF16, 3>;

}  // namespace am::ssd

#endif
