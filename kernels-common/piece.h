// Loads in two halves. `Piece::fetch` only asks for the bits and `Piece::widen` converts them, so a
// kernel can have all its loads in flight before it waits for the first. The loads of view.h
// convert inside their branch on the dtype, which makes each wait for the one before.
#pragma once

#include "view.h"

namespace am {

// What an instance knows of a tensor's elements when it is compiled. It sizes the registers.
enum class Bits { k16, k32, kAny };

// COUNT neighbouring elements: 1, or 2, 4 or 8 from a multiple of their size, or of 16 bytes.
template <int COUNT, Bits BITS = Bits::kAny>
class Piece {
  static_assert(COUNT == 1 || COUNT % 2 == 0, "16-bit elements are converted in pairs");

 public:
  template <int N>
  AM_DEVICE void fetch(const View<N>& view, i64 offset) {
    fetch_at(view.dtype, view.data + offset * bytes(view.dtype));
  }

  // The same from an address, which spares a loop that advances it the scaling.
  AM_DEVICE void fetch_at(i32 dtype, const u8* address) {
    if (is_wide(dtype)) {
      if constexpr (BITS != Bits::k16) fetch_words<COUNT>(reinterpret_cast<const u32*>(address));
    } else if constexpr (COUNT == 1) {
      words[0] = *reinterpret_cast<const u16*>(address);
    } else {
      fetch_words<COUNT / 2>(reinterpret_cast<const u32*>(address));
    }
  }

  // The slow way: elements `stride` apart, of which only those in [from, until) exist.
  template <int N>
  AM_DEVICE void gather(const View<N>& view, i64 offset, i64 stride, i32 from, i32 until) {
    AM_UNROLL for (int i = 0; i < COUNT; ++i, offset += stride) {
      if (i < from || i >= until) continue;
      if (is_wide(view.dtype)) {
        if constexpr (BITS != Bits::k16) words[i] = view.template as<u32>()[offset];
      } else {
        words[i / 2] |= u32(view.template as<u16>()[offset]) << (i % 2 * 16);
      }
    }
  }

  template <int N>
  AM_DEVICE void widen(const View<N>& view, float* to) const {
    if (is_wide(view.dtype)) {
      if constexpr (BITS != Bits::k16) {
        AM_UNROLL for (int i = 0; i < COUNT; ++i) to[i] = bit_cast<float>(words[i]);
      }
    } else if constexpr (COUNT == 1) {
      to[0] = half_to_float(view.dtype, u16(words[0]));
    } else {
      unpack_halves<COUNT>(view.dtype, to, words);
    }
  }

  // The one element, or `absent` if there is no such tensor.
  template <int N>
  AM_DEVICE float value_or(const View<N>& view, float absent) const {
    static_assert(COUNT == 1, "one element only");
    float value;
    widen(view, &value);
    return view.present() ? value : absent;
  }

  template <int N>
  static AM_DEVICE void write(const View<N>& view, i64 offset, const float* from) {
    write_at(view.dtype, view.data + offset * bytes(view.dtype), from);
  }

  static AM_DEVICE void write_at(i32 dtype, u8* address, const float* from) {
    if (is_wide(dtype)) {
      constexpr int kAtOnce = min(COUNT, 4);
      AM_UNROLL for (int i = 0; i < COUNT; i += kAtOnce) {
        Packed<float, kAtOnce> packed;
        AM_UNROLL for (int j = 0; j < kAtOnce; ++j) packed[j] = from[i + j];
        store_packed(reinterpret_cast<float*>(address) + i, packed);
      }
    } else if constexpr (COUNT == 1) {
      *reinterpret_cast<u16*>(address) = u16(dtype == kBF16 ? pack_bf16(*from, *from) : pack_f16(*from, *from));
    } else {
      Packed<u32, COUNT / 2> packed;
      pack_halves<COUNT>(dtype, packed.value, from);
      store_packed(reinterpret_cast<u32*>(address), packed);
    }
  }

  // The counterpart of `gather`.
  template <int N>
  static AM_DEVICE void scatter(const View<N>& view, i64 offset, i64 stride, i32 from, i32 until,
                                const float* values) {
    u32 halves[COUNT / 2];
    pack_halves<COUNT>(view.dtype, halves, values);
    AM_UNROLL for (int i = 0; i < COUNT; ++i, offset += stride) {
      if (i < from || i >= until) continue;
      if (is_wide(view.dtype)) {
        view.template as<float>()[offset] = values[i];
      } else {
        view.template as<u16>()[offset] = u16(halves[i / 2] >> (i % 2 * 16));
      }
    }
  }

  template <int N>
  static AM_DEVICE void prefetch(const View<N>& view, i64 offset) {
    am::prefetch(view.data + offset * bytes(view.dtype));
  }

  static AM_DEVICE i32 bytes(i32 dtype) { return is_wide(dtype) ? 4 : 2; }

 private:
  static AM_DEVICE bool is_wide(i32 dtype) {
    return BITS == Bits::kAny ? dtype == kF32 : BITS == Bits::k32;
  }

  template <int WORDS>
  AM_DEVICE void fetch_words(const u32* address) {
    constexpr int kAtOnce = min(WORDS, 4);
    AM_UNROLL for (int i = 0; i < WORDS; i += kAtOnce) {
      const Packed<u32, kAtOnce> packed = load_packed<kAtOnce>(address + i);
      AM_UNROLL for (int j = 0; j < kAtOnce; ++j) words[i + j] = packed[j];
    }
  }

  u32 words[BITS == Bits::k16 ? (COUNT + 1) / 2 : COUNT] = {};
};

// The offset of `index` along the last axis, which is dense wherever pieces are longer than 1.
template <int COUNT, int N>
AM_DEVICE i64 along_last(const View<N>& view, u32 index) {
  return COUNT == 1 ? i64(index) * view.stride[N - 1] : i64(index);
}

// Sums each of COUNT values over aligned groups of `lanes` lanes, a power of two. Lanes less than
// FROM apart hold different sums, and are kept apart.
template <int COUNT, int FROM = 1, int UNTIL = kWave>
AM_DEVICE void sum_over_lanes(float* values, u32 lanes) {
  if constexpr (FROM < UNTIL) {
    AM_UNROLL for (int i = 0; i < COUNT; ++i) {
      const float other = shuffle_xor<FROM>(values[i]);
      if (FROM < lanes) values[i] += other;
    }
    sum_over_lanes<COUNT, 2 * FROM, UNTIL>(values, lanes);
  }
}

}  // namespace am
