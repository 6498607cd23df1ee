// The team of backward.h that follows the paths between a chunk's own tokens, and makes dx.
#pragma once

#include "skip_sums.h"

namespace am::ssd {

// `held` is the sum of K, and B C^T.
template <class E>
struct Within {
  static AM_DEVICE void work(const Strip<E>& strip, bool is_first, Sums<E>* held) {
    const SsdBackwardParams& p = strip.p;
    if (is_first) by_state_tile(strip, held[1], [&](int n) { return &strip.c(n); });
    Sums<E> x_dy, dx;
    x_dy.template set_products<true>(&strip.x(), &strip.dy());
    if constexpr (kHasRemainder<E>) x_dy.template add_another<true>(strip.x(), strip.remainder());
    Step rows[E::kRows];
    AM_UNROLL for (int r = 0; r < E::kRows; ++r) rows[r] = strip.steps[E::row(r)];
    E::template await<0>();
    x_dy.receive();
    Paths paths = follow(strip, rows, x_dy, held[1], held[0]);
    u32 skip_bits = 0;
    fetch_elements<1>(&skip_bits, p.d, p.d.offset(0, strip.head), 0,
                      p.d.present() && p.d.stride[3] == 0 && strip.chunk.used() > 0);
    note(strip, rows, paths);
    float to_end[E::kRows];
    AM_UNROLL for (int r = 0; r < E::kRows; ++r) to_end[r] = strip.to_end(rows[r]);
    by_state_tile(strip, dx, [&](int n) { return &strip.after(n); });
    AM_UNROLL for (int i = 0; i < E::kValues; ++i) dx[i] *= to_end[E::slot(i)];
    dx.template add_product<false>(paths.mixing, strip.dy());
    if constexpr (kHasRemainder<E>) dx.template add_another<false>(paths.mixing, strip.remainder());
    typename E::Operand dy;
    dy.read(strip.dy());
    E::template await<0>();
    dx.receive();
    AM_UNROLL for (int i = 0; i < E::kValues; ++i) dx[i] *= rows[E::slot(i)].size;
    if (p.is_first) {
      float skip;
      widen_elements<1>(&skip, p.d.dtype, &skip_bits);
      AM_UNROLL for (int i = 0; i < E::kValues; ++i) dx[i] = fma(skip, dy[i], dx[i]);
    }
    if (!p.is_first || p.dd.present()) add_the_rest(strip, dy, dx);
    write(strip, dx);
    if (p.dd.present()) add_skip_sums(strip);
  }

 private:
  struct Paths {
    // (B C^T) * L.
    typename E::Operand mixing;
    // Sums over each row and each column, without the diagonal; and the diagonal's two factors.
    float leaving[E::kRows] = {}, arriving[E::kColumns] = {}, x_dy[E::kRows] = {},
          score[E::kRows] = {};
  };

  // sums = B right^T, over the tiles of the state. It waits for every product.
  template <class Right>
  static AM_DEVICE void by_state_tile(const Strip<E>& strip, Sums<E>& sums, Right right) {
    sums.template set_products<true>(&strip.b(0), right(0));
    E::template await<0>();
    sums.receive();
    if (kMostTiles<E> == 1 || !strip.has(1)) return;
    sums.template add_product<true>(strip.b(1), *right(1));
    E::template await<0>();
    sums.receive();
  }

  static AM_DEVICE Paths follow(const Strip<E>& strip, const Step* rows, const Sums<E>& x_dy,
                                const Sums<E>& scores, Sums<E>& k) {
    Paths paths;
    float mixing[E::kValues];
    i32 diagonal[E::kRows];
    AM_UNROLL for (int r = 0; r < E::kRows; ++r) diagonal[r] = afresh(E::row(r) - E::column(0));
    each_by_column<E>(strip.steps, [&](int i, const Step& later) {
      const int r = E::slot(i);
      const float decay =
          causal_decay(later.log_since<E::kFine>(rows[r]), E::column_step(i) >= diagonal[r]);
      const float weighted = x_dy[i] * decay, path = weighted * scores[i];
      k[i] = fma(weighted, rows[r].size, k[i]);
      mixing[i] = scores[i] * decay;
      if (E::column_step(i) == diagonal[r]) {
        paths.x_dy[r] = x_dy[i], paths.score[r] = scores[i];
      } else {
        paths.leaving[r] += path;
        paths.arriving[E::column_slot(i)] =
            fma(path, rows[r].size, paths.arriving[E::column_slot(i)]);
      }
    });
    paths.mixing.set(mixing);
    return paths;
  }

  // A path from s to t counts for the decays of the tokens in (s, t], so it is added at t and taken
  // off at s. One on the diagonal would only add rounding.
  static AM_DEVICE void note(const Strip<E>& strip, const Step* rows, Paths& paths) {
    AM_UNROLL for (int r = 0; r < E::kRows; ++r) {
      const float leaving = E::row_sum(paths.leaving[r]),
                  own = E::row_sum(paths.x_dy[r] * paths.score[r]);
      const Findings found = {-leaving * rows[r].size, 0.0f, leaving + own,
                              E::row_sum(paths.x_dy[r])};
      if (E::column(0) == 0) store_record(strip.notes.within + E::row(r), found);
    }
    fold<E::kRowLanesFrom, E::kColumns>(strip.notes.columns[E::first_row() / 16], paths.arriving,
                                        0);
  }

  // Sums columns over the wave's rows. Partners swap halves while they have more than one.
  template <int MASK, int COUNT>
  static AM_DEVICE void fold(float* to, float* values, i32 first) {
    if constexpr (MASK >= E::kRowLanesTo) {
      AM_UNROLL for (int i = 0; i < COUNT; ++i)
        to[E::column(E::value_at(0, first + i))] = values[i];
    } else if constexpr (COUNT == 1) {
      values[0] += shuffle_xor<MASK>(values[0]);
      fold<2 * MASK, 1>(to, values, first);
    } else {
      const bool upper = add_halves<MASK, COUNT>(values);
      fold<2 * MASK, COUNT / 2>(to, values, first + (upper ? COUNT / 2 : 0));
    }
  }

  static AM_DEVICE Patch patch(const Strip<E>& strip, const View<4>& view, i32 rows) {
    return {view.offset(strip.row, strip.head, strip.chunk.start, strip.feature), rows,
            strip.p.layout.headdim - strip.feature};
  }

  // The first launch adds a D that has a value for each feature, and the others what came before.
  static AM_DEVICE void add_the_rest(const Strip<E>& strip, const typename E::Operand& dy,
                                     Sums<E>& dx) {
    const SsdBackwardParams& p = strip.p;
    if (p.is_first && p.d.stride[3] == 0) return;
    const View<4>& view = p.is_first ? p.d : p.carry;
    const Sums<E> more = load_sums<E>(view, patch(strip, view, strip.chunk.used()));
    AM_UNROLL for (int i = 0; i < E::kValues; ++i)
      dx[i] = fma(more[i], p.is_first ? dy[i] : 1.0f, dx[i]);
  }

  // Each wave turns its own rows into runs, through shared memory.
  static AM_DEVICE void write(const Strip<E>& strip, Sums<E>& dx) {
    const SsdBackwardParams& p = strip.p;
    if (!p.is_last) return store_sums(p.carry, patch(strip, p.carry, strip.chunk.length()), dx);
    auto& tile = *shared_memory<typename E::Tile>();
    tile.put(dx.value);
    wave_barrier();
    constexpr u32 kRuns = E::kSize / 8, kRowsAtOnce = kWave / kRuns;
    const u32 lane = afresh(thread_index()) & (kWave - 1), column = lane % kRuns * 8;
    const i32 first = E::first_row() + lane / kRuns,
              count = p.layout.headdim - strip.feature - i32(column);
    const i32 rows = count > 0 ? strip.chunk.length() - first : 0;
    i64 offset =
        p.dx.offset(strip.row, strip.chunk.start + first, strip.head, strip.feature + column);
    if (!E::kFine && p.is_plain) {
      AM_UNROLL for (i32 i = 0; i < 16; i += kRowsAtOnce, offset += kRowsAtOnce * p.dx.stride[1]) {
        const auto run = load_packed<4>(static_cast<const u32*>(tile.run(first + i, column / 8)));
        if (i < rows) store_packed(reinterpret_cast<u32*>(p.dx.as<u16>() + offset), run);
      }
      return;
    }
    AM_NO_UNROLL for (i32 i = 0; i < min(rows, 16);
                      i += kRowsAtOnce, offset += kRowsAtOnce * p.dx.stride[1]) {
      float values[8];
      tile.get_eight(first + i, column, values);
      Eight::write(p.dx, offset, count, values);
    }
  }
};

}  // namespace am::ssd
