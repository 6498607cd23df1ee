// What both schedules of the forward pass share. A block walks one segment of a row for a tile of
// one head's features, with N_TILES tiles of the state in its registers.
//
// It works on the transposed output, features by tokens, so that the state is a left factor and
// never leaves the registers:
//
//   M   = (C B^T) * decay between tokens * step,  below the diagonal
//   y^T = (state C^T) * decay from the start + x^T M^T
//   state = state * decay of the chunk + (x^T * step * decay to the end) B
#pragma once

#include "fragments.h"
#include "tiles.h"
#include "update.h"

namespace am::ssd {

// Turns C B^T into M.
template <class E>
AM_DEVICE void mix(Sums<E>& scores, const Step* step, typename E::WideTile& mixing) {
  Step rows[E::kRows];
  i32 reach[E::kRows];
  AM_UNROLL for (int r = 0; r < E::kRows; ++r)
    rows[r] = step[E::row(r)], reach[r] = afresh(E::row(r) - E::column(0));
  each_by_column<E>(step, [&](int i, const Step& earlier) {
    const int r = E::slot(i);
    scores[i] *= earlier.size * causal_decay(rows[r].template log_since<E::kFine>(earlier),
                                             E::column_step(i) <= reach[r]);
  });
  typename E::WideOperand wide;
  wide.set(scores.value);
  wide.write(mixing);
}

template <class E, int N_TILES>
struct Walker {
  // A chunk's tiles: x, then those of B, then those of C.
  static constexpr int kTiles = 1 + 2 * N_TILES;

  const SsdForwardParams& p;
  const Division tile, head, segment;
  const Row row;
  Sums<E> state[N_TILES];
  // D for each of the thread's features, unless `emit` applies it.
  float skips[E::kRows] = {};

  AM_DEVICE Walker(const SsdForwardParams& p, u32 block)
      : p(p),
        tile(divide(block, p.p_tiles)),
        head(divide(tile.quotient, p.heads)),
        segment(divide(head.quotient, p.segments)),
        row{p.layout, i32(segment.quotient)} {}

  AM_DEVICE i32 feature() const { return tile.remainder * E::kSize; }

  AM_DEVICE Source source(int i) const {
    if (i == 0) return {p.tokens[0], row.index, i32(head.remainder), feature(), p.layout.headdim};
    const i32 group = divide(head.remainder, p.layout.group_heads).quotient;
    return {p.tokens[1 + (i - 1) / N_TILES], row.index, group,
            p.first_state + (i - 1) % N_TILES * E::kSize, p.layout.dstate};
  }

  AM_DEVICE void load_skips() {
    if (E::kFine || !p.emit.d.present() || !p.is_plain) return;
    const View<4>& d = p.emit.d;
    const i32 first = feature() + afresh(E::row(0));
    u32 words[E::kRows] = {};
    // A thread's rows are 8 apart.
    fetch_elements<E::kRows>(words, d, d.offset(0, 0, head.remainder, first), 8 * d.stride[3],
                             bits_within(first, 3, E::kRows, 0, p.layout.headdim));
    widen_elements<E::kRows>(skips, d.dtype, words);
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

  // Starts taking the state through a chunk. `left` is its `weighted` x.
  AM_DEVICE void advance(const typename E::WideOperand& left, const typename E::Tile* b,
                         const Step* step) {
    AM_UNROLL for (int n = 0; n < N_TILES; ++n) state[n].scale(chunk_decay<E>(step));
    AM_UNROLL for (int n = 0; n < N_TILES; ++n) state[n].template add_product<false>(left, b[n]);
  }

  AM_DEVICE void receive_state() {
    AM_UNROLL for (int n = 0; n < N_TILES; ++n) state[n].receive();
  }

  // Makes `state C^T` all of y but what the chunk's own tokens add through M.
  AM_DEVICE void decay_and_skip(Sums<E>& y, const typename E::Operand& x, const Step* step) const {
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
