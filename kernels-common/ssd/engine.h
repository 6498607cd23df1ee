// The chunk scan is written once, over an engine E that multiplies square tiles of E::kSize.
//
// E::kThreads threads make each call together. A thread holds E::kValues floats of a result: value
// `i` is in row `E::row(E::slot(i))` and column `E::column(i)`. A wave has 16 whole rows.
//
//   Tile, Operand           An input, in shared memory or in registers.
//   WideTile, WideOperand   The same for a computed value, with the digits that its product needs.
//   multiply<T>(...)        Starts adding l r, or l r^T if T, to sums, or overwriting them with it.
//   begin(), end()          Enclose a group of products.
//   await<N>(), receive()   Waits for all but the last N groups, and then takes a result.
//   publish()               Comes between a thread's stores to tiles and the barrier that shares
//                           them. Background copies need none, and it would wait for those in
//                           flight.
//   kFine                   Whether inputs and decays keep more than 16 bits' worth of digits.
#pragma once

#include "engine_fma.h"
#include "engine_matrix.h"

namespace am::ssd {

// An engine of 16 bits for a gated gradient. That is a computed value, so a second tile has the
// remainder that rounding it lost. The plan pads its features to whole runs, so it can be copied.
template <class E>
struct Gated : E {};
template <class E>
constexpr bool kHasRemainder = false;
template <class E>
constexpr bool kHasRemainder<Gated<E>> = true;

// A thread's share of a tile of float32.
template <class E>
struct Sums {
  float value[E::kValues] = {};

  AM_DEVICE float& operator[](int i) { return value[i]; }
  AM_DEVICE float operator[](int i) const { return value[i]; }

  AM_DEVICE void scale(float by) {
    AM_UNROLL for (int i = 0; i < E::kValues; ++i) value[i] *= by;
  }

  // Starts a group that makes the sums those of COUNT products.
  template <bool TRANSPOSED, int COUNT = 1, class Left, class Right>
  AM_DEVICE void set_products(const Left* left, const Right* right) {
    E::begin();
    AM_UNROLL for (int i = 0; i < COUNT; ++i)
      E::template multiply<TRANSPOSED>(value, i == 0, left[i], right[i]);
    E::end();
  }

  // Starts a group that adds one product.
  template <bool TRANSPOSED, class Left, class Right>
  AM_DEVICE void add_product(const Left& left, const Right& right) {
    receive();
    add_another<TRANSPOSED>(left, right);
  }

  // The same, while the sums still wait for the group before.
  template <bool TRANSPOSED, class Left, class Right>
  AM_DEVICE void add_another(const Left& left, const Right& right) {
    E::begin();
    E::template multiply<TRANSPOSED>(value, false, left, right);
    E::end();
  }

  AM_DEVICE void receive() { E::receive(value); }
};

// Calls `visit(i, steps[column])` for each value, reading each column's step once.
template <class E, class Step, class Visit>
AM_DEVICE void each_by_column(const Step* steps, Visit visit) {
  const Step* const own = steps + E::column(0);
  AM_UNROLL for (int slot = 0; slot < E::kColumns; ++slot) {
    const Step& step = own[E::column_step(E::value_at(0, slot))];
    AM_UNROLL for (int row = 0; row < E::kRows; ++row) visit(E::value_at(row, slot), step);
  }
}

}  // namespace am::ssd
