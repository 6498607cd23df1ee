// The matrix instructions for the simulator, from the layouts in the vendors' manuals. The fragment
// code above them is the one that ships. Hopper's wgmma is not modelled: sm_90 runs mma here.
#pragma once

#if !defined(AM_SIM_MATRIX_NONE)
#define AM_MATRIX_UNITS

#include "view.h"

namespace am::matrix::instruction {

// One lane's share of both operands.
template <int A, int B>
struct Operands {
  float a[A], b[B];
};

template <int DTYPE, int A, int B>
AM_SIM_UNCHECKED Operands<A, B> widened(const u32* a, const u32* b) {
  Operands<A, B> own;
  for (int i = 0; i < A + B; ++i) {
    const u32 bits = (i < A ? a[i / 2] : b[(i - A) / 2]) >> i % 2 * 16 & 0xffff;
    const float value = DTYPE == kBF16 ? __builtin_bit_cast(float, bits << 16)
                                       : float(__builtin_bit_cast(_Float16, u16(bits)));
    (i < A ? own.a[i] : own.b[i - A]) = value;
  }
  return own;
}

#define AM_LANE(index) (*reinterpret_cast<const All*>(slots[index].bytes))

AM_DEVICE void end_block(float*) {}

#if defined(AM_SIM_MATRIX_MMA)

// PTX ISA, "Matrix Fragments for mma.m16n8k16 with floating point type".
AM_SIM_UNCHECKED void accumulate(float* d, const sim::Slot* slots, int lane) {
  using All = Operands<8, 4>;
  for (int c = 0; c < 4; ++c) {
    const int row = lane / 4 + c / 2 * 8, column = lane % 4 * 2 + c % 2;
    for (int k = 0; k < 16; ++k) {
      d[c] += AM_LANE(row % 8 * 4 + k % 8 / 2).a[k / 8 * 4 + row / 8 * 2 + k % 2] *
              AM_LANE(column * 4 + k % 8 / 2).b[k / 8 * 2 + k % 2];
    }
  }
}

template <int DTYPE>
AM_DEVICE void mma(float* d, const u32* a, u32 b0, u32 b1) {
  const u32 b[] = {b0, b1};
  accumulate(d, sim::gather(widened<DTYPE, 8, 4>(a, b)).slots, sim::lane());
}

template <bool TRANSPOSED>
AM_DEVICE void load_matrices(u32* words, const u16* row) {
  const auto rows = sim::gather(load_packed<8>(row));
  const int group = sim::lane() / 4, pair = sim::lane() % 4 * 2;
  for (int m = 0; m < 4; ++m) {
    const auto element = [&](int i) -> u32 {
      return TRANSPOSED ? rows[8 * m + pair + i][group] : rows[8 * m + group][pair + i];
    };
    words[m] = element(0) | element(1) << 16;
  }
}

constexpr bool kStoresMatrices = false;
template <bool TRANSPOSED>
void store_matrices(u16* row, const u32* words);

#else

#if defined(AM_SIM_MATRIX_WMMA11)
constexpr bool kWholeRows = true;
#else
constexpr bool kWholeRows = false;
#endif
constexpr int kSums = 16 * 16 / kWave, kDepth = kWholeRows ? 16 : kSums;

// Where the CDNA and RDNA manuals put A[i][k] or B[k][i], and which row of D a register holds.
#if defined(AM_SIM_MATRIX_MFMA)
AM_DEVICE int holder(int i, int k, int) { return k / 4 * 16 + i; }
AM_DEVICE int position(int k) { return k % 4; }
AM_DEVICE int row_of(int lane, int c) { return lane / 16 * 4 + c; }
#elif defined(AM_SIM_MATRIX_WMMA11)
// Both halves of the wave must hold the same operands, so take some terms from each.
AM_DEVICE int holder(int i, int k, int operand) { return (k >> operand) % 2 * 16 + i; }
AM_DEVICE int position(int k) { return k; }
AM_DEVICE int row_of(int lane, int c) { return 2 * c + lane / 16; }
#else
AM_DEVICE int holder(int i, int k, int) { return k / 4 % 2 * 16 + i; }
AM_DEVICE int position(int k) { return k / 8 * 4 + k % 4; }
AM_DEVICE int row_of(int lane, int c) { return lane / 16 * 8 + c; }
#endif

AM_SIM_UNCHECKED void accumulate(float* d, const sim::Slot* slots, int lane) {
  using All = Operands<kDepth, kDepth>;
  for (int c = 0; c < kSums; ++c) {
    for (int k = 0; k < 16; ++k) {
      d[c] += AM_LANE(holder(row_of(lane, c), k, 0)).a[position(k)] *
              AM_LANE(holder(lane % 16, k, 1)).b[position(k)];
    }
  }
}

template <int DTYPE>
AM_DEVICE void multiply(float* d, const u32* a, const u32* b) {
  accumulate(d, sim::gather(widened<DTYPE, kDepth, kDepth>(a, b)).slots, sim::lane());
}

#endif
#undef AM_LANE

}  // namespace am::matrix::instruction

#if defined(AM_SIM_MATRIX_MMA)
#include "matrix/quads.h"
#else
#include "matrix/rows.h"
#endif
#include "matrix/strips.h"

#endif
