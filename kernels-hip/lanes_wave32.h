// Cross-lane moves for gfx10 to gfx12 (RDNA) in wave32: DPP within a row of 16, v_permlanex16
// between the two rows, ds_bpermute for the rest. RDNA has no whole-wave DPP shifts.
#pragma once

#include "dpp.h"

namespace am::lanes {

constexpr int row_xor(int mask) { return 0x160 + mask; }  // row_xmask

template <int MASK>
AM_DEVICE u32 butterfly(u32 value) {
  if constexpr (MASK < kRow) {
    return dpp<row_xor(MASK)>(value);
  } else {
    // One nibble per lane names its source in the other row.
    constexpr u32 kFlip = u32(MASK % kRow) * 0x11111111u;
    return __builtin_amdgcn_permlanex16(
        value, value, 0x76543210u ^ kFlip, 0xfedcba98u ^ kFlip, false, false);
  }
}

template <int DELTA, int WIDTH>
AM_DEVICE u32 up(u32 value) {
  if constexpr (WIDTH <= kRow && DELTA < kRow) {
    return dpp<row_from_below(DELTA)>(value);
  } else if constexpr (DELTA == kRow) {
    return butterfly<kRow>(value);
  } else {
    return read(value, (own_lane() - DELTA) & (kWave - 1));
  }
}

template <int DELTA, int WIDTH>
AM_DEVICE u32 down(u32 value) {
  if constexpr (WIDTH <= kRow && DELTA < kRow) {
    return dpp<row_from_above(DELTA)>(value);
  } else if constexpr (DELTA == kRow) {
    return butterfly<kRow>(value);
  } else {
    return read(value, (own_lane() + DELTA) & (kWave - 1));
  }
}

}  // namespace am::lanes
