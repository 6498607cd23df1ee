// A lane's runs of steps: one in each tile of one channel of one row.
#pragma once

#include "moves.h"

namespace am::scan::lean {

// The places in `ScanInputs::tokens`, and then B and C.
enum Input { kDelta, kU, kZ, kDout, kB, kC, kInputs };

// Every tensor with a time axis has one dtype, and a block's offsets within it fit 32 bits. Steps and
// channels that do not exist are zero.
template <class Moves>
class Runs {
 public:
  // Shared memory is free from here.
  static constexpr int kUsedBytes = kSpanBytes + Moves::kRoomBytes;

  AM_DEVICE Runs(const ScanInputs& in, const LeanTeams& teams, u32 block)
      : in(in),
        team(teams),
        row(divide(block, in.channel_blocks)),
        channels(channels_of(in, row.remainder, teams.channels)) {}

  AM_DEVICE bool is_gated() const { return in.tokens[kZ].present(); }
  AM_DEVICE bool has_channel() const { return team.channel() < channels.count; }
  AM_DEVICE i32 channel() const { return channels.first + own_channel(); }

  // A fetch may be of the tile past the last. One that was skipped would keep the old words in registers.
  template <int FIRST, int LAST>
  AM_DEVICE void fetch_tokens(i32 tile) {
    const i32 step = lead(tile);
    with_alignment([&](bool is_whole) {
      AM_UNROLL for (int which = FIRST; which <= LAST; ++which) {
        if (which != kZ || is_gated()) {
          Moves::load(words[which], address(in.tokens[which], step), left(step), is_whole);
        } else {
          AM_UNROLL for (u32& word : words[which]) word = 0;
        }
      }
    });
  }

  AM_DEVICE void fetch_coefficients(i32 tile, i32 n) {
    const i32 step = lead(tile);
    with_alignment([&](bool is_whole) {
      Moves::load(words[kB], address(in.b, channels.b_group, n, step), left(step), is_whole);
      Moves::load(words[kC], address(in.c, channels.c_group, n, step), left(step), is_whole);
    });
  }

  // The run that was fetched last.
  AM_DEVICE void widen(Input which, float* to) const { Moves::widen(to, words[which]); }

  AM_DEVICE void write(const View<3>& view, i32 tile, const float* values) const {
    Moves::store(address(view, lead(tile)), left(lead(tile)), in.all_aligned, values);
  }

  // Zeroes the values of steps that do not exist.
  AM_DEVICE void trim(float* values, i32 tile) const {
    const i32 count = left(team.own_step(tile));
    AM_UNROLL for (int i = 0; i < kRun; ++i)
      values[i] = i - i % Moves::kGrain < count ? values[i] : 0.0f;
  }

  AM_DEVICE bool exists(i32 step) const { return left(step) > 0; }

  // The channel's element of a (batch, dim, dstate) tensor, or zero.
  AM_DEVICE float state_in(const View<4>& states, i32 n) const {
    return load_or(states, states.offset(row.quotient, channel(), n), 0.0f);
  }

  // The same element, which all the channel's teams have.
  AM_DEVICE void keep_state(const View<4>& states, i32 n, float value) const {
    if (states.present() && has_channel() && team.index() == 0)
      store(states, states.offset(row.quotient, channel(), n), value);
  }

  AM_DEVICE float* checkpoint(const View<4>& checkpoints, u32 step) const {
    return checkpoints.as<float>() +
           checkpoints.offset(row.quotient, step / kCheckpointSteps - 1, afresh(channel()));
  }

  const ScanInputs& in;
  Team<Moves::kLanes> team;
  const Division row;
  const Channels channels;

 private:
  static constexpr int kBytes = kElementBytes<Moves::kDType>;

  AM_DEVICE i32 own_channel() const { return min(team.channel(), channels.count - 1); }
  AM_DEVICE i32 lead(i32 tile) const { return team.first_step(tile) + Moves::lead(); }
  AM_DEVICE i32 left(i32 step) const { return (has_channel() ? in.seqlen : 0) - step; }

  // One branch for several loads.
  template <class Visit>
  AM_DEVICE void with_alignment(Visit visit) const {
    if (Moves::kWords == 4 && in.all_aligned) return visit(true);
    visit(false);
  }

  // `second` and `third` are the same for the whole block.
  template <int N>
  AM_DEVICE u8* address(const View<N>& view, i32 second, i32 third, u32 offset) const {
    const auto along = [&](int axis, i32 index) { return index * i64(i32(view.stride[axis])); };
    const i64 common = along(0, row.quotient) + along(1, second) + along(2, third);
    return view.data + common * kBytes + u64(offset) * kBytes;
  }

  AM_DEVICE u8* address(const View<3>& view, i32 step) const {
    const u32 offset = u32(afresh(team.channel())) * u32(view.stride[1]) + step;
    return address(view, channels.first, 0, offset);
  }

  u32 words[kInputs][Moves::kWords] = {};
};

}  // namespace am::scan::lean
