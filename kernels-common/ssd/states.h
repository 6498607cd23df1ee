// The state alone, without outputs. A block walks a row for one tile of one head's state.
//
// Forward uses it for the states at which its segments start. These are the very bits that an
// unbroken walk has there. Backward uses it for the state before every chunk and, walking from the
// end with dout and C in place of x and B, for the gradient of the state after every chunk.
#pragma once

#include "fragments.h"
#include "kept.h"
#include "tiles.h"
#include "update.h"

namespace am::ssd {

template <class E>
class States {
 public:
  AM_DEVICE States(const SsdStatesParams& p, u32 block)
      : p(p),
        n(divide(block, p.n_tiles)),
        tile(divide(n.quotient, p.p_tiles)),
        slab_head(divide(tile.quotient, p.heads)),
        part(divide(slab_head.quotient, p.parts)),
        head(p.first_head + slab_head.remainder),
        row{p.layout, i32(part.quotient)},
        reverse(p.keeps_all && part.remainder == 1) {}

  AM_DEVICE void run() {
    if (p.keeps_all) {
      first = reverse ? row.count - 1 : 0, count = row.count;
    } else if (!find_run()) {
      return;
    }
    AM_NO_UNROLL for (i32 i = 0; i < kDepth - 1; ++i) load(i, i);
    AM_NO_UNROLL for (i32 i = 0; i < count; ++i) {
      if constexpr (kDepth == 1) barrier(), load(i, 0);
      const Chunk chunk = row[index(i)];
      enter(chunk, i);
      const bool keeps =
          p.keeps_all && (reverse ? has_after(p.kept, p.layout, chunk) : has_before(p.kept, chunk));
      await_copies<max(kDepth - 2, 0)>();
      barrier();
      split_copies<E>(
          p.layout, 2, [&](int which) { return shared().stages[now] + which; },
          [&](int which) { return p.tokens[2 * reverse + which].dtype; });
      advance(factor(now), keeps, chunk.slot, [&] { load(i + kDepth - 1, spare); });
      leave(chunk, i);
      if constexpr (kDepth > 2 && !E::kFine) {
        if (!p.layout.table.present() && p.layout.copyable) hurry(i);
      }
    }
  }

 private:
  // With five stages of the largest tiles, a unit would hold one block or none.
  static constexpr int kDepth = !kAsyncCopies                        ? 1
                                : sizeof(typename E::Tile) > 8 << 10 ? 2
                                                                     : 5 - kHasRemainder<E>;
  using Stage = typename E::Tile[2 + kHasRemainder<E>];

  struct Field {
    float value, others[3];
  };

  struct Shared {
    Stage stages[kDepth];
    typename E::Tile outgoing;
    Step steps[kDepth][E::kSize];
  };

  static AM_DEVICE Shared& shared() { return *shared_memory<Shared>(); }
  AM_DEVICE i32 index(i32 i) const { return reverse ? first - i : first + i; }
  AM_DEVICE i32 segment_start(i32 k) const { return row.segment_start(k, p.segments); }

  AM_DEVICE Patch patch(const View<4>& view, i64 which) const {
    return state_patch(view, p.layout, which, head, tile.remainder * E::kSize,
                       n.remainder * E::kSize);
  }

  // Part `k` takes the run that starts in segment `k`, as far as the last segment that it reaches.
  AM_DEVICE bool find_run() {
    segment = part.remainder + 1;
    first =
        row.last_restart(segment_start(segment - 1), min(segment_start(segment) + 1, row.count));
    if (first < 0 || first == segment_start(segment) || segment_start(segment) == row.count)
      return false;
    i32 last = segment;
    while (segment_start(last + 1) < row.count &&
           row.last_restart(segment_start(last) + 1, segment_start(last + 1) + 1) < 0)
      ++last;
    count = segment_start(last) - first;
    return true;
  }

  // x and B, or the output's gradient and C.
  AM_DEVICE Source source(int which) const {
    const SsdLayout& layout = p.layout;
    if (which == 0)
      return {p.tokens[2 * reverse], row.index, head, i32(tile.remainder) * E::kSize,
              layout.headdim};
    const i32 group = divide(head, layout.group_heads).quotient;
    return {p.tokens[2 * reverse + 1], row.index, group, i32(n.remainder) * E::kSize,
            layout.dstate};
  }

  AM_DEVICE void copy(const Chunk& chunk, i32 stage) const {
    AM_UNROLL for (int which = 0; which < 2; ++which)
      streams[which].copy(shared().stages[stage][which], chunk);
    copy_the_rest(chunk, stage);
  }

  AM_DEVICE void copy_the_rest(const Chunk& chunk, i32 stage) const {
    if constexpr (kHasRemainder<E>) {
      if (reverse) remainders.copy(shared().stages[stage][2], chunk);
    }
    load_steps<E>(shared().steps[stage], all_steps, chunk);
  }

  AM_DEVICE void load(i32 i, i32 stage) const {
    if (i < count) {
      const Chunk chunk = row[index(i)];
      if (p.layout.copyable) {
        copy(chunk, stage);
      } else {
        convert_tiles<E>(
            2, chunk, [&](int which) { return shared().stages[stage] + which; },
            [&](int which) { return source(which); });
        copy_the_rest(chunk, stage);
      }
    }
    commit_copies();
  }

  AM_DEVICE typename E::WideOperand factor(i32 stage) const {
    const Step* steps = shared().steps[stage];
    typename E::Operand x;
    x.template read<true>(shared().stages[stage][0]);
    // One field or another of each step, without a choice for each.
    const float* const fields = !reverse ? &steps->weight : E::kFine ? &steps->log : &steps->extra;
    const auto weigh = [&](const auto& values) {
      return weighted<E>(values, reinterpret_cast<const Field*>(fields), [&](const Field& field) {
        return E::kFine && reverse ? exp2_fast(field.value) : field.value;
      });
    };
    if constexpr (kHasRemainder<E>) {
      typename E::Operand rest = {};
      if (reverse) rest.template read<true>(shared().stages[stage][2]);
      Sums<E> whole;
      AM_UNROLL for (int i = 0; i < E::kValues; ++i) whole[i] = x[i] + rest[i];
      return weigh(whole);
    } else {
      return weigh(x);
    }
  }

  AM_DEVICE i32 next_stage() const { return now + 1 == kDepth ? 0 : now + 1; }

  // Takes the state through the chunk in stage `now`. `refill` loads stage `spare` meanwhile.
  template <class Refill>
  AM_DEVICE void advance(const typename E::WideOperand& left, bool keeps, i32 slot, Refill refill) {
    if (keeps) shared().outgoing.put(state.value);
    if constexpr (E::kDrifts) refill();
    update<E, 1>(&state, left, shared().stages[now] + 1, shared().steps[now], [&] {
      if constexpr (kDepth > 1 && !E::kDrifts) refill();
      if (keeps) keep(slot);
    });
    spare = now, now = next_stage();
    E::template await<0>();
    state.receive();
  }

  // A walk is as slow as its instructions are many, so the inner chunks of a plain row, which are
  // whole and neither start nor end anything, have a loop of their own. It takes those after chunk
  // `i` in pairs, and makes each one's factor during the product of the one before.
  AM_DEVICE void hurry(i32& i) {
    const i32 until = min(count - kDepth, p.keeps_all ? count : segment * segment_length - 1);
    if (i + 2 >= until) return;
    await_copies<kDepth - 2>();
    barrier();
    typename E::WideOperand lefts[2] = {factor(now)};
    AM_NO_UNROLL do {
      AM_UNROLL for (int turn = 0; turn < 2; ++turn) {
        ++i;
        await_copies<kDepth - 3>();
        barrier();
        advance(lefts[turn], p.keeps_all, row.index * row.count + index(i), [&] {
          lefts[1 - turn] = factor(next_stage());
          const i32 start = index(i + kDepth - 1) * E::kSize;
          copy({start, start + E::kSize, kCarried, -1, 0, true, {}}, spare);
          commit_copies();
        });
      }
    } while (i + 2 < until);
  }

  // Makes the state that on the near side of the chunk.
  AM_DEVICE void enter(const Chunk& chunk, i32 i) {
    if (reverse ? !chunk.continues : chunk.origin != kCarried) state = {};
    if (chunk.origin == kPadding) return;
    const i32 given = reverse ? chunk.closes : chunk.origin,
              last = reverse && i == 0 ? row.index : -1;
    if (given < 0 && last < 0) return;
    AM_NO_UNROLL for (int second = 0; second < 2; ++second) {
      const View<4>& view = second ? p.dfinal : reverse ? p.dends : p.given;
      const i32 which = second ? last : given;
      if (which < 0 || !view.present()) continue;
      const Sums<E> more = load_sums<E>(view, patch(view, which));
      AM_UNROLL for (int j = 0; j < E::kValues; ++j) state[j] += more[j];
    }
  }

  AM_DEVICE void keep(i32 slot) const {
    u8* to = first_kept + slot * (4 * p.kept.tiles.stride[0]);
    const u8* from = reinterpret_cast<const u8*>(&shared().outgoing);
    wave_barrier();
    each_run_of_strip<E>([&](int at) {
      store_packed(reinterpret_cast<u32*>(to + at),
                   load_packed<4>(reinterpret_cast<const u32*>(from + at)));
    });
  }

  AM_DEVICE void leave(const Chunk& chunk, i32 i) {
    i64 which = reverse ? chunk.origin : -1;
    if (!p.keeps_all && index(i) + 1 == segment * segment_length)
      which = i64(row.index) * p.parts.value + segment++ - 1;
    if (which >= 0 && p.out.present()) store_sums(p.out, patch(p.out, which), state);
  }

  const SsdStatesParams& p;
  const Division n, tile, slab_head, part;
  const i32 head;
  const Row row;
  const bool reverse;
  const Stream<E> streams[2] = {{source(0), u32(thread_index())}, {source(1), u32(thread_index())}};
  const Stream<E> remainders{source(0).in(p.remainder), u32(thread_index())};
  const Step* const all_steps = row.steps(head);
  u8* const first_kept = kept_tile(
      p.kept, reverse, 0, slab_head.remainder* p.p_tiles.value + tile.remainder, n.remainder);
  const i32 segment_length = segment_start(1);
  i32 first = 0, count = 0, segment = 0, now = 0, spare = kDepth - 1;
  Sums<E> state;
};

template <class E>
AM_DEVICE void states(const SsdStatesParams& p, u32 block) {
  States<E>(p, block).run();
}

}  // namespace am::ssd
