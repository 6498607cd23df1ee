// Decode steps of the selective recurrence, on states that live in a pool:
//
//   step = clamp(softplus(dt + dt_bias), dt_min, dt_max)
//   h    = exp(step * A) * h + step * x * B
//   out  = (sum over dstate of h * C + D * x) * silu(z)
//
// state (slots, nheads, headdim, dstate)    x, dt, z, out (tokens, nheads, headdim)
// A (nheads, headdim, dstate)               B, C (tokens, ngroups, dstate)
// D, dt_bias (nheads, headdim)
//
// A wave owns a tile of neighbouring rows of one head, for all tokens of one sequence; waves share
// nothing. It splits into teams of `lanes` lanes. A team owns ROWS rows, interleaved with the other
// teams' so that each access is one run of memory. A lane holds PIECES pieces of each of them, and
// does the scalar work (step, skip and gate) of one.
//
// A small launch takes as long as its chain of dependent loads, so every load that needs no index
// tensor is issued before any is used. Lanes past an edge read the last element and write nothing.
#pragma once

#include "divisor.h"
#include "math.h"
#include "piece.h"
#include "state_update/rounding.h"

namespace am::state_update {

// The tokens and the slots of one sequence, bounded by the tensors that they index.
struct Sequence {
  static constexpr i64 kNoSlot = -1;

  const StateUpdateParams& p;
  const u32 index;
  u32 first = index, count = 1;

  AM_DEVICE void find_tokens() {
    if (!p.cu_seqlens.present()) return;
    const i64 start = load_index(p.cu_seqlens, p.cu_seqlens.offset(index));
    const i64 end = load_index(p.cu_seqlens, p.cu_seqlens.offset(index + 1));
    first = u32(min(max(start, i64(0)), i64(p.tokens)));
    count = u32(min(max(end, i64(first)), i64(p.tokens))) - first;
  }

  AM_DEVICE i64 slot(const View<2>& slots, u32 columns, u64 column) const {
    if (!slots.present()) return index;
    if (column >= columns) return kNoSlot;
    const i64 slot = load_index(slots, slots.offset(index, u32(column)));
    return u64(slot) < u64(p.slots) && slot != p.null_slot ? slot : kNoSlot;
  }

  AM_DEVICE i64 source() const {
    const i64 accepted = p.accepted.present() ? load_index(p.accepted, p.accepted.offset(index)) : 1;
    return slot(p.sources, p.source_columns, max(accepted, i64(1)) - 1);
  }

  // Where the state goes after the sequence's token `nth`.
  AM_DEVICE i64 destination(u32 nth) const {
    if (p.accepted.present()) return slot(p.destinations, p.destination_columns, nth);
    return nth + 1 == count ? slot(p.destinations, p.destination_columns, 0) : kNoSlot;
  }
};

// Sums ROWS values over a team; a lane gets the sum of row `lane % ROWS`. While several rows are
// left, each exchange also halves their number.
template <int ROWS, int MASK = 1>
AM_DEVICE float sum_rows(float* values, u32 lane, u32 lanes) {
  if constexpr (ROWS == 1) {
    sum_over_lanes<1, MASK>(values, lanes);
    return values[0];
  } else {
    const bool odd = lane & MASK;
    AM_UNROLL for (int i = 0; i < ROWS / 2; ++i) {
      const float even_row = values[2 * i], odd_row = values[2 * i + 1];
      values[i] = (odd ? odd_row : even_row) + shuffle_xor<MASK>(odd ? even_row : odd_row);
    }
    return sum_rows<ROWS / 2, 2 * MASK>(values, lane, lanes);
  }
}

// One lane's part of a tile. STATE is the width of the pool's elements. TIED instances take an A
// that is the same along dstate, as Mamba-2's is, and so need one exp for a row.
template <int PIECE, int PIECES, int ROWS, Bits STATE, bool TIED>
struct Lane {
  static constexpr int kColumns = PIECE * PIECES;
  using StatePiece = Piece<PIECE, STATE>;

  // What one token does to this lane's elements.
  struct Step {
    float decay[ROWS][TIED ? 1 : kColumns], input[ROWS], b[kColumns], c[kColumns];
    float skip, gate;
    i64 destination;
  };

  const StateUpdateParams& p;
  const Sequence& sequence;
  const u32 head, tile, lane;

  AM_DEVICE u32 lanes() const { return 1u << p.log2_lanes; }
  AM_DEVICE u32 member() const { return lane & (lanes() - 1); }
  AM_DEVICE u32 row(u32 nth) const {
    return ((tile * ROWS + nth) * kWave + lane) >> p.log2_lanes;
  }
  AM_DEVICE u32 own_row() const { return row(lane % ROWS); }
  AM_DEVICE u32 column(u32 piece) const { return (piece * lanes() + member()) * PIECE; }
  AM_DEVICE u32 bounded(u32 row) const { return min(row, p.headdim - 1); }

  // The offset of a piece within a row of `view`.
  template <int N>
  AM_DEVICE i64 within(const View<N>& view, u32 piece) const {
    return along_last<PIECE>(view, min(column(piece), p.dstate - PIECE));
  }

  AM_DEVICE void read_step(u32 nth, Step& step) const {
    const u32 token = sequence.first + nth, own = bounded(own_row());
    const u32 group = divide(head, p.heads_per_group).quotient;
    Piece<1> dt, dt_bias, tied_a, x, d, z;
    Piece<PIECE> a[ROWS][PIECES], b[PIECES], c[PIECES];
    dt.fetch(p.dt, p.dt.offset(token, head, own));
    if (p.dt_bias.present()) dt_bias.fetch(p.dt_bias, p.dt_bias.offset(head, own));
    if constexpr (TIED) tied_a.fetch(p.a, p.a.offset(head, own));
    x.fetch(p.x, p.x.offset(token, head, own));
    AM_UNROLL for (int k = 0; k < PIECES; ++k) {
      if constexpr (!TIED) {
        AM_UNROLL for (int r = 0; r < ROWS; ++r) {
          a[r][k].fetch(p.a, p.a.offset(head, bounded(row(r))) + within(p.a, k));
        }
      }
      b[k].fetch(p.b, p.b.offset(token, group) + within(p.b, k));
      c[k].fetch(p.c, p.c.offset(token, group) + within(p.c, k));
    }
    if (p.d.present()) d.fetch(p.d, p.d.offset(head, own));
    if (p.z.present()) z.fetch(p.z, p.z.offset(token, head, own));
    step.destination = sequence.destination(nth);

    const float raw = dt.value_or(p.dt, 0.0f) + dt_bias.value_or(p.dt_bias, 0.0f);
    const float free = p.dt_softplus ? softplus(raw) : raw, input = x.value_or(p.x, 0.0f);
    const float size = free < p.dt_min ? p.dt_min : free > p.dt_max ? p.dt_max : free;
    float shared = size * kLog2e;
    if constexpr (TIED) {
      const float stored = tied_a.value_or(p.a, 0.0f);
      shared = exp2_fast(shared * (p.a_is_log ? -exp_fast(stored) : stored));
    }
    step.skip = p.d.present() ? d.value_or(p.d, 0.0f) * input : 0.0f;
    step.gate = p.z.present() ? silu(z.value_or(p.z, 0.0f)) : 1.0f;
    AM_UNROLL for (int r = 0; r < ROWS; ++r) {
      const i32 owner = lane / ROWS * ROWS + r;
      const float of_row = ROWS == 1 ? shared : shuffle(shared, owner);
      step.input[r] = ROWS == 1 ? size * input : shuffle(size * input, owner);
      if constexpr (TIED) {
        step.decay[r][0] = of_row;
      } else {
        float rate[kColumns];
        AM_UNROLL for (int k = 0; k < PIECES; ++k) a[r][k].widen(p.a, rate + k * PIECE);
        if (p.a_is_log) {
          AM_UNROLL for (int i = 0; i < kColumns; ++i) rate[i] = -exp_fast(rate[i]);
        }
        AM_UNROLL for (int i = 0; i < kColumns; ++i) step.decay[r][i] = exp2_fast(of_row * rate[i]);
      }
    }
    AM_UNROLL for (int k = 0; k < PIECES; ++k) {
      b[k].widen(p.b, step.b + k * PIECE);
      c[k].widen(p.c, step.c + k * PIECE);
    }
  }

  template <bool STOCHASTIC>
  AM_DEVICE void write_state(i64 slot, u32 token, const float (&state)[ROWS][kColumns]) const {
    const i64 start = p.state.offset(slot, head);
    AM_UNROLL for (int r = 0; r < ROWS; ++r) {
      AM_UNROLL for (int k = 0; k < PIECES; ++k) {
        if (row(r) >= p.headdim || column(k) >= p.dstate) continue;
        float piece[PIECE];
        AM_UNROLL for (int i = 0; i < PIECE; ++i) piece[i] = state[r][k * PIECE + i];
        if constexpr (STOCHASTIC) {
          const u32 key = noise_key(p.seed.as<u32>()[0], token, head * p.headdim + row(r));
          AM_UNROLL for (int i = 0; i < PIECE; ++i) {
            piece[i] = round_stochastically(piece[i], scramble(key + column(k) + i));
          }
        }
        const i64 offset = start + bounded(row(r)) * p.state.stride[2] + within(p.state, k);
        StatePiece::write(p.state, offset, piece);
      }
    }
  }

  AM_DEVICE void write_out(u32 token, float value) const {
    if (member() < ROWS && own_row() < p.headdim) {
      store(p.out, p.out.offset(token, head, own_row()), value);
    }
  }

  AM_DEVICE void advance(u32 token, const Step& step, float (&state)[ROWS][kColumns]) const {
    float sums[ROWS] = {};
    AM_UNROLL for (int r = 0; r < ROWS; ++r) {
      AM_UNROLL for (int k = 0; k < PIECES; ++k) {
        float sum = sums[r];
        AM_UNROLL for (int i = k * PIECE; i < (k + 1) * PIECE; ++i) {
          state[r][i] = fma(state[r][i], step.decay[r][TIED ? 0 : i], step.input[r] * step.b[i]);
          sum = fma(state[r][i], step.c[i], sum);
        }
        if (column(k) < p.dstate) sums[r] = sum;
      }
    }
    const float sum = sum_rows<ROWS>(sums, lane, lanes());
    wave_barrier();  // Lanes past an edge have read what others now overwrite.
    if (step.destination != Sequence::kNoSlot) {
      if (STATE != Bits::k32 && p.seed.present()) {
        write_state<true>(step.destination, token, state);
      } else {
        write_state<false>(step.destination, token, state);
      }
    }
    write_out(token, (sum + step.skip) * step.gate);
  }

  // This very lane, since `nth` is below 2^31. The compiler cannot tell, and so does not work out
  // every address ahead of a loop that mostly runs once, which would spill the state.
  AM_DEVICE Lane anew(u32 nth) const {
    const u32 zero = nth >> 31;
    return {p, sequence, head + zero, tile + zero, lane + zero};
  }

  AM_DEVICE void run() const {
    const i64 source = sequence.source();
    if (source == Sequence::kNoSlot || sequence.count == 0) {
      AM_NO_UNROLL for (u32 nth = 0; nth < sequence.count; ++nth) {
        write_out(sequence.first + nth, 0.0f);
      }
      return;
    }
    StatePiece stored[ROWS][PIECES];
    AM_UNROLL for (int r = 0; r < ROWS; ++r) {
      const i64 start = p.state.offset(source, head, bounded(row(r)));
      AM_UNROLL for (int k = 0; k < PIECES; ++k) {
        stored[r][k].fetch(p.state, start + within(p.state, k));
      }
    }
    Step step;
    read_step(0, step);
    float state[ROWS][kColumns];
    AM_UNROLL for (int r = 0; r < ROWS; ++r) {
      AM_UNROLL for (int k = 0; k < PIECES; ++k) stored[r][k].widen(p.state, state[r] + k * PIECE);
    }
    AM_NO_UNROLL for (u32 nth = 0;;) {
      anew(nth).advance(sequence.first + nth, step, state);
      if (++nth == sequence.count) return;
      anew(nth).read_step(nth, step);
    }
  }
};

template <int PIECE, int PIECES, int ROWS, Bits STATE, bool TIED>
AM_DEVICE void update(const StateUpdateParams& p, u32 block) {
  const u32 wave = block * p.waves_per_block + u32(uniform(thread_index() / kWave));
  if (wave >= p.waves) return;
  const auto [any_head, tile] = divide(wave, p.tiles);
  const auto [index, head] = divide(any_head, p.nheads);
  Sequence sequence{p, index};
  sequence.find_tokens();
  Lane<PIECE, PIECES, ROWS, STATE, TIED>{p, sequence, head, tile, u32(thread_index()) % kWave}.run();
}

}  // namespace am::state_update
