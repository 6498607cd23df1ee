// The bulk, where channels are neighbours in memory.
//
// A lane owns CHANNELS channels, and a wave a segment of `span` tokens of one row, which it walks
// with the last inputs in registers, TOKENS loads at a time. The waves of a block own neighbouring
// segments of the same channels.
#pragma once

#include "conv/filter.h"
#include "conv/marks.h"

namespace am::conv {

template <int CHANNELS>
struct Segment {
  u32 part;  // The block's number among those of its channels.
  i32 channel, row, start, end;
  bool exists;

  AM_DEVICE Segment(const ConvBulkParams& p, u32 block) {
    const Division at = divide(block, p.tiles);
    part = at.quotient;
    channel = (at.remainder * kWave + thread_index() % kWave) * CHANNELS;
    const u32 segment = part * (p.threads / kWave) + uniform(thread_index() / kWave);
    const Division within = divide(segment, p.per_row);
    row = within.quotient;
    start = within.remainder * p.span;
    end = min(start + i32(p.span), p.seqlen);
    exists = segment < p.items && channel < p.dim;
  }

  AM_DEVICE i64 offset(const View<3>& view, i32 t) const { return view.offset(row, channel, t); }
};

namespace channel_last {

constexpr i32 kThreads = 128;

// A lane's way along the tokens of one tensor. All those of a pass have the dtype of x.
template <int CHANNELS, Bits BITS>
class Walk {
 public:
  using Token = Piece<CHANNELS, BITS>;

  AM_DEVICE Walk(const View<3>& view, i32 dtype, const Segment<CHANNELS>& segment, i32 t)
      : dtype(dtype), step(view.stride[2] * Token::bytes(dtype)) {
    address = view.data + segment.offset(view, t) * Token::bytes(dtype);
  }

  // Passes COUNT tokens, and asks for those in [from, until) of them.
  template <int COUNT>
  AM_DEVICE void fetch(Token (&tokens)[COUNT], i32 from, i32 until) {
    AM_UNROLL for (int i = 0; i < COUNT; ++i, address += step) {
      if (i >= from && i < until) tokens[i].fetch_at(dtype, address);
    }
  }

  // Sends the tokens in [from, from + COUNT) ahead, short of `until`, to the L2 cache. Four lanes
  // share a sector, so each takes another token.
  template <int COUNT>
  AM_DEVICE void look_ahead(i32 from, i32 until) const {
    AM_UNROLL for (int i = 0; i < COUNT; i += 4) {
      const i32 ahead = from + i + thread_index() % 4;
      if (ahead < until) prefetch(address + ahead * step);
    }
  }

  AM_DEVICE void write_if(bool wanted, const float* values) {
    if (wanted) Token::write_at(dtype, address, values);
    address += step;
  }

 private:
  i32 dtype;
  i64 step;
  u8* address;
};

// The tokens that are on their way to the L2 cache beyond those that a backward pass is loading.
// On an H100, 16 are slower than none.
constexpr int kAhead = 8;

// Values of the latest tokens, by age.
template <int CHANNELS, int WIDTH>
struct Window {
  float value[WIDTH][CHANNELS] = {};

  AM_DEVICE void grow_older() {
    AM_UNROLL for (int age = WIDTH - 1; age > 0; --age) {
      AM_UNROLL for (int c = 0; c < CHANNELS; ++c) value[age][c] = value[age - 1][c];
    }
  }

  template <Bits BITS>
  AM_DEVICE void push(const Piece<CHANNELS, BITS>& piece, const View<3>& view) {
    grow_older();
    piece.widen(view, value[0]);
  }

  // The sums before the activation.
  AM_DEVICE void convolve(const Taps<CHANNELS, WIDTH>& taps, i32 mark, float* sums) const {
    AM_UNROLL for (int c = 0; c < CHANNELS; ++c) sums[c] = fma(taps.weight[0][c], value[0][c], taps.bias[c]);
    AM_UNROLL for (int age = 1; age < WIDTH; ++age) {
      if (age >= mark) continue;
      AM_UNROLL for (int c = 0; c < CHANNELS; ++c) sums[c] = fma(taps.weight[age][c], value[age][c], sums[c]);
    }
  }
};

template <int CHANNELS, Bits BITS, int WIDTH, int TOKENS>
AM_DEVICE void forward(const ConvBulkParams& p, u32 block) {
  const Segment<CHANNELS> segment(p, block);
  if (!segment.exists) return;
  Piece<CHANNELS, BITS> before[WIDTH - 1], x[TOKENS];
  Walk<CHANNELS, BITS> inputs(p.x, p.x.dtype, segment, segment.start - (WIDTH - 1));
  inputs.fetch(before, WIDTH - 1 - segment.start, WIDTH);
  inputs.fetch(x, 0, segment.end - segment.start);
  const Taps<CHANNELS, WIDTH> taps(p.filter, segment.channel);
  const RowMarks row_marks = RowMarks::forward(p, segment.row);
  Window<CHANNELS, WIDTH> window;
  AM_UNROLL for (int i = 0; i < WIDTH - 1; ++i) window.push(before[i], p.x);

  Walk<CHANNELS, BITS> outputs(p.out, p.x.dtype, segment, segment.start);
  AM_NO_UNROLL for (i32 t = segment.start; t < segment.end; t += TOKENS) {
    const auto marks = row_marks.several<TOKENS>(t);
    AM_UNROLL for (int i = 0; i < TOKENS; ++i) {
      float out[CHANNELS];
      window.push(x[i], p.x);
      window.convolve(taps, marks[i], out);
      AM_UNROLL for (int c = 0; c < CHANNELS; ++c) {
        const float activated = silu(out[c]);
        out[c] = marks[i] == 0 ? 0.0f : p.filter.silu ? activated : out[c];
      }
      outputs.write_if(i < segment.end - t, out);
    }
    const i32 left = segment.end - t - TOKENS;
    if (left <= 0) break;
    inputs.fetch(x, 0, left);
  }
}

// Writes a segment's dx, and adds to `sums`: the weights' gradients by age, then the bias's.
// An input's gradient is complete WIDTH - 1 tokens later, so the walk goes that far beyond the end.
template <int CHANNELS, Bits BITS, int WIDTH, int TOKENS>
AM_DEVICE void differentiate(const ConvBulkParams& p, const Segment<CHANNELS>& segment,
                             float (&sums)[WIDTH + 1][CHANNELS]) {
  constexpr int kLag = WIDTH - 1;
  const i32 stop = segment.end + kLag, readable = min(stop, p.seqlen);
  Piece<CHANNELS, BITS> before[kLag], x[TOKENS], dout[TOKENS];
  Walk<CHANNELS, BITS> inputs(p.x, p.x.dtype, segment, segment.start - kLag);
  Walk<CHANNELS, BITS> douts(p.dout, p.x.dtype, segment, segment.start);
  inputs.fetch(before, kLag - segment.start, kLag);
  inputs.fetch(x, 0, readable - segment.start);
  douts.fetch(dout, 0, readable - segment.start);
  inputs.template look_ahead<kAhead>(0, readable - segment.start - TOKENS);
  douts.template look_ahead<kAhead>(0, readable - segment.start - TOKENS);
  const Taps<CHANNELS, WIDTH> taps(p.filter, segment.channel);
  const RowMarks row_marks(p, segment.row);
  Window<CHANNELS, WIDTH> window, dx;
  AM_UNROLL for (int i = 0; i < kLag; ++i) window.push(before[i], p.x);

  Walk<CHANNELS, BITS> results(p.out, p.x.dtype, segment, segment.start - kLag);
  AM_NO_UNROLL for (i32 t = segment.start; t < stop; t += TOKENS) {
    const auto marks = row_marks.several<TOKENS>(t);
    AM_UNROLL for (int i = 0; i < TOKENS; ++i) {
      float gradient[CHANNELS], before_silu[CHANNELS];
      window.push(x[i], p.x);
      dout[i].widen(p.x, gradient);
      window.convolve(taps, marks[i], before_silu);
      AM_UNROLL for (int c = 0; c < CHANNELS; ++c) {
        const float slope = silu_slope_at(before_silu[c]);
        if (p.filter.silu) gradient[c] *= slope;
      }
      dx.grow_older();
      AM_UNROLL for (int c = 0; c < CHANNELS; ++c) dx.value[0][c] = 0.0f;
      const i32 own_taps = i < segment.end - t ? marks[i] : 0;
      AM_UNROLL for (int age = 0; age < WIDTH; ++age) {
        AM_UNROLL for (int c = 0; c < CHANNELS; ++c) {
          if (age < marks[i]) dx.value[age][c] = fma(taps.weight[age][c], gradient[c], dx.value[age][c]);
          if (age < own_taps) sums[age][c] = fma(gradient[c], window.value[age][c], sums[age][c]);
          if (age == 0 && own_taps > 0) sums[WIDTH][c] += gradient[c];
        }
      }
      results.write_if((i >= kLag || t + i - kLag >= segment.start) && i < stop - t, dx.value[kLag]);
    }
    const i32 left = readable - t - TOKENS;
    inputs.fetch(x, 0, left);
    douts.fetch(dout, 0, left);
    inputs.template look_ahead<TOKENS>(kAhead - TOKENS, left - TOKENS);
    douts.template look_ahead<TOKENS>(kAhead - TOKENS, left - TOKENS);
  }
}

template <int CHANNELS, Bits BITS, int WIDTH, int TOKENS>
AM_DEVICE void backward(const ConvBulkParams& p, u32 block) {
  const Segment<CHANNELS> segment(p, block);
  float sums[WIDTH + 1][CHANNELS] = {};
  if (segment.exists) differentiate<CHANNELS, BITS, WIDTH, TOKENS>(p, segment, sums);

  // Shared memory holds (waves, WIDTH + 1, channels). A thread then adds up one channel.
  constexpr i32 kChannels = kWave * CHANNELS;
  const i32 lane = thread_index() % kWave;
  float* of_waves = shared_memory<float>();
  AM_UNROLL for (int i = 0; i <= WIDTH; ++i) {
    Packed<float, CHANNELS> own;
    AM_UNROLL for (int c = 0; c < CHANNELS; ++c) own[c] = sums[i][c];
    store_packed(of_waves + (thread_index() / kWave * (WIDTH + 1) + i) * kChannels + lane * CHANNELS, own);
  }
  barrier();
  const i32 first_channel = segment.channel - lane * CHANNELS;
  AM_NO_UNROLL for (i32 c = thread_index(); c < min(kChannels, p.dim - first_channel); c += kThreads) {
    float totals[WIDTH + 1] = {};
    AM_UNROLL for (int i = 0; i < kThreads / kWave * (WIDTH + 1); ++i) totals[i % (WIDTH + 1)] += of_waves[i * kChannels + c];
    const i64 newest = p.dweight.offset(segment.part, first_channel + c, p.filter.width - 1);
    AM_UNROLL for (int age = 0; age < WIDTH; ++age) {
      if (age < p.filter.width) store(p.dweight, newest - age * p.dweight.stride[2], totals[age]);
    }
    if (p.dbias.present()) store(p.dbias, p.dbias.offset(segment.part, first_channel + c), totals[WIDTH]);
  }
}

}  // namespace channel_last
}  // namespace am::conv
