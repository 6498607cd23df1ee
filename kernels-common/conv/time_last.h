// The bulk, where tokens are neighbours in memory.
//
// A block owns one channel and `span` pieces, numbered through all the rows. A thread owns pieces
// of TOKENS tokens, and reads the tokens around them again, from the cache. A row's pieces start
// where its result has a 16-byte boundary, so rows of any length move in whole vectors.
// Without MASKED every tap counts: the filter is WIDTH wide, and there are no marks.
#pragma once

#include "conv/filter.h"
#include "conv/marks.h"

namespace am::conv::time_last {

// The pieces that a thread has in flight.
constexpr int kPieces = 2;

// One channel's tokens of one row, in pieces that start at `t` or a whole halo from it.
template <Bits BITS>
class Line {
 public:
  AM_DEVICE Line(const View<3>& view, i32 row, i32 channel, i32 t, i32 seqlen)
      : view(view), offset(view.offset(row, channel, t)), t(t), seqlen(seqlen) {
    const u32 bytes = Piece<1, BITS>::is_wide(view.dtype) ? 4 : 2;
    aligned = view.stride[2] == 1 && (u32(u64(view.data)) + u32(offset) * bytes) % 16 == 0;
  }

  template <int COUNT>
  AM_DEVICE void fetch(Piece<COUNT, BITS>& piece, i32 shift) const {
    const i32 start = t + shift;
    if (aligned && start >= 0 && start + COUNT <= seqlen) {
      piece.fetch(view, offset + shift);
    } else if (start + COUNT > 0 && start < seqlen) {
      piece.gather(view, offset + shift * view.stride[2], view.stride[2], -start, seqlen - start);
    }
  }

  template <int COUNT>
  AM_DEVICE void write(const float* values) const {
    if (aligned && t >= 0 && t + COUNT <= seqlen) {
      Piece<COUNT, BITS>::write(view, offset, values);
    } else {
      Piece<COUNT, BITS>::scatter(view, offset, view.stride[2], -t, seqlen - t, values);
    }
  }

 private:
  const View<3>& view;
  i64 offset;
  i32 t, seqlen;
  bool aligned;
};

struct Place {
  i32 row, t;
};

template <int TOKENS, Bits BITS>
AM_DEVICE Place locate(const ConvBulkParams& p, i32 channel, u32 piece) {
  const Division at = divide(piece, p.per_row);
  const u32 bytes = Piece<1, BITS>::is_wide(p.out.dtype) ? 4 : 2;
  const u32 start = u32(u64(p.out.data)) / bytes + u32(p.out.offset(at.quotient, channel));
  return {i32(at.quotient), i32(at.remainder * TOKENS - (start & p.phase_mask))};
}

// The sum before the activation of the token at `x`.
template <int WIDTH>
AM_DEVICE float convolve(const Taps<1, WIDTH>& taps, const float* x, i32 mark) {
  float sum = taps.bias[0];
  AM_UNROLL for (int age = 0; age < WIDTH; ++age) {
    if (age < mark) sum = fma(taps.weight[age][0], x[-age], sum);
  }
  return sum;
}

template <int TOKENS, Bits BITS, int WIDTH, bool MASKED>
AM_DEVICE void forward(const ConvBulkParams& p, u32 block) {
  const Division at = divide(block, p.tiles);
  const i32 channel = at.quotient;
  const u32 first = at.remainder * p.span + thread_index();
  Place places[kPieces];
  Piece<WIDTH, BITS> before[kPieces];
  Piece<TOKENS, BITS> own[kPieces];
  AM_UNROLL for (int i = 0; i < kPieces; ++i) {
    if (first + i * p.threads >= p.items) break;
    places[i] = locate<TOKENS, BITS>(p, channel, first + i * p.threads);
    const Line<BITS> line(p.x, places[i].row, channel, places[i].t, p.seqlen);
    line.fetch(own[i], 0);
    line.fetch(before[i], -WIDTH);
  }
  const Taps<1, WIDTH> taps(p.filter, channel);

  AM_UNROLL for (int i = 0; i < kPieces; ++i) {
    if (first + i * p.threads >= p.items) break;
    RowMarks::Several<TOKENS> marks = {};
    if constexpr (MASKED) marks = RowMarks(p, places[i].row).several<TOKENS>(places[i].t);
    float x[WIDTH + TOKENS], out[TOKENS];
    before[i].widen(p.x, x);
    own[i].widen(p.x, x + WIDTH);
    AM_UNROLL for (int t = 0; t < TOKENS; ++t) {
      const i32 mark = MASKED ? marks[t] : WIDTH;
      out[t] = mark > 0 ? convolve(taps, x + WIDTH + t, mark) : 0.0f;
    }
    activate_all<TOKENS>(p.filter, out);
    Line<BITS>(p.out, places[i].row, channel, places[i].t, p.seqlen).template write<TOKENS>(out);
  }
}

// What the gradients of one piece need.
template <int TOKENS, Bits BITS, int WIDTH>
struct Neighbourhood {
  Place place;
  Piece<WIDTH, BITS> x_before, x_after, dout_after;
  Piece<TOKENS, BITS> x_own, dout_own;

  AM_DEVICE void fetch(const ConvBulkParams& p, i32 channel, u32 piece) {
    place = locate<TOKENS, BITS>(p, channel, piece);
    const Line<BITS> x(p.x, place.row, channel, place.t, p.seqlen);
    x.fetch(x_own, 0);
    x.fetch(x_before, -WIDTH);
    x.fetch(x_after, TOKENS);
    const Line<BITS> dout(p.dout, place.row, channel, place.t, p.seqlen);
    dout.fetch(dout_own, 0);
    dout.fetch(dout_after, TOKENS);
  }

  // Writes dx, and adds to `sums`: the weights' gradients by age, then the bias's.
  template <bool MASKED>
  AM_DEVICE void differentiate(const ConvBulkParams& p, i32 channel, const Taps<1, WIDTH>& taps,
                               float* sums) const {
    constexpr int kOutputs = TOKENS + WIDTH - 1;
    RowMarks::Several<kOutputs> marks = {};
    if constexpr (MASKED) marks = RowMarks(p, place.row).several<kOutputs>(place.t);
    float x[TOKENS + 2 * WIDTH], gradient[TOKENS + WIDTH], dx[TOKENS] = {};
    x_before.widen(p.x, x);
    x_own.widen(p.x, x + WIDTH);
    x_after.widen(p.x, x + WIDTH + TOKENS);
    dout_own.widen(p.x, gradient);
    dout_after.widen(p.x, gradient + TOKENS);
    if (p.filter.silu) {
      AM_UNROLL for (int t = 0; t < kOutputs; ++t) {
        gradient[t] *= silu_slope_at(convolve(taps, x + WIDTH + t, MASKED ? marks[t] : WIDTH));
      }
    }
    AM_UNROLL for (int t = 0; t < kOutputs; ++t) {
      AM_UNROLL for (int age = 0; age < WIDTH; ++age) {
        if (MASKED && age >= marks[t]) continue;
        if (t >= age && t - age < TOKENS) dx[t - age] = fma(taps.weight[age][0], gradient[t], dx[t - age]);
        if (t < TOKENS) sums[age] = fma(gradient[t], x[WIDTH + t - age], sums[age]);
        if (t < TOKENS && age == 0) sums[WIDTH] += gradient[t];
      }
    }
    Line<BITS>(p.out, place.row, channel, place.t, p.seqlen).template write<TOKENS>(dx);
  }
};

template <int TOKENS, Bits BITS, int WIDTH, bool MASKED>
AM_DEVICE void backward(const ConvBulkParams& p, u32 block) {
  constexpr int kInFlight = BITS == Bits::kAny ? 1 : kPieces;
  const Division at = divide(block, p.tiles);
  const i32 channel = at.quotient, part = at.remainder;
  const u32 end = min(p.items, (part + 1) * p.span);
  const Taps<1, WIDTH> taps(p.filter, channel);
  float sums[WIDTH + 1] = {};
  AM_NO_UNROLL for (u32 first = part * p.span + thread_index(); first < end; first += kInFlight * p.threads) {
    Neighbourhood<TOKENS, BITS, WIDTH> pieces[kInFlight];
    AM_UNROLL for (int i = 0; i < kInFlight; ++i) {
      if (first + i * p.threads < end) pieces[i].fetch(p, channel, first + i * p.threads);
    }
    AM_UNROLL for (int i = 0; i < kInFlight; ++i) {
      if (first + i * p.threads < end) pieces[i].template differentiate<MASKED>(p, channel, taps, sums);
    }
  }

  float* of_waves = shared_memory<float>();
  AM_UNROLL for (int i = 0; i <= WIDTH; ++i) {
    const float sum = wave_sum(sums[i]);
    if (thread_index() % kWave == 0) of_waves[thread_index() / kWave * (WIDTH + 1) + i] = sum;
  }
  barrier();
  const i32 age = thread_index();
  if (age > WIDTH) return;
  float total = 0.0f;
  for (u32 wave = 0; wave < p.threads / kWave; ++wave) total += of_waves[wave * (WIDTH + 1) + age];
  if (age < p.filter.width) {
    store(p.dweight, p.dweight.offset(part, channel, p.filter.width - 1 - age), total);
  } else if (age == WIDTH && p.dbias.present()) {
    store(p.dbias, p.dbias.offset(part, channel), total);
  }
}

}  // namespace am::conv::time_last
