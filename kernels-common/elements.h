// Asking for scattered elements or for a run of eight, and converting them once they have come.
#pragma once

#include "view.h"

namespace am {

// The bits `i` below `count` for which `first + i * by` is in [lo, hi). `by` is 1 << shift.
AM_DEVICE u32 bits_within(i32 first, i32 shift, i32 count, i32 lo, i32 hi) {
  const auto below = [&](i32 bound) {
    return (1u << min(max((bound - first + (1 << shift) - 1) >> shift, 0), count)) - 1;
  };
  return below(hi) & ~below(lo);
}

// Asks for the elements `offset + i * stride` whose bit is set. The others stay as they are.
template <int COUNT, int N>
AM_DEVICE void fetch_elements(u32* words, const View<N>& view, i64 offset, i64 stride, u32 wanted) {
  if (view.dtype == kF32) {
    const u32* from = view.template as<u32>() + offset;
    AM_UNROLL for (int i = 0; i < COUNT; ++i, from += stride) {
      if (wanted >> i & 1) words[i] = *from;
    }
  } else {
    const u16* from = view.template as<u16>() + offset;
    AM_UNROLL for (int i = 0; i < COUNT; ++i, from += stride) {
      if (wanted >> i & 1) words[i] = *from;
    }
  }
}

template <int COUNT>
AM_DEVICE void widen_elements(float* to, i32 dtype, const u32* words) {
  if (dtype == kF16) {
    AM_UNROLL for (int i = 0; i < COUNT; ++i) to[i] = f16_to_float(u16(words[i]));
  } else {
    const i32 shift = dtype == kBF16 ? 16 : 0;
    AM_UNROLL for (int i = 0; i < COUNT; ++i) to[i] = bit_cast<float>(words[i] << shift);
  }
}

// One element of a vector, or zero if there is no vector. Nothing waits for it before `value`.
struct Own {
  const View<1>& view;
  u32 bits = 0;

  AM_DEVICE Own(const View<1>& view, i32 index) : view(view) {
    fetch_elements<1>(&bits, view, view.offset(index), 0, view.present());
  }

  AM_DEVICE float value() const {
    float wide;
    widen_elements<1>(&wide, view.dtype, &bits);
    return wide;
  }
};

// Asks for 8 elements from a 16-byte boundary.
template <int N>
AM_DEVICE void fetch_run(u32* words, const View<N>& view, i64 offset) {
  const u32* from = reinterpret_cast<const u32*>(view.address(offset));
  load_run<4>(words, from);
  if (view.dtype == kF32) load_run<4>(words + 4, from + 4);
}

AM_DEVICE void widen_run(float* to, i32 dtype, const u32* words) {
  if (dtype != kF32) return unpack_halves<8>(dtype, to, words);
  AM_UNROLL for (int i = 0; i < 8; ++i) to[i] = bit_cast<float>(words[i]);
}

}  // namespace am
