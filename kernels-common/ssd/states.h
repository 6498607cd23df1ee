// The state alone, without outputs. A block walks a row for one tile of one head's state.
//
// Forward uses it for the states at which its segments start. These are the very bits that an
// unbroken walk has there. Backward uses it for the state before every chunk and, walking from the
// end with dout and C in place of x and B, for the gradient of the state after every chunk.
#pragma once

#include "fragments.h"
#include "kept.h"
#include "tiles.h"

namespace am::ssd {

// x^T with each token's column scaled by `weight(step)`.
template <class E, class Weight>
AM_DEVICE typename E::WideOperand weighted(const typename E::Operand& x, const Step* steps, Weight weight) {
  float values[E::kValues];
  each_by_column<E>(steps, [&](int i, const Step& step) { values[i] = x[i] * weight(step); });
  typename E::WideOperand wide;
  wide.set(values);
  return wide;
}

template <class E>
AM_DEVICE float chunk_decay(const Step* steps) { return steps[E::kSize - 1].template from_start<E::kFine>(); }

template <class E>
class States {
 public:
  AM_DEVICE States(const SsdStatesParams& p, u32 block)
      : p(p), n(divide(block, p.n_tiles)), tile(divide(n.quotient, p.p_tiles)), slab_head(divide(tile.quotient, p.heads)),
        part(divide(slab_head.quotient, p.parts)), head(p.first_head + slab_head.remainder),
        row{p.layout, i32(part.quotient)}, reverse(p.keeps_all && part.remainder == 1) {}

  AM_DEVICE void run() {
    if (p.keeps_all) {
      first = reverse ? row.count - 1 : 0, count = row.count;
    } else if (!find_run()) {
      return;
    }
    AM_NO_UNROLL for (i32 i = 0; i < kDepth - 1; ++i) load(i);
    AM_NO_UNROLL for (i32 i = 0; i < count; ++i) {
      if constexpr (kDepth == 1) barrier(), load(i);
      const Chunk chunk = row[index(i)];
      enter(chunk, i);
      await_copies<max(kDepth - 2, 0)>();
      barrier();
      const Stage& stage = shared().stages[u32(i) % kDepth];
      const Step* steps = shared().steps[u32(i) % kDepth];
      typename E::Operand x;
      x.template read<true>(stage[0]);
      const auto left = weighted<E>(x, steps, [&](const Step& step) { return reverse ? step.from_start<E::kFine>() : step.weight; });
      const bool keeps = p.keeps_all && (reverse ? has_after(p.kept, p.layout, chunk) : has_before(p.kept, chunk));
      if (keeps) {
        typename E::Operand rounded;
        rounded.set(state.value);
        rounded.write(shared().outgoing);
      }
      state.scale(chunk_decay<E>(steps));
      state.template add_product<false>(left, stage[1]);
      if constexpr (kDepth > 1) load(i + kDepth - 1);
      if (keeps) keep(chunk);
      E::template await<0>();
      state.receive();
      leave(chunk, i);
    }
  }

 private:
  static constexpr int kDepth = kAsyncCopies ? 5 : 1;
  using Stage = typename E::Tile[2];

  struct Shared {
    Stage stages[kDepth];
    typename E::Tile outgoing;
    Step steps[kDepth][E::kSize];
  };

  static AM_DEVICE Shared& shared() { return *shared_memory<Shared>(); }
  AM_DEVICE i32 index(i32 i) const { return reverse ? first - i : first + i; }
  AM_DEVICE i32 segment_start(i32 k) const { return row.segment_start(k, p.segments); }

  AM_DEVICE Patch patch(const View<4>& view, i64 which) const {
    return state_patch(view, p.layout, which, head, tile.remainder * E::kSize, n.remainder * E::kSize);
  }

  // Part `k` takes the run that starts in segment `k`, as far as the last segment that it reaches.
  AM_DEVICE bool find_run() {
    segment = part.remainder + 1;
    first = row.last_restart(segment_start(segment - 1), min(segment_start(segment) + 1, row.count));
    if (first < 0 || first == segment_start(segment) || segment_start(segment) == row.count) return false;
    i32 last = segment;
    while (segment_start(last + 1) < row.count && row.last_restart(segment_start(last) + 1, segment_start(last + 1) + 1) < 0) ++last;
    count = segment_start(last) - first;
    return true;
  }

  AM_DEVICE void load(i32 i) const {
    if (i < count) {
      const Chunk chunk = row[index(i)];
      const SsdLayout& layout = p.layout;
      const i32 group = divide(head, layout.group_heads).quotient;
      const auto source = [&](int which) {
        return Source{p.tokens[2 * reverse + which], row.index, which ? group : head,
                      i32(which ? n.remainder : tile.remainder) * E::kSize, which ? layout.dstate : layout.headdim};
      };
      load_tiles<E, 2>(layout, chunk, [&](int which) { return &shared().stages[u32(i) % kDepth][which]; }, source);
      load_steps<E>(shared().steps[u32(i) % kDepth], row.steps(head), chunk);
    }
    commit_copies();
  }

  // Makes the state that on the near side of the chunk.
  AM_DEVICE void enter(const Chunk& chunk, i32 i) {
    if (reverse ? !chunk.continues : chunk.origin != kCarried) state = {};
    if (chunk.origin == kPadding) return;
    const i32 given = reverse ? chunk.closes : chunk.origin, last = reverse && i == 0 ? row.index : -1;
    if (given < 0 && last < 0) return;
    AM_NO_UNROLL for (int second = 0; second < 2; ++second) {
      const View<4>& view = second ? p.dfinal : reverse ? p.dends : p.given;
      const i32 which = second ? last : given;
      if (which < 0 || !view.present()) continue;
      const Sums<E> more = load_sums<E>(view, patch(view, which));
      AM_UNROLL for (int j = 0; j < E::kValues; ++j) state[j] += more[j];
    }
  }

  AM_DEVICE void keep(const Chunk& chunk) const {
    u8* to = kept_tile(p.kept, reverse, chunk, slab_head.remainder * p.p_tiles.value + tile.remainder, n.remainder);
    const u8* from = reinterpret_cast<const u8*>(&shared().outgoing);
    wave_barrier();
    each_run_of_strip<E>([&](int at) { store_packed(reinterpret_cast<u32*>(to + at), load_packed<4>(reinterpret_cast<const u32*>(from + at))); });
  }

  AM_DEVICE void leave(const Chunk& chunk, i32 i) {
    i64 which = reverse ? chunk.origin : -1;
    if (!p.keeps_all && index(i) + 1 == segment_start(segment)) which = i64(row.index) * p.parts.value + segment++ - 1;
    if (which >= 0 && p.out.present()) store_sums(p.out, patch(p.out, which), state);
  }

  const SsdStatesParams& p;
  const Division n, tile, slab_head, part;
  const i32 head;
  const Row row;
  const bool reverse;
  i32 first = 0, count = 0, segment = 0;
  Sums<E> state;
};

template <class E>
AM_DEVICE void states(const SsdStatesParams& p, u32 block) { States<E>(p, block).run(); }

}  // namespace am::ssd
