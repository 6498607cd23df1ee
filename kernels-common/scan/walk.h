// Which channels a block scans, and how a sequence is cut into tiles of steps.
#pragma once

#include "divisor.h"
#include "offsets.h"

namespace am::scan {

constexpr i32 kThreads = 128;
constexpr i32 kCheckpointSteps = 32;

// A block's channels. They lie in one band, a run that has one group of B and one of C.
struct Channels {
  i32 first, count;
  u32 band, block_in_band, b_group, c_group;
};

AM_DEVICE Channels channels_of(const ScanInputs& in, u32 channel_block, i32 per_block) {
  const Division band = divide(channel_block, in.band_blocks);
  const i32 within = band.remainder * per_block;
  return {i32(band.quotient) * in.band + within,
          min(in.band - within, per_block),
          band.quotient,
          band.remainder,
          divide(band.quotient, in.b_bands).quotient,
          divide(band.quotient, in.c_bands).quotient};
}

// Jobs `sequences` and `sequences + 1` are the padding before the first offset and after the last.
AM_DEVICE Range positions_of(const ScanInputs& in, i32 job) {
  if (!in.cu_seqlens.present()) return {i64(job) * in.seqlen, i64(job + 1) * in.seqlen};
  return packed_range(in.cu_seqlens, in.sequences, job, i64(in.batch) * in.seqlen);
}

// The steps [lo, hi) of a window that starts at step `base` of a row. All belong to one run.
struct Tile {
  i32 row, base, lo, hi;
  bool padding;
  // Whether the state is zero before step `lo`.
  bool restarts;

  // The steps whose inputs count end here.
  AM_DEVICE i32 used_end() const { return padding ? lo : hi; }
};

// Whether a tile is whole, in a problem whose tokens are plain: see `ScanInputs::plain`.
template <int STEPS>
AM_DEVICE bool is_plain(const ScanInputs& in, const Tile& tile) {
  return in.plain && tile.lo == 0 && tile.used_end() == STEPS;
}

// The place between two steps of a sequence. It moves a tile at a time.
class Cursor {
 public:
  AM_DEVICE Cursor(const ScanInputs& in, i32 job, i64 sequence_begin, i64 position)
      : position(position), in(in), begin(sequence_begin), unused(job >= in.sequences) {
    row = in.cu_seqlens.present()
              ? (position < in.seqlen ? 0 : i32(u64(position) / u32(max(in.seqlen, 1))))
              : job;
    step = i32(position - i64(row) * in.seqlen);
  }

  // The next tile, which ends by position `limit`. Its window starts on a multiple of 16.
  template <int STEPS>
  AM_DEVICE Tile advance(i64 limit) {
    if (step == in.seqlen) ++row, step = 0;
    const i32 base = step & ~15;
    i32 end = i32(min(i64(min(base + STEPS, in.seqlen)), step + limit - position));
    if (in.seq_idx.present()) end = step + run_length<1>(in.seq_idx, row, step, end - step);
    const Tile tile = describe(base, step, end, position);
    position += end - step;
    step = end;
    return tile;
  }

  // The tile before, which starts at position `limit` or later, between two checkpoints.
  AM_DEVICE Tile retreat(i64 limit) {
    if (step == 0) --row, step = in.seqlen;
    const i32 base = (step - 1) & -kCheckpointSteps, end = step;
    step = i32(max(i64(base), end + limit - position));
    if (in.seq_idx.present()) step = end - run_length<-1>(in.seq_idx, row, end - 1, end - step);
    position -= end - step;
    return describe(base, step, end, position);
  }

  AM_DEVICE i32 step_in_row() const { return step; }

  i64 position;

 private:
  AM_DEVICE Tile describe(i32 base, i32 from, i32 to, i64 first_position) const {
    bool padding = unused, restarts = from == 0 && first_position > begin;
    if (in.seq_idx.present()) {
      const i64 id = load_index(in.seq_idx, in.seq_idx.offset(row, from));
      padding = uniform(id < 0);
      restarts = uniform(load_index(in.seq_idx, in.seq_idx.offset(row, max(from - 1, 0))) != id);
    }
    return {row, base, from - base, to - base, padding, restarts || padding};
  }

  const ScanInputs& in;
  const i64 begin;
  const bool unused;
  i32 row, step;
};

// A thread's place in a block where LANES lanes share a channel's steps. Neighbouring lanes take
// the same steps of two channels, which halves the cost of reading B and C from shared memory.
template <int LANES>
struct Lane {
  static constexpr int kApart = LANES < 32 ? 2 : 1;
  static constexpr int kWidth = LANES * kApart;

  const i32 time = u32(thread_index()) / kApart % LANES;
  const i32 channel = u32(thread_index()) / kWidth * kApart + u32(thread_index()) % kApart;
};

}  // namespace am::scan
