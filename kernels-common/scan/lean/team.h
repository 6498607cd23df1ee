// The lanes that share a channel's steps. A team has LANES of them, and a channel one team or more.
#pragma once

#include "scan/lanes.h"

namespace am::scan::lean {

constexpr int kRun = 8, kMostThreads = 256;

// What some steps do to a state or an adjoint: `x` becomes `through * x + added`.
struct Span {
  float through, added;
};

// Shared memory starts with two sets of the teams' spans.
constexpr int kMostTeams = 16, kSpanBytes = 2 * kMostTeams * sizeof(Span);

// A finite rate lets a step of size zero, which stands for none, change nothing.
AM_DEVICE float finite_rate(float a) { return to_rate(a < -1e38f ? -1e38f : a); }

template <int LANES>
class Team {
 public:
  static constexpr int kSteps = LANES * kRun;

  AM_DEVICE explicit Team(const LeanTeams& teams) : teams(teams) {}

  // Spans are read in pairs, so an odd number of them must end with one that changes nothing.
  AM_DEVICE void pad_spans() const {
    if (teams.pitch > teams.count && index() == 0 && lane.time < 2)
      spans_of(lane.time * kMostTeams)[teams.count] = {1.0f, 0.0f};
  }

  // Within the block, and among the channel's teams.
  AM_DEVICE i32 channel() const { return lane.channel & (teams.channels - 1); }
  AM_DEVICE i32 index() const { return lane.channel >> teams.channel_bits; }
  AM_DEVICE i32 first_step(i32 tile) const { return (tile * teams.count + index()) * kSteps; }
  AM_DEVICE i32 own_step(i32 tile) const { return first_step(tile) + lane.time * kRun; }

  // For `enter`: the sum of the team's step sizes ahead of the lane's, which add up to `own`.
  template <int DIRECTION>
  AM_DEVICE float reach(float own) const {
    return teams.count == 1 ? 0.0f : entering<LANES, DIRECTION>(order<DIRECTION>(), 0.0f, 1.0f, own);
  }

  // What enters the lane's run, which does `own`. `carried` enters the tile, and becomes what leaves
  // it. With DIRECTION -1 it comes from the later steps. The whole block must call this.
  template <int DIRECTION>
  AM_DEVICE float enter(float& carried, Span own, float rate, float reach) {
    const bool is_alone = teams.count == 1;
    const float value = entering<LANES, DIRECTION>(order<DIRECTION>(), is_alone ? carried : 0.0f,
                                                   own.through, own.added);
    const float leaving = fma(own.through, value, own.added);
    if (is_alone) return carried = from_time(leaving, DIRECTION > 0 ? LANES - 1 : 0), value;

    // The two sets take turns, so that one barrier serves each call.
    set ^= kMostTeams;
    Span* const spans = spans_of(set);
    const i32 place = DIRECTION > 0 ? index() : teams.count - 1 - index();
    const float through = decay(rate, reach);
    if (order<DIRECTION>() == LANES - 1) spans[place] = {through * own.through, leaving};
    barrier();
    float before = carried;
    AM_NO_UNROLL for (i32 first = 0; first < teams.count; first += 2) {
      const Packed<Span, 2> pair = load_packed<2>(spans + first);
      AM_UNROLL for (int i = 0; i < 2; ++i) {
        carried = fma(pair[i].through, carried, pair[i].added);
        before = first + i < place ? carried : before;
      }
    }
    return fma(through, before, value);
  }

  const LeanTeams& teams;
  const Lane<LANES> lane{};

 private:
  AM_DEVICE Span* spans_of(i32 which) const {
    return shared_memory<Span>() + which + channel() * teams.pitch;
  }

  template <int DIRECTION>
  AM_DEVICE i32 order() const {
    return DIRECTION > 0 ? lane.time : LANES - 1 - lane.time;
  }

  static AM_DEVICE float from_time(float value, i32 time) {
    using Place = Lane<LANES>;
    const i32 first = thread_index() & ((kWave - Place::kWidth) | (Place::kApart - 1));
    return shuffle(value, first + time * Place::kApart);
  }

  i32 set = 0;
};

// A team's value for each state. That of one state is in a register, and MANY are in shared memory.
template <int LANES, bool MANY>
class ByState {
 public:
  // `floats` has `dstate` for each of the block's teams.
  AM_DEVICE ByState(float* floats, i32 dstate) : floats(floats), dstate(dstate) {}

  template <class Make>
  AM_DEVICE void fill(Make make) {
    if constexpr (MANY) {
      AM_NO_UNROLL for (i32 n = lane.time; n < dstate; n += LANES) at(n) = make(n);
      wave_barrier();
    } else {
      only = make(0);
    }
  }

  AM_DEVICE float get(i32 n) const { return MANY ? at(n) : only; }

  // With MANY, the team's lanes must agree on `value`.
  AM_DEVICE void set(i32 n, float value) {
    if constexpr (MANY) {
      wave_barrier();
      if (lane.time == 0) at(n) = value;
      wave_barrier();
    } else {
      only = value;
    }
  }

  // One lane visits each state.
  template <class Visit>
  AM_DEVICE void each(Visit visit) const {
    AM_NO_UNROLL for (i32 n = lane.time; n < (MANY ? dstate : 1); n += LANES) visit(n, get(n));
  }

 private:
  AM_DEVICE float& at(i32 n) const { return floats[lane.channel * dstate + n]; }

  float* const floats;
  const i32 dstate;
  const Lane<LANES> lane{};
  float only = 0.0f;
};

// A state's way through a lane's run.
struct Passage {
  float decays[kRun], added[kRun];
  Span whole;

  // `inputs` are u times the step sizes, which add up to `sum`.
  AM_DEVICE Passage(float rate, const float* sizes, float sum, const float* inputs, const float* b) {
    AM_UNROLL for (int i = 0; i < kRun; ++i)
      decays[i] = decay(rate, sizes[i]), added[i] = b[i] * inputs[i];
    whole = {decay(rate, sum), added[0]};
    AM_UNROLL for (int i = 1; i < kRun; ++i) whole.added = fma(decays[i], whole.added, added[i]);
  }
};

}  // namespace am::scan::lean
