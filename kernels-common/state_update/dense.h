// update.h for the usual decode step: one token for each sequence, rounded to nearest, in a pool
// whose tiles are whole and each one run of memory.
//
// A wave's time is mostly its instructions, so here they are few: the state's addresses are
// constants from one pointer, and a row is widened only for its own turn, which leaves the
// registers for more rows in flight.
#pragma once

#include "state_update/update.h"

namespace am::state_update {

template <int PIECE, int ROWS, Bits STATE, bool TIED>
struct DenseLane {
  using Scalars = Lane<PIECE, 1, ROWS, STATE, TIED>;
  using StatePiece = typename Scalars::StatePiece;
  static constexpr int kBytes = STATE == Bits::k32 ? 4 : 2, kPitch = kWave * PIECE * kBytes;

  const StateUpdateParams& p;
  const Scalars own;

  AM_DEVICE u8* tile(i64 slot) const {
    return p.state.data + p.state.offset(slot, own.head) * kBytes + u64(own.tile) * (ROWS * kPitch);
  }

  // Calls the inputs to the L2 cache. One wave asks for what many read: requests for one line
  // queue.
  AM_DEVICE void prefetch_inputs() const {
    const u32 token = own.sequence.index, head = own.head, row = own.own_row();
    const i64 slot = p.sources.present() ? peek_index(p.sources, p.sources.offset(token)) : token;
    if (u64(slot) >= p.slots) return;
    constexpr int kSector = 32;
    AM_UNROLL for (int at = 0; at < ROWS * kPitch; at += kWave * kSector) {
      prefetch(tile(slot) + at + own.lane * kSector);
    }
    const auto ask = [&](const auto& view, i64 offset, bool is_shared) {
      if (view.present() && (!is_shared || own.tile == 0)) Piece<1>::prefetch(view, offset);
    };
    AM_UNROLL for (int r = 0; r < (TIED ? 0 : ROWS); ++r) {
      ask(p.a, p.a.offset(head, own.row(r)) + own.column(0), false);
    }
    ask(p.x, p.x.offset(token, head, row), false);
    ask(p.z, p.z.offset(token, head, row), false);
    if (TIED && own.tile > 0) return;
    ask(p.dt, p.dt.offset(token, head, row), p.dt.stride[2] == 0);
    ask(p.dt_bias, p.dt_bias.offset(head, row), p.dt_bias.stride[1] == 0);
    ask(p.d, p.d.offset(head, row), p.d.stride[1] == 0);
    if (TIED) ask(p.a, p.a.offset(head, row), true);
    const Division group = divide(head, p.heads_per_group);
    if (group.remainder > 0) return;
    ask(p.b, p.b.offset(token, group.quotient) + own.column(0), true);
    ask(p.c, p.c.offset(token, group.quotient) + own.column(0), true);
  }

  AM_DEVICE void run() const {
    const u32 token = own.sequence.index;
    const i64 source = own.sequence.source();
    if (source == Sequence::kNoSlot) return own.write_out(token, 0.0f);
    const u32 within = own.lane * (PIECE * kBytes);
    const u8* const from = tile(source) + within;
    StatePiece stored[ROWS];
    AM_UNROLL for (int r = 0; r < ROWS; ++r) stored[r].fetch_at(p.state.dtype, from + r * kPitch);
    typename Scalars::Step step;
    own.read_step(0, step);

    // With the dtype a constant, no row branches on it.
    float sums[ROWS] = {};
    const auto advance = [&](i32 dtype) {
      u8* const to = tile(step.destination) + within;
      AM_UNROLL for (int r = 0; r < ROWS; ++r) {
        float state[PIECE];
        stored[r].widen(View<1>{nullptr, {}, dtype, 0}, state);
        AM_UNROLL for (int i = 0; i < PIECE; ++i) {
          state[i] = fma(state[i], step.decay[r][TIED ? 0 : i], step.input[r] * step.b[i]);
          sums[r] = fma(state[i], step.c[i], sums[r]);
        }
        if (step.destination != Sequence::kNoSlot)
          StatePiece::write_at(dtype, to + r * kPitch, state);
      }
    };
    STATE == Bits::k32 ? advance(kF32) : p.state.dtype == kBF16 ? advance(kBF16) : advance(kF16);
    wave_barrier();  // Several lanes have read each x, which `out` may be.
    own.write_out(token, (sum_rows<ROWS>(sums, own.lane, own.lanes()) + step.skip) * step.gate);
  }
};

template <int PIECE, int PIECES, int ROWS, Bits STATE, bool TIED>
AM_DEVICE void dense(const StateUpdateParams& p, u32 block, Predecessor predecessor = {}) {
  static_assert(PIECES == 1, "a lane has one piece of a row");
  const u32 wave = block * p.waves_per_block + u32(uniform(thread_index() / kWave));
  if (wave >= p.waves) return;
  const Division tile = divide(wave, p.tiles), head = divide(tile.quotient, p.nheads);
  const Sequence sequence{p, head.quotient};
  const DenseLane<PIECE, ROWS, STATE, TIED> lane{
      p, {p, sequence, head.remainder, tile.remainder, u32(thread_index()) % kWave}};
  if (Predecessor::kMayStillRun && wave < p.early_waves) lane.prefetch_inputs();
  predecessor.await();
  lane.run();
}

}  // namespace am::state_update
