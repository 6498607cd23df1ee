// NVIDIA's matrix instructions, from sm_80. Defines AM_MATRIX_UNITS where there are any.
#pragma once

#if __CUDA_ARCH__ >= 800
#define AM_MATRIX_UNITS

#include "async_copy.h"
#include "view.h"

namespace am::matrix::instruction {

#define AM_MMA(type)                                                                    \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type ".f32 {%0, %1, %2, %3}, "  \
      "{%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"                                   \
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])                                  \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))

template <int DTYPE>
AM_DEVICE void mma(float* d, const u32* a, u32 b0, u32 b1) {
  if constexpr (DTYPE == kBF16) {
    AM_MMA("bf16");
  } else {
    AM_MMA("f16");
  }
}
#undef AM_MMA

#define AM_LDMATRIX(suffix)                                                                  \
  asm volatile("ldmatrix.sync.aligned.m8n8.x4" suffix ".shared.b16 {%0, %1, %2, %3}, [%4];"  \
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])              \
               : "r"(shared_address(row))                                                    \
               : "memory")

// Four 8 x 8 matrices. Lane 8m + r names row r of matrix m.
template <bool TRANSPOSED>
AM_DEVICE void load_matrices(u32* words, const u16* row) {
  if constexpr (TRANSPOSED) {
    AM_LDMATRIX(".trans");
  } else {
    AM_LDMATRIX("");
  }
}
#undef AM_LDMATRIX

constexpr bool kStoresMatrices = __CUDA_ARCH__ >= 900;

#define AM_STMATRIX(suffix)                                                                   \
  asm volatile("stmatrix.sync.aligned.m8n8.x4" suffix ".shared.b16 [%0], {%1, %2, %3, %4};"   \
               :                                                                              \
               : "r"(shared_address(row)), "r"(words[0]), "r"(words[1]), "r"(words[2]),       \
                 "r"(words[3])                                                                \
               : "memory")

template <bool TRANSPOSED>
AM_DEVICE void store_matrices(u16* row, const u32* words) {
  if constexpr (TRANSPOSED) {
    AM_STMATRIX(".trans");
  } else {
    AM_STMATRIX("");
  }
}
#undef AM_STMATRIX

AM_DEVICE void end_block(float*) {}

}  // namespace am::matrix::instruction

#include "matrix/quads.h"

#if defined(__CUDA_ARCH_FEAT_SM90_ALL)
#include "strips_hopper.h"
#else
#include "matrix/strips.h"
#endif

#endif
