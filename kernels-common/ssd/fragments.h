// Moves a tile of sums between registers and the last two axes of a tensor.
#pragma once

#include "elements.h"
#include "engine.h"

namespace am::ssd {

// Where a tile starts in a tensor, and how much of it exists.
struct Patch {
  i64 offset;
  i32 rows, columns;
};

// Whether the whole tile exists, in aligned float32. Values `2i` and `2i + 1` are then neighbours.
template <class E>
AM_DEVICE bool is_whole(const View<4>& view, const Patch& patch) {
  return view.dtype == kF32 && view.is_aligned_along(3) && patch.rows >= E::kSize &&
         patch.columns >= E::kSize;
}

template <class E>
AM_DEVICE float* whole_row(const View<4>& view, const Patch& patch, int slot) {
  return view.as<float>() + patch.offset + view.offset(0, 0, afresh(E::row(slot))) + E::column(0);
}

// Any other tile goes a quarter at a time. The values take turns in the first registers, which
// keeps this rare code short. `visit` gets those values, their offsets, and a bit for each that
// exists.
template <class E, class Visit>
AM_DEVICE void each_quarter(const View<4>& view, const Patch& patch, Sums<E>& sums, Visit visit) {
  constexpr u32 kEach = E::kValues / 4;
  AM_NO_UNROLL for (u32 first = 0; first < E::kValues; first += kEach) {
    float values[kEach];
    i64 offsets[kEach];
    u32 exists = 0;
    AM_UNROLL for (u32 i = 0; i < kEach; ++i) {
      const i32 row = E::row(E::slot(first + i)), column = E::column(first + i);
      values[i] = sums[i];
      offsets[i] = patch.offset + view.offset(0, 0, row, column);
      exists |= u32(row < patch.rows && column < patch.columns) << i;
    }
    visit(values, offsets, exists);
    AM_UNROLL for (u32 i = 0; i < E::kValues; ++i)
      sums[i] = i + kEach < E::kValues ? sums[i + kEach] : values[i % kEach];
  }
}

template <class E>
AM_DEVICE Sums<E> load_sums(const View<4>& view, const Patch& patch) {
  Sums<E> sums;
  if (is_whole<E>(view, patch)) {
    const float* rows[E::kRows];
    AM_UNROLL for (int slot = 0; slot < E::kRows; ++slot)
      rows[slot] = whole_row<E>(view, patch, slot);
    AM_UNROLL for (int i = 0; i < E::kValues; i += 2) {
      const Packed<float, 2> pair = load_packed<2>(rows[E::slot(i)] + E::column_step(i));
      sums[i] = pair[0], sums[i + 1] = pair[1];
    }
    return sums;
  }
  each_quarter<E>(view, patch, sums, [&](float* values, const i64* offsets, u32 exists) {
    u32 words[E::kValues / 4] = {};
    AM_UNROLL for (int i = 0; i < E::kValues / 4; ++i) {
      const u8* from = view.address(offsets[i]);
      if (exists >> i & 1 && view.dtype == kF32) words[i] = *reinterpret_cast<const u32*>(from);
      if (exists >> i & 1 && view.dtype != kF32) words[i] = *reinterpret_cast<const u16*>(from);
    }
    widen_elements<E::kValues / 4>(values, view.dtype, words);
  });
  return sums;
}

template <class E>
AM_DEVICE void store_sums(const View<4>& view, const Patch& patch, Sums<E>& sums) {
  if (is_whole<E>(view, patch)) {
    float* rows[E::kRows];
    AM_UNROLL for (int slot = 0; slot < E::kRows; ++slot)
      rows[slot] = whole_row<E>(view, patch, slot);
    AM_UNROLL for (int i = 0; i < E::kValues; i += 2) {
      store_packed(rows[E::slot(i)] + E::column_step(i), Packed<float, 2>{{sums[i], sums[i + 1]}});
    }
    return;
  }
  each_quarter<E>(view, patch, sums, [&](float* values, const i64* offsets, u32 exists) {
    u32 pairs[E::kValues / 8];
    pack_halves<E::kValues / 4>(view.dtype, pairs, values);
    AM_UNROLL for (int i = 0; i < E::kValues / 4; ++i) {
      u8* to = view.address(offsets[i]);
      if (exists >> i & 1 && view.dtype == kF32) *reinterpret_cast<float*>(to) = values[i];
      if (exists >> i & 1 && view.dtype != kF32)
        *reinterpret_cast<u16*>(to) = u16(pairs[i / 2] >> i % 2 * 16);
    }
  });
}

// One tile of state `index` of a (states, nheads, headdim, dstate) tensor.
AM_DEVICE Patch state_patch(const View<4>& view, const SsdLayout& layout, i64 index, i32 head,
                            i32 p, i32 n) {
  return {view.offset(index, head, p, n), layout.headdim - p, layout.dstate - n};
}

}  // namespace am::ssd
