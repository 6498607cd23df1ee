// Converts B and C to float32 once, so that no block of a scan has to, and clears the partial
// sums of their gradients.
//
// A plane is 8 states of one row and group. For each 4 steps in turn it has a quad of floats for
// each state's B, and then the same for C. Steps and states that do not exist are zero.
#pragma once

#include "divisor.h"
#include "elements.h"
#include "wide_product.h"

namespace am::dense {

using Quad = Packed<float, 4>;

constexpr i32 kPlaneStates = 8;
// The quads of four steps, and where C's begin among them.
constexpr i32 kPlanePitch = 2 * kPlaneStates, kOfC = kPlaneStates;
constexpr i32 kStageThreads = 128;

AM_DEVICE const Quad* staged_plane(const DenseInputs& in, i32 row, i32 group, i32 plane, i32 step) {
  const i32 index = (row * in.groups + group) * in.planes + plane;
  return moved(moved(in.staged.as<Quad>(), index, in.plane_quads), kPlanePitch, u32(step) / 4);
}

AM_DEVICE void stage(const DenseStageParams& p, u32 block) {
  const Division tile = divide(block, p.tiles), plane = divide(tile.quotient, p.planes),
                 group = divide(plane.quotient, p.groups);
  const u32 thread = thread_index();
  const View<4>& view = p.coefficients[thread / kOfC % 2];
  const i32 n = plane.remainder * kPlaneStates + thread % kPlaneStates;
  const i32 step = (tile.remainder * kStageThreads + thread) / kPlanePitch * 4;
  u32 words[4] = {};
  fetch_elements<4>(words, view, view.offset(group.quotient, group.remainder, n, step),
                    view.stride[3], n < p.dstate ? bits_within(step, 0, 4, 0, p.seqlen) : 0);
  const i64 own = i64(block) * kStageThreads + thread;
  AM_NO_UNROLL for (i64 i = own; i < p.cleared_quads; i += p.threads)
    store_packed(p.cleared.as<float>() + 4 * i, Quad{});
  Quad quad;
  widen_elements<4>(quad.value, view.dtype, words);
  store_packed(p.staged.as<float>() + 4 * own, quad);
}

}  // namespace am::dense
