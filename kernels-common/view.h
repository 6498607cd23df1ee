// Strided tensors with a run-time dtype, and loads and stores that convert to and from float32.
// A dtype is the same for a whole launch, so branching on it never diverges.
#pragma once

#include "primitives.h"

namespace am {

// The numbers of `DType` in src/tensor.rs.
enum DType : i32 { kF32 = 0, kF16 = 1, kBF16 = 2, kC64 = 3, kI32 = 4, kI64 = 5, kBool = 6 };

// The twin of `Array` in src/gpu/params.rs.
template <class T, int N>
struct Array {
  T value[N];

  AM_DEVICE const T& operator[](int i) const { return value[i]; }
};

// The twin of `View` in src/gpu/params.rs. Strides are in elements, and 0 on an axis of size 1.
template <int N>
struct View {
  u8* data;  // Null if the tensor is absent or empty.
  i64 stride[N];
  i32 dtype;
  u32 aligned;

  AM_DEVICE bool present() const { return data != nullptr; }

  // Whether runs along `axis` are dense and start on 16-byte boundaries.
  AM_DEVICE bool is_aligned_along(int axis) const { return (aligned >> axis) & 1; }

  // The element offset of the leading indices; those left out are 0.
  template <class... Index>
  AM_DEVICE i64 offset(Index... index) const {
    static_assert(sizeof...(Index) <= N, "too many indices");
    i64 sum = 0;
    int axis = 0;
    ((sum += i64(index) * stride[axis++]), ...);
    return sum;
  }

  template <class T>
  AM_DEVICE T* as() const { return reinterpret_cast<T*>(data); }

  // The address of an element of a float32, float16 or bfloat16 tensor.
  AM_DEVICE u8* address(i64 offset) const { return data + offset * (dtype == kF32 ? 4 : 2); }
};

// COUNT values moved by one instruction, from an address that is a multiple of their total size.
template <class T, int COUNT>
struct alignas(sizeof(T) * COUNT) Packed {
  T value[COUNT];

  AM_DEVICE T& operator[](int i) { return value[i]; }
  AM_DEVICE const T& operator[](int i) const { return value[i]; }
};

template <int COUNT, class T>
AM_DEVICE Packed<T, COUNT> load_packed(const T* address) {
  return *reinterpret_cast<const Packed<T, COUNT>*>(address);
}

template <int COUNT, class T>
AM_DEVICE void store_packed(T* address, const Packed<T, COUNT>& values) {
#if defined(__CUDA_ARCH__)
  // NVVM stores a struct member by member, and often fails to join those again. An integer stays whole.
  if constexpr (COUNT == 4 && sizeof(T) == 4) {
    using Whole = unsigned __int128;
    const auto pair = [&](int i) { return u64(bit_cast<u32>(values[i + 1])) << 32 | bit_cast<u32>(values[i]); };
    *reinterpret_cast<Whole*>(address) = Whole(pair(2)) << 64 | pair(0);
    return;
  }
#endif
  *reinterpret_cast<Packed<T, COUNT>*>(address) = values;
}

// Copies COUNT values, a whole number of 16-byte pieces, between registers and aligned memory.
template <int COUNT, class T>
AM_DEVICE void load_run(T* to, const T* address) {
  constexpr int kPiece = 16 / sizeof(T);
  static_assert(COUNT % kPiece == 0, "whole pieces only");
  AM_UNROLL for (int i = 0; i < COUNT; i += kPiece) {
    const Packed<T, kPiece> piece = load_packed<kPiece>(address + i);
    AM_UNROLL for (int j = 0; j < kPiece; ++j) to[i + j] = piece[j];
  }
}

template <int COUNT, class T>
AM_DEVICE void store_run(T* address, const T* from) {
  constexpr int kPiece = 16 / sizeof(T);
  static_assert(COUNT % kPiece == 0, "whole pieces only");
  AM_UNROLL for (int i = 0; i < COUNT; i += kPiece) {
    Packed<T, kPiece> piece;
    AM_UNROLL for (int j = 0; j < kPiece; ++j) piece[j] = from[i + j];
    store_packed(address + i, piece);
  }
}

AM_DEVICE float half_to_float(i32 dtype, u16 bits) {
  return dtype == kBF16 ? bf16_to_float(bits) : f16_to_float(bits);
}

// Converts COUNT 16-bit values, two to a word, with one branch for all.
template <int COUNT>
AM_DEVICE void unpack_halves(i32 dtype, float* to, const u32* words) {
  if (dtype == kBF16) {
    AM_UNROLL for (int i = 0; i < COUNT / 2; ++i) {
      to[2 * i] = bit_cast<float>(words[i] << 16);
      to[2 * i + 1] = bit_cast<float>(words[i] & 0xffff0000u);
    }
  } else {
    AM_UNROLL for (int i = 0; i < COUNT / 2; ++i) {
      to[2 * i] = f16_to_float(u16(words[i]));
      to[2 * i + 1] = f16_to_float(u16(words[i] >> 16));
    }
  }
}

template <int COUNT>
AM_DEVICE void pack_halves(i32 dtype, u32* words, const float* from) {
  if (dtype == kBF16) {
    AM_UNROLL for (int i = 0; i < COUNT / 2; ++i) words[i] = pack_bf16(from[2 * i], from[2 * i + 1]);
  } else {
    AM_UNROLL for (int i = 0; i < COUNT / 2; ++i) words[i] = pack_f16(from[2 * i], from[2 * i + 1]);
  }
}

template <int N>
AM_DEVICE float load(const View<N>& view, i64 offset) {
  if (view.dtype == kF32) return view.template as<float>()[offset];
  return half_to_float(view.dtype, view.template as<u16>()[offset]);
}

template <int N>
AM_DEVICE float load_or(const View<N>& view, i64 offset, float absent) {
  return view.present() ? load(view, offset) : absent;
}

template <int N>
AM_DEVICE void store(const View<N>& view, i64 offset, float value) {
  if (view.dtype == kF32) {
    view.template as<float>()[offset] = value;
  } else {
    const u32 bits = view.dtype == kBF16 ? pack_bf16(value, value) : pack_f16(value, value);
    view.template as<u16>()[offset] = u16(bits);
  }
}

// COUNT neighbouring elements, a multiple of 8, from a 16-byte boundary.
template <int COUNT, int N>
AM_DEVICE void load_aligned(float* to, const View<N>& view, i64 offset) {
  if (view.dtype == kF32) return load_run<COUNT>(to, view.template as<float>() + offset);
  u32 words[COUNT / 2];
  load_run<COUNT / 2>(words, reinterpret_cast<const u32*>(view.template as<u16>() + offset));
  unpack_halves<COUNT>(view.dtype, to, words);
}

template <int COUNT, int N>
AM_DEVICE void store_aligned(const View<N>& view, i64 offset, const float* from) {
  if (view.dtype == kF32) return store_run<COUNT>(view.template as<float>() + offset, from);
  u32 words[COUNT / 2];
  pack_halves<COUNT>(view.dtype, words, from);
  store_run<COUNT / 2>(reinterpret_cast<u32*>(view.template as<u16>() + offset), words);
}

// An element of an int32, int64 or bool tensor. It is the user's: bound it before use.
template <int N>
AM_DEVICE i64 load_index(const View<N>& view, i64 offset) {
  if (view.dtype == kI32) return view.template as<i32>()[offset];
  if (view.dtype == kI64) return view.template as<i64>()[offset];
  return view.data[offset];
}

// The same for an int32 or int64 that the launch before may yet write, so only a hint. It leaves no
// stale copy in the L1 cache.
template <int N>
AM_DEVICE i64 peek_index(const View<N>& view, i64 offset) {
  if (view.dtype == kI32) return view.template as<volatile i32>()[offset];
  return view.template as<volatile i64>()[offset];
}

}  // namespace am
