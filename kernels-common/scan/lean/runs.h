// A lane's runs of steps: one in each tile of one channel of one row.
#pragma once

#include "elements.h"
#include "scan/lanes.h"

namespace am::scan::lean {

constexpr int kRun = 8;
// The places in `ScanInputs::tokens`, and then B and C.
enum Input { kDelta, kU, kZ, kDout, kB, kC, kInputs };

// Every tensor with a time axis has DTYPE, and a block's offsets within it fit 32 bits.
template <int DTYPE, int LANES, int THREADS>
class Runs {
 public:
  static constexpr int kChannels = THREADS / LANES, kSteps = LANES * kRun;
  static constexpr int kBytes = DTYPE == kF32 ? 4 : 2;

  // A run of each input. Nothing waits for their words before `widen`.
  struct Fetched {
    u32 words[kInputs][2 * kBytes] = {};

    AM_DEVICE void widen(Input which, float* to) const { widen_run(to, DTYPE, words[which]); }
  };

  AM_DEVICE Runs(const ScanInputs& in, u32 block)
      : in(in),
        row(divide(block, in.channel_blocks)),
        channels(channels_of<kChannels>(in, row.remainder)) {}

  AM_DEVICE bool is_gated() const { return in.tokens[kZ].present(); }
  AM_DEVICE bool has_channel() const { return lane.channel < channels.count; }
  AM_DEVICE i32 channel() const { return channels.first + own_channel(); }
  AM_DEVICE i32 first_step(i32 tile) const { return tile * kSteps + lane.time * kRun; }
  AM_DEVICE bool exists(i32 step) const { return has_channel() && step < in.seqlen; }

  // Steps and channels that do not exist repeat the last that do.
  template <bool WITH_DOUT>
  AM_DEVICE void fetch(Fetched& to, i32 tile) const {
    const i32 step = min(first_step(tile), (in.seqlen - 1) & -kRun);
    const i32 apart = step + kRun > in.seqlen ? 0 : kHalfBytes;
    const auto each = [&](auto load) {
      AM_UNROLL for (int which = 0; which < kB; ++which) {
        if (which == kZ ? is_gated() : WITH_DOUT || which != kDout)
          load(to.words[which], address(in.tokens[which], step));
      }
      load(to.words[kB], address(in.b, channels.b_group, step));
      load(to.words[kC], address(in.c, channels.c_group, step));
    };
    if (moves_whole_runs()) return each([](u32* words, const u32* at) { load_run<4>(words, at); });
    each([&](u32* words, const u32* at) {
      const Half low = load_packed<kBytes>(at), high = load_packed<kBytes>(at + apart / 4);
      AM_UNROLL for (int i = 0; i < kBytes; ++i) words[i] = low[i], words[kBytes + i] = high[i];
    });
  }

  // Zeroes the second half of a run that lacks it.
  AM_DEVICE void trim(float* values, i32 step) const {
    AM_UNROLL for (int i = kRun / 2; i < kRun; ++i)
      values[i] = step + kRun > in.seqlen ? 0.0f : values[i];
  }

  AM_DEVICE void write(const View<3>& view, i32 step, const float* values) const {
    if (!exists(step)) return;
    u32 words[2 * kBytes];
    if constexpr (DTYPE == kF32) {
      AM_UNROLL for (int i = 0; i < kRun; ++i) words[i] = bit_cast<u32>(values[i]);
    } else {
      pack_halves<kRun>(DTYPE, words, values);
    }
    u32* const to = address(view, step);
    if (moves_whole_runs()) return store_run<4>(to, words);
    AM_UNROLL for (int half = 0; half < 2; ++half) {
      Half packed;
      AM_UNROLL for (int i = 0; i < kBytes; ++i) packed[i] = words[half * kBytes + i];
      if (half == 0 || step + kRun <= in.seqlen) store_packed(to + half * kBytes, packed);
    }
  }

  // The channel's element of a (batch, dim, 1) tensor, or zero.
  AM_DEVICE float state_in(const View<4>& states) const {
    return load_or(states, states.offset(row.quotient, channel()), 0.0f);
  }

  template <int N>
  AM_DEVICE void keep(const View<N>& to, float value) const {
    if (to.present() && has_channel()) store(to, to.offset(row.quotient, channel()), value);
  }

  AM_DEVICE float* checkpoint(const View<4>& checkpoints, u32 step) const {
    return checkpoints.as<float>() +
           checkpoints.offset(row.quotient, step / kCheckpointSteps - 1, afresh(channel()));
  }

  const ScanInputs& in;
  const Division row;
  const Channels channels;
  const Lane<LANES> lane{};

 private:
  static constexpr int kHalfBytes = kRun / 2 * kBytes;
  using Half = Packed<u32, kHalfBytes / 4>;

  AM_DEVICE bool moves_whole_runs() const { return kBytes == 2 && in.all_aligned; }
  AM_DEVICE i32 own_channel() const { return min(lane.channel, channels.count - 1); }

  // `second` is the same for the whole block.
  template <int N>
  AM_DEVICE u32* address(const View<N>& view, i32 second, u32 offset) const {
    const i64 common =
        i32(row.quotient) * i64(i32(view.stride[0])) + second * i64(i32(view.stride[1]));
    return reinterpret_cast<u32*>(view.data + common * kBytes + u64(offset) * kBytes);
  }

  AM_DEVICE u32* address(const View<3>& view, i32 step) const {
    return address(view, channels.first, u32(afresh(own_channel())) * u32(view.stride[1]) + step);
  }
};

// The state's way through a lane's run.
struct Passage {
  float decays[kRun], added[kRun], through;

  AM_DEVICE Passage(float rate, const float* sizes, const float* u, const float* b) {
    float sum = 0.0f;
    AM_UNROLL for (int i = 0; i < kRun; ++i) {
      decays[i] = decay(rate, sizes[i]), added[i] = b[i] * (u[i] * sizes[i]);
      sum += sizes[i];
    }
    through = decay(rate, sum);
  }

  // The state before the run, from that before the tile.
  template <int LANES>
  AM_DEVICE float enter(const Lane<LANES>& lane, float carried) const {
    float alone = added[0];
    AM_UNROLL for (int i = 1; i < kRun; ++i) alone = fma(decays[i], alone, added[i]);
    return entering<LANES>(lane.time, carried, through, alone);
  }
};

// The value that the channel's lane `time` has.
template <int LANES>
AM_DEVICE float from_time(float value, i32 time) {
  using Place = Lane<LANES>;
  const i32 first = thread_index() & ((kWave - Place::kWidth) | (Place::kApart - 1));
  return shuffle(value, first + time * Place::kApart);
}

}  // namespace am::scan::lean
