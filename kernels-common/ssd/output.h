// The way out for a chunk's y^T, features by tokens.
//
// A state too large for one launch is taken in slices, and each adds to the float32 sum of those
// before. The last applies the gate, and rounds once. A tensor's layout changes no bit.
#pragma once

#include "fragments.h"
#include "place.h"

namespace am::ssd {

// PLAIN: whether each tensor of 16 bits is known to be made of aligned runs.
template <class E, bool PLAIN>
class Output {
 public:
  // No other wave reads this one's 16 features of the tile of x, so runs can pass through them.
  AM_DEVICE Output(const Place<E>& place, const Chunk& chunk, typename E::Tile& x_tile)
      : place(place), chunk(chunk), x_tile(x_tile) {}

  // Asks the cache for what `finish` will read.
  AM_DEVICE void expect() const {
    if (!p.z.present() && !p.earlier.present()) return;
    const u32 thread = u32(afresh(thread_index())) % E::kThreads;
    const i32 token = thread / 2, feature = thread % 2 * E::kSize / 2;
    if (token >= chunk.used() || feature >= place.features()) return;
    AM_NO_UNROLL for (int which = 0; which < 2; ++which) {
      const View<4>& view = which ? p.z : p.earlier;
      if (view.present())
        prefetch(view.address(place.offset(view, chunk.start + token) + feature * view.stride[3]));
    }
  }

  // The sum of the slices before, if there are any.
  AM_DEVICE Sums<E> earlier() const {
    return p.earlier.present() ? load_floats(p.earlier, chunk.length()) : Sums<E>{};
  }

  // Whether nothing passes through the tile of x.
  static constexpr bool kSparesTile = E::kSplitsCopies;

  static AM_DEVICE void put(typename E::Tile& x_tile, const Sums<E>& y) {
    wave_barrier();
    x_tile.template put<true>(y.value);
  }

  // The chunk of z, laid out as y is. Where the tile is spared, it may be of any tensor like z.
  AM_DEVICE Sums<E> load(const View<4>& view) const {
    if (E::kFine && has_floats(view)) return load_floats(view, chunk.used());
    if constexpr (kSparesTile) return load_sums<E>(turned(view), patch(view, chunk.used()));
    wave_barrier();
    if (PLAIN || (!E::kFine && p.is_plain)) {
      Packed<u32, 4> words[kRunsEach] = {};
      each_run<true>(view, chunk.used(), [&](int i, const Run& run) {
        if (run.count > 0) words[i] = load_packed<4>(run.in(view));
      });
      each_run<true>(view, 0,
                     [&](int i, const Run& run) { store_packed(run.in(x_tile), words[i]); });
    } else {
      each_run<false>(view, chunk.used(), [&](int, const Run& run) {
        float values[8];
        Eight::read(values, view, run.offset, run.count);
        x_tile.put_eight(run.token, run.feature, values);
      });
    }
    wave_barrier();
    typename E::Operand read;
    read.template read<true>(x_tile);
    Sums<E> values;
    AM_UNROLL for (int i = 0; i < E::kValues; ++i) values[i] = read[i];
    return values;
  }

  // Stores y, or else leaves it in the tile and returns true.
  AM_DEVICE bool finish(Sums<E>& y, const Sums<E>& earlier) const {
    if (p.earlier.present()) {
      AM_UNROLL for (int i = 0; i < E::kValues; ++i) y[i] += earlier[i];
    }
    if (p.z.present()) {
      const Sums<E> z = load(p.z);
      AM_UNROLL for (int i = 0; i < E::kValues; ++i) y[i] *= silu(z[i]);
    }
    if (has_floats(p.out)) {
      each_float(p.out, chunk.length(), [&](int i, float* at) { *at = y[i]; });
      return false;
    }
    if constexpr (kSparesTile) {
      store_sums(turned(p.out), patch(p.out, chunk.length()), y);
    } else {
      put(x_tile, y);
    }
    return !kSparesTile;
  }

  // Stores what `finish` left in the tile, where no other team does.
  AM_DEVICE void store_runs() const {
    wave_barrier();
    if (!E::kFine && p.is_plain) {
      each_run<true>(p.out, chunk.length(), [&](int, const Run& run) {
        const auto words = load_packed<4>(run.in(x_tile));
        if (run.count > 0) store_packed(run.in(p.out), words);
      });
      return;
    }
    each_run<false>(p.out, chunk.length(), [&](int, const Run& run) {
      float values[8];
      x_tile.get_eight(run.token, run.feature, values);
      Eight::write(p.out, run.offset, run.count, values);
    });
  }

 private:
  static constexpr int kRunsEach = 2 * E::kSize / kWave;

  // Eight features of one token, of which `count` or more exist.
  struct Run {
    i32 token, feature, count;
    i64 offset;

    AM_DEVICE u32* in(typename E::Tile& tile) const {
      return static_cast<u32*>(tile.run(token, feature / 8));
    }
    AM_DEVICE u32* in(const View<4>& view) const {
      return reinterpret_cast<u32*>(view.as<u16>() + offset);
    }
  };

  static AM_DEVICE bool has_floats(const View<4>& view) {
    return view.dtype == kF32 && view.is_aligned_along(3);
  }

  // The view with features and tokens for its last axes, and the chunk's place in it.
  static AM_DEVICE View<4> turned(const View<4>& view) {
    return {view.data, {0, 0, view.stride[3], view.stride[1]}, view.dtype, 0};
  }
  AM_DEVICE Patch patch(const View<4>& view, i32 tokens) const {
    return {place.offset(view, chunk.start), place.features(), tokens};
  }

  // Calls `visit(i, address)` for each value that exists.
  template <class Visit>
  AM_DEVICE void each_float(const View<4>& view, i32 tokens, Visit visit) const {
    const i32 feature = afresh(E::row(0)), token = afresh(E::column(0));
    u8* at = view.data + 4 * (place.offset(view, chunk.start + token) + feature);
    const i64 pitch = 4 * view.stride[1];
    const auto each = [&](auto exists) {
      AM_UNROLL for (int slot = 0, before = 0; slot < E::kColumns; ++slot) {
        const int column = E::column_step(E::value_at(0, slot));
        at += (column - before) * pitch, before = column;
        AM_UNROLL for (int r = 0; r < E::kRows; ++r) {
          if (exists(r, column))
            visit(E::value_at(r, slot), reinterpret_cast<float*>(at) + r * E::kRowsApart);
        }
      }
    };
    // The checks cost as much as the rest.
    if (E::kSplitsCopies && tokens == E::kSize && place.features() >= E::kSize)
      return each([](int, int) { return true; });
    i32 left[E::kRows];
    AM_UNROLL for (int r = 0; r < E::kRows; ++r)
      left[r] = feature + r * E::kRowsApart < place.features() ? tokens - token : 0;
    each([&](int r, int column) { return column < left[r]; });
  }

  AM_DEVICE Sums<E> load_floats(const View<4>& view, i32 tokens) const {
    Sums<E> values;
    each_float(view, tokens, [&](int i, float* at) { values[i] = *at; });
    return values;
  }

  // Calls `visit(i, run)` for the lane's share of the wave's runs.
  template <bool IS_PLAIN, class Visit>
  AM_DEVICE void each_run(const View<4>& view, i32 tokens, Visit visit) const {
    const u32 lane = afresh(thread_index()) & (kWave - 1);
    const i32 feature = E::first_row() + lane % 2 * 8;
    Run run = {
        i32(lane / 2), feature, 0,
        place.offset(view, chunk.start + lane / 2) + feature * (IS_PLAIN ? 1 : view.stride[3])};
    const auto step = [&](int i) {
      run.count = run.token < tokens ? place.features() - feature : 0;
      visit(i, run);
      run.token += kWave / 2, run.offset += kWave / 2 * view.stride[1];
    };
    if constexpr (IS_PLAIN) {
      AM_UNROLL for (int i = 0; i < kRunsEach; ++i) step(i);
    } else {
      AM_NO_UNROLL for (int i = 0; i < kRunsEach; ++i) step(i);
    }
  }

  const Place<E>& place;
  const SsdForwardParams& p = place.p;
  const Chunk chunk;
  typename E::Tile& x_tile;
};

}  // namespace am::ssd
