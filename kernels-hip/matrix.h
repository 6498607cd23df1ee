// AMD's matrix instructions. Defines AM_MATRIX_UNITS where there are any.
#pragma once

#if defined(__gfx908__) || defined(__gfx90a__) || defined(__gfx942__) || defined(__gfx950__) || \
    defined(__GFX11__) || defined(__GFX12__)
#define AM_MATRIX_UNITS

#include "view.h"

namespace am::matrix::instruction {

template <class T, int COUNT>
using Vector = T __attribute__((ext_vector_type(COUNT)));

template <class T, int WORDS>
AM_DEVICE Vector<T, 2 * WORDS> operand(const u32* words) {
  Vector<u32, WORDS> joined;
  AM_UNROLL for (int i = 0; i < WORDS; ++i) joined[i] = words[i];
  return bit_cast<Vector<T, 2 * WORDS>>(joined);
}

#if defined(__GFX11__)
constexpr bool kWholeRows = true;
#else
constexpr bool kWholeRows = false;
#endif

using Sums = Vector<float, 16 * 16 / kWave>;

AM_DEVICE Sums multiply_f16(Sums d, const u32* a, const u32* b) {
  using Half = _Float16;
#if defined(__GFX12__)
  return __builtin_amdgcn_wmma_f32_16x16x16_f16_w32_gfx12(operand<Half, 4>(a), operand<Half, 4>(b), d);
#elif defined(__GFX11__)
  return __builtin_amdgcn_wmma_f32_16x16x16_f16_w32(operand<Half, 8>(a), operand<Half, 8>(b), d);
#else
  return __builtin_amdgcn_mfma_f32_16x16x16f16(operand<Half, 2>(a), operand<Half, 2>(b), d, 0, 0, 0);
#endif
}

AM_DEVICE Sums multiply_bf16(Sums d, const u32* a, const u32* b) {
  using Bits = short;
#if defined(__GFX12__)
  return __builtin_amdgcn_wmma_f32_16x16x16_bf16_w32_gfx12(operand<Bits, 4>(a), operand<Bits, 4>(b), d);
#elif defined(__GFX11__)
  return __builtin_amdgcn_wmma_f32_16x16x16_bf16_w32(operand<Bits, 8>(a), operand<Bits, 8>(b), d);
#elif defined(__gfx908__)
  // Its instruction is half as deep. The terms of a sum may be taken in any order.
  AM_UNROLL for (int i = 0; i < 2; ++i) {
    d = __builtin_amdgcn_mfma_f32_16x16x8bf16(
        operand<Bits, 1>(a + i), operand<Bits, 1>(b + i), d, 0, 0, 0);
  }
  return d;
#else
  return __builtin_amdgcn_mfma_f32_16x16x16bf16_1k(
      operand<Bits, 2>(a), operand<Bits, 2>(b), d, 0, 0, 0);
#endif
}

// D += A B for 16 x 16 matrices. A lane holds part of a row of A, and of a column of B and of D.
template <int DTYPE>
AM_DEVICE void multiply(float* sums, const u32* a, const u32* b) {
  Sums d;
  AM_UNROLL for (int i = 0; i < 16 * 16 / kWave; ++i) d[i] = sums[i];
  d = DTYPE == kBF16 ? multiply_bf16(d, a, b) : multiply_f16(d, a, b);
  AM_UNROLL for (int i = 0; i < 16 * 16 / kWave; ++i) sums[i] = d[i];
}

// Pins a block's product here. Otherwise every block of a product is loaded before the first is
// multiplied, which spills.
AM_DEVICE void end_block(float* sums) {
  if constexpr (kWave == 32) asm volatile("" : "+v"(sums[0]));
  __builtin_amdgcn_sched_barrier(0);
}

}  // namespace am::matrix::instruction

#include "matrix/rows.h"
#include "matrix/strips.h"

#endif
