// The two ways in which a team's steps of one tensor move between memory and its lanes' runs.
//
// `first` is the address of the lane's first element, at step `lead()` of the team's, and `left`
// counts the row's steps from there. Those past the end load as zero. Nothing waits for a load before
// `widen`.
#pragma once

#include "elements.h"
#include "shared_run.h"
#include "team.h"

namespace am::scan::lean {

template <int DTYPE>
constexpr int kElementBytes = DTYPE == kF32 ? 4 : 2;

template <int DTYPE>
AM_DEVICE void narrow_run(u32* words, const float* values) {
  if constexpr (DTYPE == kF32) {
    AM_UNROLL for (int i = 0; i < kRun; ++i) words[i] = bit_cast<u32>(values[i]);
  } else {
    pack_halves<kRun>(DTYPE, words, values);
  }
}

// For rows that are aligned in fours: a lane moves its own run, whole or in halves.
template <int DTYPE, int LANES>
struct Aligned {
  static constexpr int kDType = DTYPE, kLanes = LANES, kRoomBytes = 0;
  static constexpr int kHalfWords = kElementBytes<DTYPE>, kWords = 2 * kHalfWords;
  // The steps of a run that may exist without the next.
  static constexpr int kGrain = kRun / 2;

  static AM_DEVICE i32 lead() { return Lane<LANES>().time * kRun; }

  static AM_DEVICE void load(u32* words, const u8* first, i32 left, bool is_whole) {
    const u32* const from = reinterpret_cast<const u32*>(first);
    AM_UNROLL for (int i = 0; i < kWords; ++i) words[i] = 0;
    if (kWords == 4 && is_whole) {
      if (left > 0) load_run<4>(words, from);
      return;
    }
    AM_UNROLL for (int half = 0; half < 2; ++half) {
      if (left <= half * kGrain) continue;
      const Half loaded = load_packed<kHalfWords>(from + half * kHalfWords);
      AM_UNROLL for (int i = 0; i < kHalfWords; ++i) words[half * kHalfWords + i] = loaded[i];
    }
  }

  static AM_DEVICE void widen(float* to, const u32* words) { widen_run(to, DTYPE, words); }

  static AM_DEVICE void store(u8* first, i32 left, bool is_whole, const float* values) {
    if (left <= 0) return;
    u32 words[kWords], *const to = reinterpret_cast<u32*>(first);
    narrow_run<DTYPE>(words, values);
    if (kWords == 4 && is_whole) return store_run<4>(to, words);
    AM_UNROLL for (int half = 0; half < 2; ++half) {
      Half packed;
      AM_UNROLL for (int i = 0; i < kHalfWords; ++i) packed[i] = words[half * kHalfWords + i];
      if (left > half * kGrain) store_packed(to + half * kHalfWords, packed);
    }
  }

 private:
  using Half = Packed<u32, kHalfWords>;
};

template <int BYTES>
struct Unsigned {
  using Type = u32;
};

template <>
struct Unsigned<2> {
  using Type = u16;
};

// For any dense rows: lanes move neighbouring elements, and exchange them in shared memory. The whole
// wave must call `widen` and `store`.
template <int DTYPE, int LANES>
struct Ragged {
  using Element = typename Unsigned<kElementBytes<DTYPE>>::Type;
  // 32 lanes have eight lines of an element each. The gap keeps float32 runs in different banks.
  static constexpr int kPitch = DTYPE == kF32 ? 36 : 32;
  static constexpr int kDType = DTYPE, kLanes = LANES, kWords = kRun, kGrain = 1;
  static constexpr int kRoomBytes = kMostThreads / 32 * kRun * kPitch * sizeof(Element);

  static AM_DEVICE i32 lead() { return Lane<LANES>().time; }

  static AM_DEVICE void load(u32* words, const u8* first, i32 left, bool) {
    const Element* const from = reinterpret_cast<const Element*>(first);
    AM_UNROLL for (int i = 0; i < kRun; ++i) words[i] = i * LANES < left ? from[i * LANES] : 0;
  }

  static AM_DEVICE void widen(float* to, const u32* words) {
    wave_barrier();
    AM_UNROLL for (int i = 0; i < kRun; ++i) slot(lead())[i * kPitch] = Element(words[i]);
    wave_barrier();
    u32 run[kRunWords];
    load_run<kRunWords>(run, own_run());
    widen_run(to, DTYPE, run);
  }

  static AM_DEVICE void store(u8* first, i32 left, bool, const float* values) {
    u32 run[kRunWords];
    narrow_run<DTYPE>(run, values);
    wave_barrier();
    AM_UNROLL for (int i = 0; i < kRunWords; i += 4) store_shared_four(own_run() + i, run + i);
    wave_barrier();
    Element elements[kRun];
    AM_UNROLL for (int i = 0; i < kRun; ++i) elements[i] = slot(lead())[i * kPitch];
    AM_UNROLL for (int i = 0; i < kRun; ++i) {
      if (i * LANES < left) reinterpret_cast<Element*>(first)[i * LANES] = elements[i];
    }
  }

 private:
  static constexpr int kRunWords = kRun * sizeof(Element) / 4;

  static AM_DEVICE Element* slot(u32 step) {
    const u32 thread = thread_index(), team = thread % Lane<LANES>::kApart;
    Element* const room = reinterpret_cast<Element*>(shared_memory<u8>() + kSpanBytes);
    return room + (thread / 32 * kRun + step / LANES) * kPitch + team * LANES + step % LANES;
  }

  static AM_DEVICE u32* own_run() { return reinterpret_cast<u32*>(slot(lead() * kRun)); }
};

}  // namespace am::scan::lean
