// out[row, feature] = sum over k of x[row, k] * weight[feature, k] + bias[feature], for a few rows.
// With `swiglu`, the result is the first half of the features times the silu of the second.
//
// x is (rows, depth) and weight (features, depth), both 16-bit and aligned along the depth. The
// time is that of reading the weight once. A block owns FEATURES rows of it, and a lane eight
// neighbouring columns of each at a time, so that a converted piece of x serves them all.
#pragma once

#include "math.h"
#include "piece.h"

namespace am::skinny_linear {

constexpr int kRun = 8;
using Run = Piece<kRun, Bits::k16>;

// The wave's sum of values[lane % COUNT]. Each exchange halves the values that a lane carries.
template <int COUNT, int MASK = 1>
AM_DEVICE float sum_own(const float* values, i32 lane) {
  if constexpr (COUNT == 1) {
    return wave_sum<kWave, MASK>(values[0]);
  } else {
    const bool odd = lane & MASK;
    float kept[COUNT / 2];
    AM_UNROLL for (int i = 0; i < COUNT / 2; ++i) {
      const float first = values[2 * i], second = values[2 * i + 1];
      kept[i] = (odd ? second : first) + shuffle_xor<MASK>(odd ? first : second);
    }
    return sum_own<COUNT / 2, 2 * MASK>(kept, lane);
  }
}

// The weight's row in one of the block's slots. With swiglu, odd slots hold the gates. Slots past
// the end repeat the last row.
template <int FEATURES>
AM_DEVICE i32 feature_of(const SkinnyLinearParams& p, i32 block, i32 slot) {
  if (!p.swiglu) return min(block * FEATURES + slot, p.outputs - 1);
  return min(block * (FEATURES / 2) + slot / 2, p.outputs - 1) + slot % 2 * p.outputs;
}

template <int ROWS, int FEATURES>
AM_DEVICE void multiply(const SkinnyLinearParams& p, u32 block) {
  constexpr int kSums = ROWS * FEATURES;
  const i32 thread = thread_index(), lane = thread % kWave;

  float sums[kSums] = {};
  for (i32 k = thread * kRun; k < p.depth; k += p.threads * kRun) {
    Run weights[FEATURES], inputs[ROWS];
    AM_UNROLL for (int slot = 0; slot < FEATURES; ++slot) {
      weights[slot].fetch(p.weight, p.weight.offset(feature_of<FEATURES>(p, block, slot)) + k);
    }
    AM_UNROLL for (int row = 0; row < ROWS; ++row) {
      inputs[row].fetch(p.x, p.x.offset(min(row, p.rows - 1)) + k);
    }
    float x[ROWS][kRun];
    AM_UNROLL for (int row = 0; row < ROWS; ++row) inputs[row].widen(p.weight, x[row]);
    AM_UNROLL for (int slot = 0; slot < FEATURES; ++slot) {
      float weight[kRun];
      weights[slot].widen(p.weight, weight);
      AM_UNROLL for (int row = 0; row < ROWS; ++row) {
        float& sum = sums[row * FEATURES + slot];
        AM_UNROLL for (int i = 0; i < kRun; ++i) sum = fma(x[row][i], weight[i], sum);
      }
    }
  }

  float* by_wave = shared_memory<float>();
  const float own = sum_own<kSums>(sums, lane);
  if (lane < kSums) by_wave[thread / kWave * kSums + lane] = own;
  barrier();
  if (thread >= kWave) return;

  const i32 row = lane % kSums / FEATURES, slot = lane % FEATURES;
  float sum = load_or(p.bias, p.bias.offset(feature_of<FEATURES>(p, block, slot)), 0.0f);
  for (i32 wave = 0; wave < p.threads / kWave; ++wave) sum += by_wave[wave * kSums + lane % kSums];
  const float gate = shuffle_xor<1>(sum);
  i32 output = block * FEATURES + slot;
  if (p.swiglu) {
    sum *= silu(gate);
    output = slot % 2 ? p.outputs : output / 2;
  }
  if (lane < kSums && row < p.rows && output < p.outputs) {
    store(p.out, p.out.offset(row, output), sum);
  }
}

}  // namespace am::skinny_linear
