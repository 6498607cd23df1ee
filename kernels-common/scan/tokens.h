// Moves a tile of u, delta, z or their like between memory and the lanes that scan it.
//
// A lane owns runs of 8 steps. Where those are aligned vectors it accesses them in place. Any other
// tensor passes through a buffer in shared memory, which the block fills or drains element by
// element, in the order that memory has them. Every thread of the block makes each call.
//
// Most tiles are plain: whole, with every tensor aligned and of one 16-bit dtype. They have code of
// their own, since the general code's tests and 64-bit products cost a third as much as the scan.
#pragma once

#include "elements.h"
#include "shared_run.h"
#include "walk.h"

namespace am::scan {

// Positions in `ScanInputs::tokens`.
enum Token { kDelta, kU, kZ, kDout };

// A lane's second run is 8 steps on if ALONG_TIME, and otherwise half the channels on.
template <int CHANNELS, int STEPS, bool ALONG_TIME>
class Tokens {
 public:
  static constexpr int kEach = CHANNELS * STEPS / kThreads, kRuns = kEach / 8;

  // `channel` and `step` place the lane's first run in the tile.
  AM_DEVICE Tokens(const ScanInputs& in, const Channels& channels, const Tile& tile, i32 channel,
                   i32 step, void* room)
      : in(in),
        channels(channels),
        tile(tile),
        channel(afresh(channel)),
        step(afresh(step)),
        room(static_cast<u8*>(room)) {}

  AM_DEVICE bool is_plain() const {
    return scan::is_plain<STEPS>(in, tile) && channels.count == CHANNELS;
  }

  // The COUNT tokens from FIRST on. What the tile lacks is zero, as is an absent tensor.
  template <int FIRST, int COUNT>
  AM_DEVICE void read(float (*to)[kEach]) const {
    if (is_plain()) {
      u32 words[COUNT][kEach / 2];
      AM_UNROLL for (int k = 0; k < COUNT; ++k) {
        // Only z can be absent, and its values are then unused.
        const View<3>& view =
            in.tokens[FIRST + k == kZ && !in.tokens[kZ].present() ? kU : FIRST + k];
        AM_UNROLL for (int run = 0; run < kRuns; ++run)
          load_run<4>(words[k] + 4 * run, plain_address(view, run, 0));
      }
      return unpack_halves<COUNT * kEach>(in.tokens[kU].dtype, to[0], words[0]);
    }
    gather(FIRST, FIRST + COUNT);
    Fetched fetched[COUNT];
    AM_UNROLL for (int k = 0; k < COUNT; ++k) fetched[k] = fetch(in.tokens[FIRST + k], k);
    AM_UNROLL for (int i = 0; i < COUNT * kRuns; ++i) {
      widen_run(to[i / kRuns] + 8 * (i % kRuns), in.tokens[FIRST + i / kRuns].dtype,
                fetched[i / kRuns].words + 8 * (i % kRuns));
    }
  }

  // Each of `views` that is present gets its values.
  template <int COUNT>
  AM_DEVICE void write(const Array<View<3>, COUNT>& views, const float (*from)[kEach]) const {
    if (is_plain()) {
      AM_UNROLL for (int k = 0; k < COUNT; ++k) {
        if (!views[k].present()) continue;
        u32 words[kEach / 2];
        pack_halves<kEach>(in.tokens[kU].dtype, words, from[k]);
        AM_UNROLL for (int run = 0; run < kRuns; ++run)
          store_run<4>(plain_address(views[k], run, 0), words + 4 * run);
      }
      return;
    }
    if (!in.all_aligned || !is_on_runs()) barrier();
    AM_UNROLL for (int k = 0; k < COUNT; ++k) {
      if (views[k].present()) put(views[k], k, from[k]);
    }
    scatter(views);
  }

  // Starts bringing the tokens [first, end) of the window `by` steps on into the cache.
  AM_DEVICE void prefetch(int first, int end, i32 by) const {
    if (is_plain()) {
      if (u32(tile.base + step + by) >= u32(in.seqlen)) return;
      AM_UNROLL for (int which = first; which < end; ++which) {
        AM_UNROLL for (int run = 0; run < (ALONG_TIME ? 1 : kRuns); ++run) {
          if (which != kZ || in.tokens[kZ].present())
            am::prefetch(plain_address(in.tokens[which], run, by));
        }
      }
      return;
    }
    // Where channels are dense, lanes share lines, so they take different steps.
    const u32 thread = afresh(thread_index());
    AM_NO_UNROLL for (int which = first; which < end; ++which) {
      const View<3>& view = in.tokens[which];
      constexpr u32 kLines = max(STEPS / 32, 1), kAcross = max(kThreads / STEPS, 1);
      const i32 c = view.stride[1] == 1 ? thread % kAcross * (CHANNELS / kAcross) : thread / kLines;
      const i32 t =
          tile.base + by + (view.stride[1] == 1 ? thread / kAcross : thread % kLines * 32);
      if (view.present() && u32(t) < u32(in.seqlen) && c < channels.count) {
        am::prefetch(view.address(view.offset(tile.row, channels.first + c, t)));
      }
    }
  }

  // Zeroes the values of steps outside the tile, or of padding.
  AM_DEVICE void mask(float* values) const {
    if (tile.lo == 0 && tile.used_end() == STEPS) return;
    const u32 inside = bits_within(step, 0, 16, tile.lo, tile.used_end());
    AM_UNROLL for (int i = 0; i < kEach; ++i) {
      if (!(inside >> (ALONG_TIME ? i : i % 8) & 1)) values[i] = 0.0f;
    }
  }

 private:
  struct Fetched {
    u32 words[kEach] = {};
  };

  AM_DEVICE u32* plain_address(const View<3>& view, int run, i32 by) const {
    const i64 offset = i64(tile.row) * i32(view.stride[0]) +
                       i64(channels.first + run_channel(run)) * i32(view.stride[1]);
    return reinterpret_cast<u32*>(view.as<u16>() + (offset + (tile.base + step + by)) +
                                  (run_step(run) - step));
  }

  // Readies the tokens [first, end) for `fetch`. They take the buffers from 0 on.
  AM_DEVICE void gather(int first, int end) const {
    if (in.all_aligned && is_on_runs()) return;
    barrier();
    AM_NO_UNROLL for (int which = first; which < end; ++which) {
      const View<3>& view = in.tokens[which];
      if (!view.present() || is_direct(view)) continue;
      const Share share = share_of(view, which - first);
      u32 words[kEach] = {};
      fetch_elements<kEach>(words, view, share.offset, share.stride,
                            tile.padding ? 0 : share.inside);
      if (view.dtype == kF32) {
        put_elements<u32>(share, words);
      } else {
        put_elements<u16>(share, words);
      }
    }
    barrier();
  }

  AM_DEVICE Fetched fetch(const View<3>& view, int buffer) const {
    Fetched fetched;
    AM_UNROLL for (int run = 0; run < kRuns; ++run) {
      if (!view.present() || tile.padding || !has(run)) continue;
      const u32* from = reinterpret_cast<const u32*>(address(view, buffer, run));
      load_run<4>(fetched.words + 8 * run, from);
      if (view.dtype == kF32) load_run<4>(fetched.words + 8 * run + 4, from + 4);
    }
    return fetched;
  }

  AM_DEVICE void put(const View<3>& view, int buffer, const float* from) const {
    AM_UNROLL for (int run = 0; run < kRuns; ++run) {
      if (!has(run)) continue;
      u8* to = address(view, buffer, run);
      if (view.dtype == kF32) {
        store_run<8>(reinterpret_cast<float*>(to), from + 8 * run);
      } else {
        u32 words[4];
        pack_halves<8>(view.dtype, words, from + 8 * run);
        store_run<4>(reinterpret_cast<u32*>(to), words);
      }
    }
  }

  // Completes `put` of each of these views, whose buffer is its index.
  template <int COUNT>
  AM_DEVICE void scatter(const Array<View<3>, COUNT>& views) const {
    if (in.all_aligned && is_on_runs()) return;
    barrier();
    AM_NO_UNROLL for (int which = 0; which < COUNT; ++which) {
      const View<3>& view = views[which];
      if (!view.present() || is_direct(view)) continue;
      const Share share = share_of(view, which);
      if (view.dtype == kF32) {
        take_elements(share, view.as<u32>());
      } else {
        take_elements(share, view.as<u16>());
      }
    }
  }

  // The elements that a thread moves for the block.
  struct Share {
    i64 offset, stride;
    u8* slot;
    // In bytes. Zero stands for neighbouring steps, which move as vectors.
    i32 slot_stride;
    u32 inside;
  };

  static constexpr int exponent_of(int power) {
    return power == 1 ? 0 : 1 + exponent_of(power / 2);
  }
  static AM_DEVICE i32 size_of(const View<3>& view) { return view.dtype == kF32 ? 4 : 2; }
  static AM_DEVICE i32 pitch_of(const View<3>& view) { return STEPS * size_of(view) + 16; }

  AM_DEVICE u8* slot_of(const View<3>& view, int buffer, i32 c, i32 t) const {
    return room + buffer * in.buffer_bytes + c * pitch_of(view) + t * size_of(view);
  }

  AM_DEVICE Share share_of(const View<3>& view, int buffer) const {
    const u32 thread = afresh(thread_index());
    constexpr int kAcross = kThreads / CHANNELS, kDown = max(kThreads / STEPS, 1);
    constexpr int kAcrossShift = exponent_of(kAcross), kDownShift = exponent_of(kDown);
    const bool channels_first = view.stride[1] == 1, down = !channels_first && STEPS <= kThreads;
    const i32 c = channels_first ? thread % CHANNELS : thread / (down ? STEPS : kAcross);
    const i32 t = channels_first ? thread / CHANNELS * kEach : thread % (down ? STEPS : kAcross);
    const i64 offset = view.offset(tile.row, channels.first + c, tile.base + t);
    u8* const slot = slot_of(view, buffer, c, t);
    if (down) {
      const u32 inside =
          t >= tile.lo && t < tile.hi ? bits_within(c, kDownShift, kEach, 0, channels.count) : 0;
      return {offset, kDown * view.stride[1], slot, kDown * pitch_of(view), inside};
    }
    const i32 shift = channels_first ? 0 : kAcrossShift;
    const u32 inside = c < channels.count ? bits_within(t, shift, kEach, tile.lo, tile.hi) : 0;
    return {offset, view.stride[2] * (1 << shift), slot,
            channels_first ? 0 : kAcross * size_of(view), inside};
  }

  template <class Bits>
  static AM_DEVICE void put_elements(const Share& share, const u32* words) {
    if (share.slot_stride == 0) {
      constexpr int kWords = kEach * sizeof(Bits) / 4;
      u32 packed[kWords];
      AM_UNROLL for (int i = 0; i < kWords; ++i)
        packed[i] = kWords == kEach ? words[i] : words[2 * i] | words[2 * i + 1] << 16;
      AM_UNROLL for (int i = 0; i < kWords; i += 4)
        store_shared_four(reinterpret_cast<u32*>(share.slot) + i, packed + i);
      return;
    }
    AM_UNROLL for (int i = 0; i < kEach; ++i)
      *reinterpret_cast<Bits*>(share.slot + i * share.slot_stride) = Bits(words[i]);
  }

  template <class Bits>
  static AM_DEVICE void take_elements(const Share& share, Bits* data) {
    u32 words[kEach];
    if (share.slot_stride == 0) {
      constexpr int kWords = kEach * sizeof(Bits) / 4;
      u32 packed[kWords];
      load_run<kWords>(packed, reinterpret_cast<const u32*>(share.slot));
      AM_UNROLL for (int i = 0; i < kEach; ++i)
        words[i] = kWords == kEach ? packed[i] : packed[i / 2] >> i % 2 * 16;
    } else {
      AM_UNROLL for (int i = 0; i < kEach; ++i)
        words[i] = *reinterpret_cast<const Bits*>(share.slot + i * share.slot_stride);
    }
    Bits* to = data + share.offset;
    AM_UNROLL for (int i = 0; i < kEach; ++i, to += share.stride) {
      if (share.inside >> i & 1) *to = Bits(words[i]);
    }
  }

  AM_DEVICE bool is_on_runs() const { return ((tile.lo | tile.hi) & 7) == 0; }
  AM_DEVICE bool is_direct(const View<3>& view) const {
    return view.is_aligned_along(2) && is_on_runs();
  }
  AM_DEVICE i32 run_channel(int run) const {
    return channel + (ALONG_TIME ? 0 : run * CHANNELS / 2);
  }
  AM_DEVICE i32 run_step(int run) const { return step + (ALONG_TIME ? 8 * run : 0); }

  AM_DEVICE bool has(int run) const {
    return run_channel(run) < channels.count && run_step(run) + 8 > tile.lo &&
           run_step(run) < tile.hi;
  }

  AM_DEVICE u8* address(const View<3>& view, int buffer, int run) const {
    const i32 c = run_channel(run), along = run_step(run) - step;
    u8* const direct = view.address(view.offset(tile.row, channels.first + c) + (tile.base + step));
    return (is_direct(view) ? direct : slot_of(view, buffer, c, step)) + along * size_of(view);
  }

  const ScanInputs& in;
  const Channels& channels;
  const Tile& tile;
  const i32 channel, step;
  u8* const room;
};

}  // namespace am::scan
