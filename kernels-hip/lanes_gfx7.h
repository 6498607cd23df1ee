// Cross-lane moves for gfx7 (GCN 2), which has neither DPP nor ds_bpermute: ds_swizzle for
// butterflies within 32 lanes, and a word of LDS per thread for the rest. That is 4 KiB of static
// LDS in the kernels that use it, so plans for gfx7 have 60 KiB.
#pragma once

namespace am::lanes {

constexpr int kMaxThreads = 1024;

// Only the wrapped lane number matters, so `lane` may also be a thread index.
AM_DEVICE u32 read(u32 value, i32 lane) {
  static __attribute__((shared)) u32 words[kMaxThreads];
  words[thread_index()] = value;
  wave_barrier();
  const u32 result = words[(thread_index() & -kWave) | (lane & (kWave - 1))];
  wave_barrier();
  return result;
}

template <int MASK>
AM_DEVICE u32 butterfly(u32 value) {
  if constexpr (MASK < 32) {
    return u32(__builtin_amdgcn_ds_swizzle(i32(value), MASK << 10 | 0x1f));
  } else {
    return read(value, thread_index() ^ MASK);
  }
}

template <int DELTA, int WIDTH>
AM_DEVICE u32 up(u32 value) {
  return read(value, thread_index() - DELTA);
}

template <int DELTA, int WIDTH>
AM_DEVICE u32 down(u32 value) {
  return read(value, thread_index() + DELTA);
}

}  // namespace am::lanes
