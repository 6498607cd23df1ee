// One state of two channels over a tile of 32 steps: the backward pass's inner loop.
//
// Four neighbouring lanes share the tile, a run each. They replay the state from its checkpoint and
// scan the adjoint back, with the same decays: first from zero, to learn what enters each run.
#pragma once

#include "stage.h"
#include "window.h"

namespace am::dense {

constexpr int kTimeLanes = kCheckpointSteps / kRun, kPair = 2;
using Pair = Packed<float, kPair>;

// The compiler would otherwise work a product out again to save its register.
AM_DEVICE float held(float value) { return bit_cast<float>(afresh(bit_cast<i32>(value))); }

// A lane's tokens. The last three are sums over the states.
struct Steps {
  float step[kPair * kRun], input[kPair * kRun], dy[kPair * kRun], span[kPair];
  float y[kPair * kRun], dinput[kPair * kRun], dstep[kPair * kRun];
};

// What is kept of one state of both channels, from a tile to the one before.
struct alignas(16) Record {
  Pair rate, adjoint;
};

struct Decays {
  float of_step[kRun], of_run;

  AM_DEVICE void set(float rate, const Steps& steps, int j) {
    AM_UNROLL for (int i = kRun - 1; i >= 0; --i)
      of_step[i] = exp2_fast(rate * steps.step[j * kRun + i]);
    of_run = exp2_fast(rate * steps.span[j]);
  }
};

// What enters a lane, where each turns `x` into `through * x + added`, and `carried` enters the
// first. With DIRECTION -1 that is the last.
template <int DIRECTION>
class Relay {
 public:
  AM_DEVICE void start(float first, float own_through, float own_added) {
    carried = first, through = own_through, added = own_added;
    leaving = fma(through, carried, added);
  }

  // Three of these finish it.
  AM_DEVICE void pass(i32 time) {
    moved =
        DIRECTION > 0 ? shuffle_up<1, kTimeLanes>(leaving) : shuffle_down<1, kTimeLanes>(leaving);
    if (!is_first(time)) leaving = fma(through, moved, added);
  }

  AM_DEVICE float entering(i32 time) const { return is_first(time) ? carried : moved; }

 private:
  static AM_DEVICE bool is_first(i32 time) { return time == (DIRECTION > 0 ? 0 : kTimeLanes - 1); }

  float carried, through, added, leaving, moved;
};

// The work on channel `j`.
class Replay {
 public:
  AM_DEVICE void begin(const Steps& steps, int j, const Decays& decays, const float* b,
                       const float* c, float state, float adjoint) {
    const float *input = steps.input + j * kRun, *dy = steps.dy + j * kRun;
    float alone = c[kRun - 1] * dy[kRun - 1] * decays.of_step[kRun - 1];
    AM_UNROLL for (int i = kRun - 2; i >= 0; --i)
      alone = decays.of_step[i] * fma(c[i], dy[i], alone);
    back.start(adjoint, decays.of_run, alone);
    AM_UNROLL for (int i = 0; i < kRun; ++i) {
      states[i + 1] = held(b[i] * input[i]);
      alone = i == 0 ? states[1] : fma(decays.of_step[i], alone, states[i + 1]);
    }
    on.start(state, decays.of_run, alone);
  }

  AM_DEVICE void pass(i32 time) { on.pass(time), back.pass(time); }

  // Adds to the sums in `steps`, `da`, `db` and `dc`.
  AM_DEVICE void finish(Steps& steps, int j, i32 time, const Decays& decays, const float* b,
                        const float* c, float rate, float& da, float* db, float* dc) {
    states[0] = on.entering(time);
    AM_UNROLL for (int i = 0, at = j * kRun; i < kRun; ++i, ++at) {
      states[i + 1] = fma(decays.of_step[i], states[i], states[i + 1]);
      steps.y[at] = fma(c[i], states[i + 1], steps.y[at]);
      dc[i] = fma(states[i + 1], steps.dy[at], dc[i]);
    }
    adjoint = back.entering(time);
    AM_UNROLL for (int i = kRun - 1, at = j * kRun + i; i >= 0; --i, --at) {
      adjoint = fma(c[i], steps.dy[at], adjoint);
      steps.dinput[at] = fma(adjoint, b[i], steps.dinput[at]);
      db[i] = fma(adjoint, steps.input[at], db[i]);
      adjoint *= decays.of_step[i];
      const float dexponent = adjoint * states[i];
      steps.dstep[at] = fma(rate, dexponent, steps.dstep[at]);
      da = fma(dexponent, steps.step[at], da);
    }
  }

  // After `finish`: the adjoint before the lane's run.
  float adjoint;

 private:
  // Entry `i + 1` is first what step `i` adds, and then the state after it.
  float states[kRun + 1];
  Relay<1> on;
  Relay<-1> back;
};

}  // namespace am::dense
