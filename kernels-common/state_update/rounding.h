// Stochastic rounding to float16. src/ops/state_update/rounding.rs is its twin.
#pragma once

#include "primitives.h"

namespace am::state_update {

// A bijection in which every input bit reaches every output bit.
AM_DEVICE u32 scramble(u32 bits) {
  bits = (bits ^ (bits >> 16)) * 0x85ebca6bu;
  bits = (bits ^ (bits >> 13)) * 0xc2b2ae35u;
  return bits ^ (bits >> 16);
}

// Where the noise of one row of the state starts; its column `n` takes `scramble(key + n)`.
AM_DEVICE u32 noise_key(u32 seed, u32 token, u32 row) {
  return scramble(scramble(scramble(seed) + token) + row);
}

// One of the two float16 neighbours of `value`, with `value` as the mean over uniform `noise`.
AM_DEVICE float round_stochastically(float value, u32 noise) {
  constexpr float kLeastNormal = 0x1p-14f, kLargest = 65504.0f;
  constexpr u32 kDropped = (1u << 13) - 1, kSign = 1u << 31;
  const float size = abs(value);
  // Subnormals are spaced like the first normal binade, so they are rounded there.
  const float lift = size < kLeastNormal ? kLeastNormal : 0.0f;
  const u32 cut = (bit_cast<u32>(size + lift) + (noise & kDropped)) & ~kDropped;
  const u32 rounded = bit_cast<u32>(bit_cast<float>(cut) - lift) | (bit_cast<u32>(value) & kSign);
  return size < kLargest ? bit_cast<float>(rounded) : value;
}

}  // namespace am::state_update
