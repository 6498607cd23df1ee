// A row's chunks: runs of tokens inside which the state neither restarts nor is asked for.
#pragma once

#include "divisor.h"
#include "math.h"
#include "offsets.h"

namespace am::ssd {

// Where the state before a chunk comes from, if not from the given state of that index.
enum Origin : i32 { kZero = -1, kCarried = -2, kPadding = -3 };

struct alignas(16) Chunk {
  i32 start, end, origin;
  // The range whose last token is this chunk's, or negative.
  i32 closes;
  // Where backward keeps the states on either side of it.
  i32 slot;
  // Whether the next chunk carries the state on.
  i32 continues;
  i32 unused[2];

  AM_DEVICE i32 length() const { return end - start; }
  // The tokens whose inputs count.
  AM_DEVICE i32 used() const { return origin == kPadding ? 0 : end - start; }
};

// What the kernels share about one token of one head. Logarithms are in base 2.
struct alignas(16) Step {
  // The log of the decay from the chunk's start through this token.
  float log;
  float size;
  // The size, times the decay from after this token to the chunk's end.
  float weight;
  // The decay of `log`; or for a fine engine, what rounding `log` to float32 lost.
  float extra;

  template <bool FINE>
  AM_DEVICE float from_start() const {
    return FINE ? exp2_fast(log) : extra;
  }

  // The log of the decay from after `earlier` through this token.
  template <bool FINE>
  AM_DEVICE float log_since(const Step& earlier) const {
    return FINE ? log - earlier.log + (extra - earlier.extra) : log - earlier.log;
  }
};

// What the backward products find about one token of one head.
struct alignas(16) Findings {
  // Part of the gradient of the log of the decay, for this token and each earlier one of its chunk.
  float to_earlier;
  // The gradient of the step's size through the state at the chunk's end, and within the chunk.
  float through_end, within;
  // The gradient of D.
  float skip;

  AM_DEVICE void add(const Findings other) {
    to_earlier += other.to_earlier, through_end += other.through_end, within += other.within,
        skip += other.skip;
  }
};

template <class Record>
AM_DEVICE void store_record(Record* to, const Record& record) {
  store_packed(reinterpret_cast<float*>(to), bit_cast<Packed<float, 4>>(record));
}

// The chunks of packed rows are in a table (schedule.h). Those of plain rows need none.
struct Row {
  const SsdLayout& layout;
  const i32 index;
  const i32 count =
      layout.table.present() ? uniform(layout.counts.as<i32>()[index]) : layout.plain_chunks;

  AM_DEVICE Chunk operator[](i32 k) const {
    if (layout.table.present()) {
      const Chunk c = table()[k];
      return {uniform(c.start),
              uniform(c.end),
              uniform(c.origin),
              uniform(c.closes),
              uniform(c.slot),
              uniform(c.continues),
              {}};
    }
    const i32 start = k * layout.chunk_size;
    return {start,
            min(start + layout.chunk_size, layout.seqlen),
            k == 0 ? index : kCarried,
            -1,
            index * count + k,
            k + 1 < count,
            {}};
  }

  // The last of the chunks [first, end) before which the state restarts, or -1.
  AM_DEVICE i32 last_restart(i32 first, i32 end) const {
    if (!layout.table.present()) return first == 0 ? 0 : -1;
    i32 found = -1;
    AM_NO_UNROLL for (i32 k = first + thread_index() % kWave; k < end; k += kWave) {
      if (table()[k].origin != kCarried) found = k;
    }
    return -wave_min(-found);
  }

  AM_DEVICE Chunk* table() const { return layout.table.as<Chunk>() + i64(index) * layout.seqlen; }

  AM_DEVICE Step* steps(i32 head) const {
    return layout.steps.as<Step>() + (i64(index) * layout.nheads + head) * layout.seqlen;
  }

  // The first chunk of segment `k` of `segments`.
  AM_DEVICE i32 segment_start(i32 k, const Divisor& segments) const {
    return min(i32(divide(count + segments.value - 1, segments).quotient) * k, count);
  }
};

// 2^log if `is_causal`, and otherwise zero. The mask comes first: the other logs would overflow.
AM_DEVICE float causal_decay(float log, bool is_causal) {
  return exp2_fast(is_causal ? log : -1000.0f);
}

}  // namespace am::ssd
