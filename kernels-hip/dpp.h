// Data-parallel primitives (DPP), gfx8 and later: a vector instruction takes its operand from
// another lane of the same row of 16, with no trip through the LDS hardware.
#pragma once

namespace am::lanes {

constexpr int kRow = 16;

constexpr int row_from_above(int delta) { return 0x100 + delta; }  // row_shl
constexpr int row_from_below(int delta) { return 0x110 + delta; }  // row_shr

// Lanes with no source read zero, which lets the compiler fold the move into its consumer.
template <int CONTROL>
AM_DEVICE u32 dpp(u32 value) {
  return u32(__builtin_amdgcn_update_dpp(0, i32(value), CONTROL, 0xf, 0xf, true));
}

// ds_bpermute takes a byte address and wraps it to the wave.
AM_DEVICE u32 read(u32 value, i32 lane) {
  return u32(__builtin_amdgcn_ds_bpermute(lane * 4, i32(value)));
}

AM_DEVICE i32 own_lane() { return thread_index() & (kWave - 1); }

}  // namespace am::lanes
