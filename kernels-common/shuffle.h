// Moving 32-bit values between the lanes of a wave, over a platform's `am::lanes` functions.
// Each platform's primitives.h includes this. Every lane of the wave must make the same call.
#pragma once

namespace am {

namespace detail {

constexpr bool is_shift(int delta, int width) {
  return 0 < delta && delta < kWave && 0 < width && width <= kWave && (width & (width - 1)) == 0;
}

}  // namespace detail

// The value held by `lane`, which is in [0, kWave) and may differ from lane to lane.
template <class T>
AM_DEVICE T shuffle(T value, i32 lane) {
  return bit_cast<T>(lanes::read(bit_cast<u32>(value), lane));
}

// The value held by lane ^ MASK.
template <int MASK, class T>
AM_DEVICE T shuffle_xor(T value) {
  static_assert(0 < MASK && MASK < kWave, "the partner lane must be in this wave");
  return bit_cast<T>(lanes::butterfly<MASK>(bit_cast<u32>(value)));
}

// One step of a sum over lanes that also deals out the COUNT sums: of lanes MASK apart, one is left
// with the lower half and the other with the upper, at the front of `values`. True for the upper.
template <int MASK, int COUNT>
AM_DEVICE bool add_halves(float* values) {
  const bool upper = thread_index() & MASK;
  AM_UNROLL for (int i = 0; i < COUNT / 2; ++i) {
    const float low = values[i], high = values[i + COUNT / 2];
    values[i] = (upper ? high : low) + shuffle_xor<MASK>(upper ? low : high);
  }
  return upper;
}

// The value held by lane - DELTA. Unspecified where that lane is outside the caller's aligned
// group of WIDTH lanes: select the result away, since multiplying it by zero may give NaN.
template <int DELTA, int WIDTH = kWave, class T>
AM_DEVICE T shuffle_up(T value) {
  static_assert(detail::is_shift(DELTA, WIDTH), "WIDTH must be a power of two within a wave");
  return bit_cast<T>(lanes::up<DELTA, WIDTH>(bit_cast<u32>(value)));
}

// The value held by lane + DELTA, with the same rule.
template <int DELTA, int WIDTH = kWave, class T>
AM_DEVICE T shuffle_down(T value) {
  static_assert(detail::is_shift(DELTA, WIDTH), "WIDTH must be a power of two within a wave");
  return bit_cast<T>(lanes::down<DELTA, WIDTH>(bit_cast<u32>(value)));
}

}  // namespace am
