// The team of backward.h that follows the paths through the states at a chunk's two ends.
#pragma once

#include "strip.h"

namespace am::ssd {

// `held` is dB and dC for each tile of the state in turn.
template <class E>
struct Across {
  using Tile = typename E::Tile;

  static AM_DEVICE void work(const Strip<E>& strip, Sums<E>* held) {
    float from_start[E::kRows], weights[E::kRows], entering[E::kRows] = {}, leaving[E::kRows] = {},
                                                   through = 0.0f;
    AM_UNROLL for (int r = 0; r < E::kRows; ++r) {
      const Step step = strip.steps[E::row(r)];
      from_start[r] = step.from_start<E::kFine>(), weights[r] = step.weight;
    }
    AM_UNROLL for (int n = 0; n < kMostTiles<E>; ++n) {
      if (!strip.has(n)) continue;
      Sums<E> db, dc;
      dc.template set_products<false>(&strip.dy(), &strip.before(n));
      if constexpr (kHasRemainder<E>)
        dc.template add_another<false>(strip.remainder(), strip.before(n));
      // With wide operands, the products take turns with the registers.
      if constexpr (E::kFine) {
        E::template await<0>();
        dc.receive();
        add_scaled(held[2 * n + 1], dc, from_start, strip.c(n), entering);
      }
      db.template set_products<false>(&strip.x(), &strip.after(n));
      through += inner_product(strip.before(n), strip.after(n));
      E::template await<0>();
      db.receive();
      if constexpr (!E::kFine)
        dc.receive(), add_scaled(held[2 * n + 1], dc, from_start, strip.c(n), entering);
      add_scaled(held[2 * n], db, weights, strip.b(n), leaving);
    }
    AM_UNROLL for (int r = 0; r < E::kRows; ++r) {
      const float to_end = strip.to_end(strip.steps[E::row(r)]);
      const Packed<float, 2> found = {
          {E::row_sum(entering[r]) * from_start[r], E::row_sum(leaving[r]) * to_end}};
      if (E::column(0) == 0) strip.notes.across[E::row(r)] = found;
    }
    through = wave_sum(through) * strip.steps[E::kSize - 1].template from_start<E::kFine>();
    if (thread_index() % kWave == 0) strip.notes.through_chunk[E::first_row() / 16] = through;
  }

  // Every head multiplies its K by the same B and C, so those products are taken once, of the sum.
  static AM_DEVICE void finish(const Strip<E>& strip, const typename E::WideTile& k_sum,
                               Sums<E>* held, Patch patch, bool adds) {
    typename E::WideOperand k, transposed;
    k.read(k_sum), transposed.template read<true>(k_sum);
    AM_NO_UNROLL for (i32 n = 0; n < strip.p.n_tiles; ++n) {
      held[0].template add_product<false>(k, strip.c(n));
      held[1].template add_product<false>(transposed, strip.b(n));
      E::template await<0>();
      held[0].receive(), held[1].receive();
      if (adds) add_stored(strip.p.db, patch, held[0]), add_stored(strip.p.dc, patch, held[1]);
      store_sums(strip.p.db, patch, held[0]);
      store_sums(strip.p.dc, patch, held[1]);
      patch.offset += E::kSize * strip.p.db.stride[3], patch.columns -= E::kSize;
      held[0] = held[2 * kMostTiles<E> - 2], held[1] = held[2 * kMostTiles<E> - 1];
    }
  }

 private:
  static AM_DEVICE void add_stored(const View<4>& view, const Patch& patch, Sums<E>& sums) {
    const Sums<E> stored = load_sums<E>(view, patch);
    AM_UNROLL for (int i = 0; i < E::kValues; ++i) sums[i] += stored[i];
  }

  // The thread's share of the sum of a * b.
  static AM_DEVICE float inner_product(const Tile& a, const Tile& b) {
    constexpr u32 kRuns = E::kSize / 8;
    const u32 thread = u32(afresh(thread_index())) % E::kThreads;
    float sums[2] = {};
    AM_UNROLL for (u32 row = 0; row < E::kSize; row += E::kThreads / kRuns) {
      float left[8], right[8];
      a.get_eight(row + thread / kRuns, thread % kRuns * 8, left);
      b.get_eight(row + thread / kRuns, thread % kRuns * 8, right);
      AM_UNROLL for (int i = 0; i < 8; ++i) sums[i % 2] = fma(left[i], right[i], sums[i % 2]);
    }
    return sums[0] + sums[1];
  }

  // total += product * its row's weight. `dots` gains the lane's share of each row of product *
  // tile.
  static AM_DEVICE void add_scaled(Sums<E>& total, const Sums<E>& product, const float* weights,
                                   const Tile& tile, float* dots) {
    typename E::Operand other;
    other.read(tile);
    AM_UNROLL for (int i = 0; i < E::kValues; ++i) {
      total[i] = fma(product[i], weights[E::slot(i)], total[i]);
      dots[E::slot(i)] = fma(product[i], other[i], dots[E::slot(i)]);
    }
  }
};

}  // namespace am::ssd
