// What the forward and backward norms share: how threads divide a segment, and how they sum it.
//
// A segment is one group of one row: the features that share their statistics. A team of threads
// owns it: a power of two within a wave, or whole waves, and a block may have several teams. The
// segment is cut into pieces, dealt round the team. Lanes past its end read its last piece.
#pragma once

#include "divisor.h"
#include "math.h"
#include "piece.h"

namespace am::norm {

// The numbers of `Side` in src/ops/norm/mod.rs: what the second tensor of a call is for.
enum Side : i32 { kNone = 0, kResidual = 1, kGateFirst = 2, kGateLast = 3 };

// Shared memory starts with two banks of wave totals; `TOTALS_BYTES` in gpu.rs is their size.
constexpr int kMostWaves = 16, kMostSums = 2, kTotals = 2 * kMostSums * kMostWaves;

// A thread holds PIECES pieces of PIECE elements: a tile. A STREAMED segment may have any number
// of tiles, and is read again for each pass over it; any other has one, and stays in registers.
template <int PIECE, int PIECES, bool STREAMED>
struct Team {
  const NormLayout& layout;
  u32 member, group, index;
  u32 batch = 0, token = 0, tile = 0, bank = 0;

  // `index` numbers the teams of the grid that have the same group.
  AM_DEVICE Team(const NormLayout& layout, u32 block) : layout(layout) {
    const Division in_block = divide(thread_index(), layout.team);
    const Division in_grid = divide(block * layout.teams_per_block + in_block.quotient, layout.groups);
    member = in_block.remainder;
    group = in_grid.remainder;
    index = in_grid.quotient;
  }

  // Turns to `row`, or to the last row if there is no such one.
  AM_DEVICE void seek(u32 row) {
    const Division at = divide(min(row, layout.rows - 1), layout.seqlen);
    batch = at.quotient;
    token = at.remainder;
  }

  AM_DEVICE u32 column(u32 piece) const { return tile + (piece * layout.team.value + member) * PIECE; }
  AM_DEVICE bool has(u32 piece) const { return column(piece) < layout.width; }
  AM_DEVICE u32 feature(u32 piece) const {
    return group * layout.width + min(column(piece), layout.width - PIECE);
  }

  AM_DEVICE i64 offset(const View<1>& view, u32 piece) const {
    return along_last<PIECE>(view, feature(piece));
  }
  AM_DEVICE i64 offset(const View<3>& view, u32 piece) const {
    return view.offset(batch, token) + along_last<PIECE>(view, feature(piece));
  }

  template <Bits BITS, int N>
  AM_DEVICE void fetch(const View<N>& view, Piece<PIECE, BITS> (&pieces)[PIECES]) const {
    AM_UNROLL for (int k = 0; k < PIECES; ++k) pieces[k].fetch(view, offset(view, k));
  }

  // One pass over the segment. `read` fills the registers, which only a streamed team needs.
  template <class Read, class Use>
  AM_DEVICE void for_each_tile(Read read, Use use) {
    if constexpr (STREAMED) {
      AM_NO_UNROLL for (tile = 0; tile < layout.width; tile += layout.team.value * PIECE * PIECES) {
        read();
        use();
      }
    } else {
      use();
    }
  }

  // Turns each member's COUNT partial sums into means over the segment, in a fixed order.
  template <int COUNT>
  AM_DEVICE void average(float* sums) {
    sum_over_lanes<COUNT>(sums, layout.team.value);
    if (layout.team.value > kWave) {
      // With two banks, no wave can overwrite totals that a slower one has yet to read.
      float* totals = shared_memory<float>() + bank * kMostSums * kMostWaves +
                      (thread_index() - member) / kWave;
      bank ^= 1;
      if (member % kWave == 0) {
        AM_UNROLL for (int i = 0; i < COUNT; ++i) totals[i * kMostWaves + member / kWave] = sums[i];
      }
      barrier();
      const u32 wave = member % kMostWaves;
      AM_UNROLL for (int i = 0; i < COUNT; ++i) {
        sums[i] = wave < layout.team.value / kWave ? totals[i * kMostWaves + wave] : 0.0f;
      }
      sum_over_lanes<COUNT, 1, kMostWaves>(sums, kMostWaves);
    }
    AM_UNROLL for (int i = 0; i < COUNT; ++i) sums[i] *= layout.inverse_width;
  }
};

}  // namespace am::norm
