// The bulk, where tokens are neighbours in memory.
//
// A block owns one channel and `span` items, numbered through all the rows. An item is a thread's
// kPieces pieces of TOKENS tokens; it reads the tokens around them again, from the cache. A row's
// pieces start where its result has a 16-byte boundary, so rows of any length move in vectors.
// Without MASKED every tap counts: the filter is WIDTH wide, and there are no marks.
#pragma once

#include "conv/filter.h"
#include "conv/marks.h"

namespace am::conv::time_last {

// Groups of kGroup lanes take neighbouring pieces, kPieces times over.
constexpr int kPieces = 2, kGroup = 8;
// A forward block has at most 2^kBlockBits threads.
constexpr int kBlockBits = 7;

// Where an item begins.
struct Place {
  i32 row, channel, t;
};

template <int TOKENS, Bits BITS>
AM_DEVICE Place locate(const ConvBulkParams& p, i32 channel, u32 item) {
  const Division at = divide(item, p.per_row);
  const u32 piece = at.remainder / kGroup * (kGroup * kPieces) + at.remainder % kGroup;
  const u32 start = u32(u64(p.out.data)) / Piece<1, BITS>::bytes(p.x.dtype) + u32(p.out.offset(at.quotient, channel));
  return {i32(at.quotient), channel, i32(piece * TOKENS - (start & p.phase_mask))};
}

// One tensor's tokens from a place on. All those of a pass have the dtype of x.
template <Bits BITS>
class Line {
 public:
  AM_DEVICE Line(const ConvBulkParams& p, const View<3>& tensor, const Place& place)
      : view{tensor.data, {tensor.stride[2]}, p.x.dtype, 0}, from(-place.t), until(p.seqlen - place.t) {
    offset = tensor.offset(place.row, place.channel, place.t);
    const u32 address = u32(u64(view.data)) + u32(offset) * Piece<1, BITS>::bytes(view.dtype);
    whole_until = view.stride[0] == 1 && address % 16 == 0 ? until : from;
  }

  AM_DEVICE bool starts_at(i32 shift) const { return shift == from; }
  AM_DEVICE bool ends_at(i32 shift) const { return shift == until; }
  // Whether the tokens [first, end) exist, and move as vectors.
  AM_DEVICE bool is_whole(i32 first, i32 end) const { return first >= from && end <= whole_until; }

  template <int COUNT>
  AM_DEVICE void fetch_whole(Piece<COUNT, BITS>& piece, i32 shift) const {
    piece.fetch(view, offset + shift);
  }

  // `shift` is a multiple of COUNT.
  template <int COUNT>
  AM_DEVICE void fetch(Piece<COUNT, BITS>& piece, i32 shift) const {
    if (is_whole(shift, shift + COUNT)) {
      fetch_whole(piece, shift);
    } else if (shift + COUNT > from && shift < until) {
      piece.gather(view, offset + shift * view.stride[0], view.stride[0], from - shift, until - shift);
    }
  }

  template <int COUNT>
  AM_DEVICE void write(const float* values, i32 shift) const {
    if (is_whole(shift, shift + COUNT)) {
      Piece<COUNT, BITS>::write(view, offset + shift, values);
    } else if (shift < until) {
      Piece<COUNT, BITS>::scatter(view, offset + shift * view.stride[0], view.stride[0], from - shift, until - shift, values);
    }
  }

 private:
  View<1> view;
  i64 offset;
  i32 from, until, whole_until;
};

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
  const Division tile = divide(block, p.tiles), channel = divide(tile.quotient, p.channels);
  // Where a channel has few items, a block takes several channels.
  const u32 own_channel = (channel.remainder << (kBlockBits - p.lane_bits)) + (thread_index() >> p.lane_bits);
  const u32 lane = thread_index() & ((1 << p.lane_bits) - 1);
  const u32 item = (channel.quotient * p.tiles.value + tile.remainder) * p.span + lane;
  if (item >= p.items || own_channel >= u32(p.dim)) return;
  const Place place = locate<TOKENS, BITS>(p, own_channel, item);
  const Line<BITS> inputs(p, p.x, place);
  Piece<kEven<WIDTH>, BITS> before[kPieces];
  Piece<TOKENS, BITS> own[kPieces];
  AM_UNROLL for (int i = 0; i < kPieces; ++i) {
    inputs.fetch(own[i], i * kGroup * TOKENS);
    inputs.fetch(before[i], i * kGroup * TOKENS - kEven<WIDTH>);
  }
  const Taps<1, WIDTH> taps(p.filter, place.channel);

  const Line<BITS> outputs(p, p.out, place);
  AM_UNROLL for (int i = 0; i < kPieces; ++i) {
    const i32 shift = i * kGroup * TOKENS;
    RowMarks::Several<TOKENS> marks = {};
    if constexpr (MASKED) marks = RowMarks::forward(p, place.row).several<TOKENS>(place.t + shift);
    float x[kEven<WIDTH> + TOKENS], out[TOKENS];
    before[i].widen(p.x, x);
    own[i].widen(p.x, x + kEven<WIDTH>);
    AM_UNROLL for (int t = 0; t < TOKENS; ++t) {
      const i32 mark = MASKED ? marks[t] : WIDTH;
      out[t] = mark > 0 ? convolve(taps, x + kEven<WIDTH> + t, mark) : 0.0f;
    }
    activate_all<TOKENS>(p.filter, out);
    outputs.template write<TOKENS>(out, shift);
  }
}

// What the gradients of one piece need.
template <int TOKENS, Bits BITS, int WIDTH>
struct Neighbourhood {
  static constexpr int kSide = kEven<WIDTH>;
  Piece<kSide, BITS> x_before, x_after, dout_after;
  Piece<TOKENS, BITS> x_own, dout_own;

  AM_DEVICE void fetch(const Line<BITS>& x, const Line<BITS>& dout, i32 shift) {
    const i32 end = shift + TOKENS;
    // Loads that each have a branch of their own wait for each other.
    if (x.is_whole(shift, end) && dout.is_whole(shift, end) &&
        (x.is_whole(shift, end + kSide) || x.ends_at(end)) &&
        (x.is_whole(shift - kSide, shift) || x.starts_at(shift))) {
      x.fetch_whole(x_own, shift);
      dout.fetch_whole(dout_own, shift);
      if (!x.starts_at(shift)) x.fetch_whole(x_before, shift - kSide);
      if (!x.ends_at(end)) x.fetch_whole(x_after, end), dout.fetch_whole(dout_after, end);
      return;
    }
    x.fetch(x_own, shift);
    dout.fetch(dout_own, shift);
    x.fetch(x_before, shift - kSide);
    x.fetch(x_after, end);
    dout.fetch(dout_after, end);
  }

  // Writes dx, and adds to `sums`: the weights' gradients by age, then the bias's.
  template <bool MASKED>
  AM_DEVICE void differentiate(const ConvBulkParams& p, const Place& place, i32 shift,
                               const Taps<1, WIDTH>& taps, float* sums) const {
    constexpr int kOutputs = TOKENS + WIDTH - 1;
    RowMarks::Several<kOutputs> marks = {};
    if constexpr (MASKED) marks = RowMarks(p, place.row).several<kOutputs>(place.t + shift);
    float x[TOKENS + 2 * kSide], gradient[TOKENS + kSide], dx[TOKENS] = {};
    x_before.widen(p.x, x);
    x_own.widen(p.x, x + kSide);
    x_after.widen(p.x, x + kSide + TOKENS);
    dout_own.widen(p.x, gradient);
    dout_after.widen(p.x, gradient + TOKENS);
    AM_UNROLL for (int t = 0; t < kOutputs; ++t) {
      const float slope = silu_slope_at(convolve(taps, x + kSide + t, MASKED ? marks[t] : WIDTH));
      if (p.filter.silu) gradient[t] *= slope;
      AM_UNROLL for (int age = 0; age < WIDTH; ++age) {
        if (MASKED && age >= marks[t]) continue;
        if (t >= age && t - age < TOKENS) dx[t - age] = fma(taps.weight[age][0], gradient[t], dx[t - age]);
        if (t < TOKENS) sums[age] = fma(gradient[t], x[kSide + t - age], sums[age]);
        if (t < TOKENS && age == 0) sums[WIDTH] += gradient[t];
      }
    }
    Line<BITS>(p, p.out, place).template write<TOKENS>(dx, shift);
  }
};

template <int TOKENS, Bits BITS, int WIDTH, bool MASKED>
AM_DEVICE void backward(const ConvBulkParams& p, u32 block) {
  constexpr int kInFlight = BITS == Bits::k16 ? kPieces : 1;
  const Division at = divide(block, p.tiles);
  const i32 channel = at.quotient, part = at.remainder;
  const u32 end = min(p.items, (part + 1) * p.span);
  const Taps<1, WIDTH> taps(p.filter, channel);
  float sums[WIDTH + 1] = {};
  AM_NO_UNROLL for (u32 item = part * p.span + thread_index(); item < end; item += p.threads) {
    const Place place = locate<TOKENS, BITS>(p, channel, item);
    const Line<BITS> x(p, p.x, place), dout(p, p.dout, place);
    AM_NO_UNROLL for (int first = 0; first < kPieces; first += kInFlight) {
      Neighbourhood<TOKENS, BITS, WIDTH> pieces[kInFlight];
      AM_UNROLL for (int i = 0; i < kInFlight; ++i) pieces[i].fetch(x, dout, (first + i) * kGroup * TOKENS);
      AM_UNROLL for (int i = 0; i < kInFlight; ++i) {
        pieces[i].template differentiate<MASKED>(p, place, (first + i) * kGroup * TOKENS, taps, sums);
      }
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
