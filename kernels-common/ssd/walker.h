// What all schedules of the forward pass share. A team walks its `Place` with N_TILES tiles of the
// state in its registers.
//
// It works on the transposed output, features by tokens, so that the state is a left factor and
// never leaves the registers:
//
//   M   = (C B^T) * decay between tokens * step,  below the diagonal
//   y^T = (state C^T) * decay from the start + x^T M^T
//   state = state * decay of the chunk + (x^T * step * decay to the end) B
#pragma once

#include "fragments.h"
#include "place.h"
#include "update.h"

namespace am::ssd {

// Turns C B^T into M.
template <class E>
AM_DEVICE void mix(const Sums<E>& scores, const Step* step, typename E::WideTile& mixing) {
  Step rows[E::kRows];
  i32 reach[E::kRows];
  AM_UNROLL for (int r = 0; r < E::kRows; ++r)
    rows[r] = step[E::row(r)], reach[r] = afresh(E::row(r) - E::column(0));
  float values[E::kValues];
  each_by_column<E>(step, [&](int i, const Step& earlier) {
    const int r = E::slot(i);
    values[i] =
        scores[i] * (earlier.size * causal_decay(rows[r].template log_since<E::kFine>(earlier),
                                                 E::column_step(i) <= reach[r]));
  });
  mixing.put(values);
}

template <class E, int N_TILES>
struct Walker : Place<E> {
  using Place<E>::Place, Place<E>::p, Place<E>::head, Place<E>::segment, Place<E>::row,
      Place<E>::feature;

  Sums<E> state[N_TILES];
  // D for each of the thread's features.
  float skips[E::kRows] = {};

  AM_DEVICE void load_skips() {
    if (!p.d.present()) return;
    const i32 first = feature() + afresh(E::row(0));
    u32 words[E::kRows] = {};
    fetch_elements<E::kRows>(
        words, p.d, p.d.offset(head.remainder, first), E::kRowsApart * p.d.stride[1],
        bits_within(first, E::kRowsApart == 8 ? 3 : 0, E::kRows, 0, p.layout.headdim));
    widen_elements<E::kRows>(skips, p.d.dtype, words);
  }

  // Makes the state that before `chunk`, which restarts it or else is the segment's first.
  AM_DEVICE void enter(const Chunk& chunk) {
    const bool resumes = chunk.origin == kCarried;
    const View<4>& view = resumes ? p.resumed : p.given;
    const i64 which =
        resumes ? i64(row.index) * (p.segments.value - 1) + segment.remainder - 1 : chunk.origin;
    AM_UNROLL for (int n = 0; n < N_TILES; ++n) {
      state[n] =
          which >= 0 && view.present() ? load_sums<E>(view, patch(view, which, n)) : Sums<E>{};
    }
  }

  // Starts taking the state through a chunk.
  template <class Values, class Meanwhile>
  AM_DEVICE void advance(const Values& x, const typename E::Tile* b, const Step* step,
                         Meanwhile meanwhile) {
    update<E, N_TILES>(state, weighted<E>(x, step, [](const Step& at) { return at.weight; }), b,
                       step, meanwhile);
  }

  AM_DEVICE void receive_state() {
    AM_UNROLL for (int n = 0; n < N_TILES; ++n) state[n].receive();
  }

  // Makes `state C^T` all of y but what the chunk's own tokens add through M.
  template <class Values>
  AM_DEVICE void decay_and_skip(Sums<E>& y, const Values& x, const Step* step) const {
    each_by_column<E>(step, [&](int i, const Step& at) {
      y[i] = fma(skips[E::slot(i)], x[i], y[i] * at.from_start<E::kFine>());
    });
  }

  // Stores the state after `chunk` wherever it is asked for.
  AM_DEVICE void leave(const Chunk& chunk) {
    const bool is_last = chunk.end == p.layout.seqlen;
    if (chunk.closes < 0 && !is_last) return;
    AM_NO_UNROLL for (int is_final = 0; is_final < 2; ++is_final) {
      const View<4>& view = is_final ? p.final_states : p.ends;
      i64 which = is_final ? (is_last ? row.index : -1) : chunk.closes;
      if (which < 0 || !view.present()) continue;
      if (!is_final && p.end_slots.present())
        which = uniform_wide(load_index(p.end_slots, p.end_slots.offset(which)));
      if (!is_final && u64(which) >= u64(p.end_pool)) continue;
      AM_UNROLL for (int n = 0; n < N_TILES; ++n) store_sums(view, patch(view, which, n), state[n]);
    }
  }

 private:
  AM_DEVICE Patch patch(const View<4>& view, i64 which, int n) const {
    return state_patch(view, p.layout, which, head.remainder, feature(),
                       p.first_state + n * E::kSize);
  }
};

}  // namespace am::ssd
