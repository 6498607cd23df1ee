// The products of matrix/strips.h as Hopper's wgmma, which four waves issue together and which
// reads its tiles in the background. Its registers are laid out as mma's.
#pragma once

#include "matrix/quads.h"

namespace am::matrix {

AM_DEVICE void begin_products() { asm volatile("wgmma.fence.sync.aligned;" : : : "memory"); }
AM_DEVICE void end_products() { asm volatile("wgmma.commit_group.sync.aligned;" : : : "memory"); }

template <int PENDING>
AM_DEVICE void await_products() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" : : "n"(PENDING) : "memory");
}

// Keeps the compiler from moving a use of the sums across the start or the end of a product.
AM_DEVICE void receive(float* sums) {
  AM_UNROLL for (int i = 0; i < kBlocks * kBlockValues; ++i) asm volatile("" : "+f"(sums[i]));
}

// Keeps the compiler from putting off a factor's last instructions until its product has begun.
template <int COUNT>
AM_DEVICE void settle(u32* words) {
  AM_UNROLL for (int i = 0; i < COUNT; ++i) asm volatile("" : "+r"(words[i]));
}

AM_DEVICE void publish_tiles() { asm volatile("fence.proxy.async.shared::cta;" : : : "memory"); }

// Teams of four waves trade registers, to have COUNT for each lane. A claim waits for the releases.
template <int COUNT>
AM_DEVICE void release_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" : : "n"(COUNT));
}

template <int COUNT>
AM_DEVICE void claim_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" : : "n"(COUNT));
}

// Describes 16 columns of a tile, or 16 rows, from block `inner`. Lengths are in 16-byte units.
template <bool COLUMNS>
AM_DEVICE u64 describe(const Tile& tile, int inner) {
  constexpr u32 kEightRows = 64, kSwizzle128 = 1u << 30;
  const u32 start = (shared_address(&tile) >> 4) + inner * (COLUMNS ? 2 : 2 * kEightRows);
  return u64(kSwizzle128 | kEightRows) << 32 | (start + (kEightRows << 16));
}

#define AM_SUMS4(use, i) use(sums[i]), use(sums[i + 1]), use(sums[i + 2]), use(sums[i + 3])
#define AM_WGMMA(type, use, operands, ...)                                                \
  asm volatile(                                                                           \
      "wgmma.mma_async.sync.aligned.m64n64k16.f32." type "." type                         \
      " {%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, "          \
      "%16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31}, " \
      operands                                                                            \
      : AM_SUMS4(use, 0), AM_SUMS4(use, 4), AM_SUMS4(use, 8), AM_SUMS4(use, 12),          \
        AM_SUMS4(use, 16), AM_SUMS4(use, 20), AM_SUMS4(use, 24), AM_SUMS4(use, 28)        \
      : __VA_ARGS__)
#define AM_WGMMA_OF_DTYPE(...)     \
  if constexpr (DTYPE == kBF16) {  \
    AM_WGMMA("bf16", __VA_ARGS__); \
  } else {                         \
    AM_WGMMA("f16", __VA_ARGS__);  \
  }
// Sums that start from zeroed registers make ptxas wait for every product still running.
#define AM_WGMMA_ONTO(overwrite, factors, options, ...)           \
  if (overwrite) {                                                \
    AM_WGMMA_OF_DTYPE("=f", factors ", 0, " options, __VA_ARGS__) \
  } else {                                                        \
    AM_WGMMA_OF_DTYPE("+f", factors ", 1, " options, __VA_ARGS__) \
  }

template <int DTYPE, bool TRANSPOSED, int PARTS>
AM_DEVICE void multiply_strip(float* sums, bool overwrite, const u32* left, const Tile& right) {
  AM_UNROLL for (int inner = 0; inner < kBlocks; ++inner) {
    AM_UNROLL for (int part = 0; part < PARTS; ++part) {
      const u32* a = left + (part * kBlocks + inner) * kBlockWords;
      AM_WGMMA_ONTO(overwrite && inner + part == 0, "{%32, %33, %34, %35}, %36", "1, 1, %37;",
                    "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]),
                    "l"(describe<TRANSPOSED>(right, inner)), "n"(int(!TRANSPOSED)))
    }
  }
}

template <int DTYPE, bool TRANSPOSED>
AM_DEVICE void multiply_tiles(float* sums, bool overwrite, const Tile& left, int,
                              const Tile& right) {
  AM_UNROLL for (int inner = 0; inner < kBlocks; ++inner) {
    AM_WGMMA_ONTO(overwrite && inner == 0, "%32, %33", "1, 1, 0, %34;",
                  "l"(describe<true>(left, inner)), "l"(describe<TRANSPOSED>(right, inner)),
                  "n"(int(!TRANSPOSED)))
  }
}

#undef AM_WGMMA_ONTO
#undef AM_WGMMA_OF_DTYPE
#undef AM_WGMMA
#undef AM_SUMS4

}  // namespace am::matrix
