// Scalar types and the helpers that are the same on every platform.
// Each platform's primitives.h includes this after defining AM_DEVICE and bit_cast.
#pragma once

namespace am {

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;
using i32 = int;
using i64 = long long;

// For integers of one type. Each platform overloads these for float, as IEEE minNum and maxNum.
template <class T>
constexpr T min(T a, T b) {
  return b < a ? b : a;
}

template <class T>
constexpr T max(T a, T b) {
  return a < b ? b : a;
}

template <class T>
constexpr T abs(T x) {
  return x < 0 ? -x : x;
}

AM_DEVICE float bf16_to_float(u16 bits) { return bit_cast<float>(u32(bits) << 16); }

namespace detail {

// The one argument of every kernel. A grid too large for one launch is split into several, and
// `first_block` numbers the first block of each.
template <class Params>
struct KernelArgument {
  Params params;
  u32 first_block;
};

// Round to nearest even, for hardware with no bfloat16 conversion. The result is the upper half.
AM_DEVICE u32 round_to_bf16(float x) {
  const u32 bits = bit_cast<u32>(x);
  return x != x ? 0x7fff0000u : bits + 0x7fffu + ((bits >> 16) & 1);
}

AM_DEVICE u32 pack_bf16_in_software(float lo, float hi) {
  return (round_to_bf16(lo) >> 16) | (round_to_bf16(hi) & 0xffff0000u);
}

}  // namespace detail
}  // namespace am
