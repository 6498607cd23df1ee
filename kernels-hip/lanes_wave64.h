// Cross-lane moves for gfx8 and gfx9 (GCN 3 to 5, CDNA): DPP where it has the pattern,
// ds_swizzle within 32 lanes, ds_bpermute for the rest.
#pragma once

#include "dpp.h"

namespace am::lanes {

constexpr int kRowRotate8 = 0x128;
constexpr int kWaveFromAbove = 0x130;  // wave_shl:1
constexpr int kWaveFromBelow = 0x138;  // wave_shr:1

template <int MASK>
AM_DEVICE u32 butterfly(u32 value) {
  if constexpr (MASK < 4) {
    constexpr int kQuadPermute = MASK | (1 ^ MASK) << 2 | (2 ^ MASK) << 4 | (3 ^ MASK) << 6;
    return dpp<kQuadPermute>(value);
  } else if constexpr (MASK == 8) {
    return dpp<kRowRotate8>(value);
  } else if constexpr (MASK < 32) {
    return u32(__builtin_amdgcn_ds_swizzle(i32(value), MASK << 10 | 0x1f));
  } else {
    return read(value, own_lane() ^ MASK);
  }
}

template <int DELTA, int WIDTH>
AM_DEVICE u32 up(u32 value) {
  if constexpr (WIDTH <= kRow && DELTA < kRow) {
    return dpp<row_from_below(DELTA)>(value);
  } else if constexpr (DELTA == 1) {
    return dpp<kWaveFromBelow>(value);
  } else {
    return read(value, (own_lane() - DELTA) & (kWave - 1));
  }
}

template <int DELTA, int WIDTH>
AM_DEVICE u32 down(u32 value) {
  if constexpr (WIDTH <= kRow && DELTA < kRow) {
    return dpp<row_from_above(DELTA)>(value);
  } else if constexpr (DELTA == 1) {
    return dpp<kWaveFromAbove>(value);
  } else {
    return read(value, (own_lane() + DELTA) & (kWave - 1));
  }
}

}  // namespace am::lanes
