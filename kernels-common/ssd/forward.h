// The chunk scan, forward. A block walks one segment of a row for a tile of one head's features,
// with N_TILES tiles of the state in its registers.
//
// It works on the transposed output, features by tokens, so that the state is a left factor and
// never leaves the registers:
//
//   M   = (C B^T) * decay between tokens * step,  below the diagonal
//   y^T = (state C^T) * decay from the start + x^T M^T
//   state = state * decay of the chunk + (x^T * step * decay to the end) B
#pragma once

#include "emit.h"
#include "states.h"

namespace am::ssd {

template <class E, int N_TILES>
class Forward {
 public:
  AM_DEVICE Forward(const SsdForwardParams& p, u32 block)
      : p(p),
        layout(p.layout),
        tile(divide(block, p.p_tiles)),
        head(divide(tile.quotient, p.heads)),
        segment(divide(head.quotient, p.segments)),
        row{p.layout, i32(segment.quotient)} {}

  AM_DEVICE void run() {
    const i32 first = row.segment_start(segment.remainder, p.segments);
    const i32 end = row.segment_start(segment.remainder + 1, p.segments);
    // Round `k` loads chunk `k + ahead`, into the stage that the round before has finished with.
    const i32 ahead = p.stages - 1;
    AM_NO_UNROLL for (i32 k = first - ahead, now = ahead > 0, spare = 0; k < end;
                      ++k, spare = now, now = now == ahead ? 0 : now + 1) {
      // With three stages that can wait until the waves have nothing else to do.
      const bool is_late = kAsyncCopies && ahead == 2 && k >= first;
      if (is_late) await_copies<1>();
      if (!is_late && k >= first) await_copies<0>();
      barrier();
      if (!is_late) load<true>(k + ahead, end, spare);
      if (k == first - min(ahead, 1)) load_skips();
      if (k < first) continue;
      if (ahead == 0) await_copies<0>(), barrier();
      const Chunk chunk = row[k];
      if (k == first || chunk.origin != kCarried) enter(chunk);
      scan(chunk, now, [&] {
        if (is_late) load<false>(k + ahead, end, spare);
      });
      if (chunk.closes >= 0 || chunk.end == layout.seqlen) leave(chunk);
    }
  }

 private:
  using Tile = typename E::Tile;
  // x, then the tiles of B, then those of C.
  static constexpr int kTiles = 1 + 2 * N_TILES;

  static AM_DEVICE typename E::WideTile& mixing() { return *shared_memory<typename E::WideTile>(); }
  static AM_DEVICE Tile* tiles(i32 stage) {
    return reinterpret_cast<Tile*>(&mixing() + 1) + stage * kTiles;
  }
  AM_DEVICE Step* steps(i32 stage) const {
    return reinterpret_cast<Step*>(tiles(p.stages)) + stage * E::kSize;
  }
  AM_DEVICE i32 feature() const { return tile.remainder * E::kSize; }

  AM_DEVICE Patch patch(const View<4>& view, i64 which, int n) const {
    return state_patch(view, layout, which, head.remainder, feature(),
                       p.first_state + n * E::kSize);
  }

  AM_DEVICE Source source(int i) const {
    if (i == 0) return {p.tokens[0], row.index, i32(head.remainder), feature(), layout.headdim};
    const i32 group = divide(head.remainder, layout.group_heads).quotient;
    return {p.tokens[1 + (i - 1) / N_TILES], row.index, group,
            p.first_state + (i - 1) % N_TILES * E::kSize, layout.dstate};
  }

  template <bool MAY_CONVERT>
  AM_DEVICE void load(i32 k, i32 end, i32 stage) const {
    if (k < end) {
      const Chunk chunk = row[k];
      if (!MAY_CONVERT || layout.copyable) {
        AM_UNROLL for (int i = 0; i < kTiles; ++i) {
          streams[(i + N_TILES - 1) / N_TILES].copy(tiles(stage)[i], chunk,
                                                    i == 0 ? 0 : (i - 1) % N_TILES);
        }
      } else {
        convert_tiles<E>(
            kTiles, chunk, [&](int i) { return tiles(stage) + i; },
            [&](int i) { return source(i); });
      }
      load_steps<E>(steps(stage), row.steps(head.remainder), chunk);
    }
    commit_copies();
  }

  AM_DEVICE void load_skips() {
    if (E::kFine || !p.emit.d.present() || !p.is_plain) return;
    const View<4>& d = p.emit.d;
    const i32 first = feature() + afresh(E::row(0));
    u32 words[E::kRows] = {};
    // A thread's rows are 8 apart.
    fetch_elements<E::kRows>(words, d, d.offset(0, 0, head.remainder, first), 8 * d.stride[3],
                             bits_within(first, 3, E::kRows, 0, layout.headdim));
    widen_elements<E::kRows>(skips, d.dtype, words);
  }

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

  AM_DEVICE void leave(const Chunk& chunk) {
    AM_NO_UNROLL for (int is_final = 0; is_final < 2; ++is_final) {
      const View<4>& view = is_final ? p.final_states : p.ends;
      i64 which = is_final ? (chunk.end == layout.seqlen ? row.index : -1) : chunk.closes;
      if (which < 0 || !view.present()) continue;
      if (!is_final && p.end_slots.present())
        which = uniform_wide(load_index(p.end_slots, p.end_slots.offset(which)));
      if (!is_final && u64(which) >= u64(p.end_pool)) continue;
      AM_UNROLL for (int n = 0; n < N_TILES; ++n) store_sums(view, patch(view, which, n), state[n]);
    }
  }

  template <class Meanwhile>
  AM_DEVICE void scan(const Chunk& chunk, i32 stage, Meanwhile meanwhile) {
    Tile *const x_tile = tiles(stage), *const b = x_tile + 1, *const c = b + N_TILES;
    const Step* const step = steps(stage);
    Sums<E> scores, y;
    scores.template set_products<true, N_TILES>(c, b);
    typename E::WideOperand held[N_TILES];
    AM_UNROLL for (int n = 0; n < N_TILES; ++n) held[n].set(state[n].value);
    y.template set_products<true, N_TILES>(held, c);
    E::template await<1>();
    scores.receive();
    mix(scores, step);

    typename E::Operand x;
    x.template read<true>(*x_tile);
    E::template await<0>();
    y.receive();
    const auto left = weighted<E>(x, step, [](const Step& at) { return at.weight; });
    AM_UNROLL for (int n = 0; n < N_TILES; ++n) state[n].scale(chunk_decay<E>(step));
    AM_UNROLL for (int n = 0; n < N_TILES; ++n) state[n].template add_product<false>(left, b[n]);
    each_by_column<E>(step, [&](int i, const Step& at) {
      y[i] = fma(skips[E::slot(i)], x[i], y[i] * at.from_start<E::kFine>());
    });
    E::publish();
    barrier();
    y.template add_product<true>(x, mixing());
    if constexpr (!E::kFine) meanwhile();
    E::template await<0>();
    y.receive();
    AM_UNROLL for (int n = 0; n < N_TILES; ++n) state[n].receive();
    write(chunk, y, *x_tile);
  }

  static AM_DEVICE void mix(Sums<E>& scores, const Step* step) {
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
    wide.write(mixing());
  }

  AM_DEVICE void write(const Chunk& chunk, const Sums<E>& y, Tile& x_tile) const {
    if constexpr (!E::kFine) {
      if (p.is_plain) return write_plain(chunk, y, x_tile);
    }
    typename E::WideOperand wide;
    wide.set(y.value);
    barrier();
    wide.template write<true>(mixing());
    barrier();
    emit<E>(p.emit, layout, row.index, chunk, head.remainder, feature(), mixing(), x_tile);
  }

  // No other wave reads this one's 16 features of x, so its results can pass through their place.
  AM_DEVICE void write_plain(const Chunk& chunk, const Sums<E>& y, Tile& x_tile) const {
    typename E::Operand rounded;
    rounded.set(y.value);
    wave_barrier();
    rounded.template write<true>(x_tile);
    wave_barrier();
    const u32 lane = afresh(thread_index()) & (kWave - 1);
    const i32 column = E::first_row() + lane % 2 * 8,
              rows = feature() + column < layout.headdim ? chunk.length() : 0;
    const View<4>& out = p.emit.out;
    u16* to = out.as<u16>() + out.offset(row.index, chunk.start + lane / 2, head.remainder) +
              (feature() + column);
    AM_UNROLL for (int i = 0; i < E::kSize; i += kWave / 2, to += kWave / 2 * out.stride[1]) {
      const auto run =
          load_packed<4>(static_cast<const u32*>(x_tile.run(lane / 2 + i, column / 8)));
      if (i32(lane / 2 + i) < rows) store_packed(reinterpret_cast<u32*>(to), run);
    }
  }

  const SsdForwardParams& p;
  const SsdLayout& layout;
  const Division tile, head, segment;
  const Row row;
  const Stream<E> streams[3] = {{source(0), u32(thread_index())},
                                {source(1), u32(thread_index())},
                                {source(1 + N_TILES), u32(thread_index())}};
  Sums<E> state[N_TILES];
  // D for each of the thread's features, unless `emit` applies it.
  float skips[E::kRows] = {};
};

template <class E, int N_TILES>
AM_DEVICE void forward(const SsdForwardParams& p, u32 block) {
  Forward<E, N_TILES>(p, block).run();
}

}  // namespace am::ssd
