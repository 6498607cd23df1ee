// Moves tokens between memory and the lanes of one wave, through shared memory of the wave's own.
//
// A window is 256 tokens: a few channels, over STEPS steps. Each lane owns a run of 8 steps in it.
// Aligned runs are copied whole. Otherwise the wave moves elements, in the order that memory has.
#pragma once

#include "async_copy.h"
#include "divisor.h"
#include "elements.h"
#include "math.h"
#include "wide_product.h"

namespace am::dense {

// Positions in `DenseInputs::tokens`.
enum Token { kDelta, kU, kZ, kDout };

constexpr i32 kRun = 8, kCheckpointSteps = 32, kWaves = 4;

// An element by its first three indices, whose strides fit 32 bits.
template <class T, int N>
AM_DEVICE T* element(const View<N>& view, i32 i, i32 j, i32 k) {
  return moved(moved(moved(view.template as<T>(), i, view.stride[0]), j, view.stride[1]), k,
               view.stride[2]);
}

// A wave's channels. They lie in one group of B and C.
struct Channels {
  i32 group, block_in_group, first;
  // How many of the group's channels are left from `first` on: too many, or fewer than none.
  i32 left;

  AM_DEVICE Channels(const DenseInputs& in, u32 channel_block, i32 wave, i32 per_wave) {
    const Division place = divide(channel_block, in.group_blocks);
    const i32 within = (place.remainder * kWaves + wave) * per_wave;
    group = place.quotient, block_in_group = place.remainder;
    first = group * in.group_channels + within, left = in.group_channels - within;
  }

  // One of the wave's values of a vector, or zero if either is missing.
  AM_DEVICE float value(const View<1>& view, i32 channel) const {
    return view.present() && channel < left ? load(view, view.offset(first + channel)) : 0.0f;
  }
};

// WINDOWS windows of successive channels move together. `room` has one for each, for each tensor.
template <int STEPS, int WINDOWS>
class Windows {
 public:
  static constexpr int kChannels = kWave * kRun / STEPS, kEach = WINDOWS * kRun;

  // `channel` and `step` place the lane's run in a window, and `base` the window in the row.
  AM_DEVICE Windows(const DenseInputs& in, const Channels& channels, i32 row, i32 base, i32 channel,
                    i32 step, u8* room)
      : in(in),
        channels(channels),
        row(row),
        base(base),
        channel(channel),
        step(step),
        room(room) {}

  // Asks for the first COUNT tokens. They can be read after `await_copies` and a barrier.
  // The windows `ahead` steps on will be asked for next.
  template <int COUNT>
  AM_DEVICE void request(i32 ahead) const {
    with_elements([&](auto zero) {
      using Element = decltype(zero);
      if (!in.direct && is_whole()) return gather<Element, COUNT, true>(ahead);
      if (!in.direct) return gather<Element, COUNT, false>(ahead);
      AM_UNROLL for (int k = 0; k < COUNT; ++k) {
        if (is_absent(k)) continue;
        AM_UNROLL for (int w = 0; w < WINDOWS; ++w) {
          const Element* from = own_run<Element>(in.tokens[k], w);
          AM_UNROLL for (int i = 0; i < kRun; i += 16 / sizeof(Element))
            copy_async(own_slot<Element>(k, w) + i, from + i, has_run(w), in.staged.data);
        }
      }
    });
  }

  // The lane's runs. What does not exist is zero, except that an absent z is undefined.
  template <int COUNT>
  AM_DEVICE void read(float (*to)[kEach]) const {
    float values[COUNT * kEach];
    if (dtype() == kF32) {
      AM_UNROLL for (int i = 0; i < COUNT * WINDOWS; ++i)
        load_run<kRun>(values + i * kRun, own_slot<float>(0, i));
    } else {
      u32 words[COUNT * kEach / 2];
      AM_UNROLL for (int i = 0; i < COUNT * WINDOWS; ++i)
        load_run<4>(words + 4 * i, reinterpret_cast<const u32*>(own_slot<u16>(0, i)));
      unpack_halves<COUNT * kEach>(dtype(), values, words);
    }
    AM_UNROLL for (int i = 0; i < COUNT * kEach; ++i) to[i / kEach][i % kEach] = values[i];
  }

  // Stores the lane's runs. It may use the lane's slots of tensor `k`, and then read all lanes'.
  AM_DEVICE void write(const View<3>& view, int k, const float* from) const {
    if (dtype() == kF32) {
      u32 words[kEach];
      AM_UNROLL for (int i = 0; i < kEach; ++i) words[i] = bit_cast<u32>(from[i]);
      return put<u32>(view, k, words);
    }
    u32 words[kEach / 2];
    pack_halves<kEach>(dtype(), words, from);
    put<u16>(view, k, words);
  }

  // Zeroes the values of steps past the end of the row.
  AM_DEVICE void mask(float* values) const {
    if (base + STEPS <= in.seqlen) return;
    AM_UNROLL for (int i = 0; i < kEach; ++i) {
      if (i % kRun >= in.seqlen - base - step) values[i] = 0.0f;
    }
  }

  // Turns delta into step sizes. `biases` has one for each window.
  AM_DEVICE void activate(float* steps, const float* delta, const float* biases) const {
    AM_UNROLL for (int i = 0; i < kEach; ++i) steps[i] = delta[i] + biases[i / kRun];
    if (in.softplus) {
      AM_UNROLL for (int i = 0; i < kEach; ++i) steps[i] = softplus(steps[i]);
    }
    mask(steps);
  }

 private:
  template <class Element>
  static constexpr int kPitch = STEPS + 16 / sizeof(Element);

  AM_DEVICE i32 dtype() const { return in.tokens[kU].dtype; }
  AM_DEVICE bool is_absent(int k) const { return k == kZ && !in.tokens[kZ].present(); }

  template <class Visit>
  AM_DEVICE void with_elements(Visit visit) const {
    if (dtype() == kF32) return visit(u32());
    visit(u16());
  }

  static AM_DEVICE u32 lane() { return u32(thread_index()) % kWave; }

  AM_DEVICE bool is_whole() const {
    return channels.left >= WINDOWS * kChannels && base + STEPS <= in.seqlen;
  }

  AM_DEVICE bool has_run(int w) const {
    return channel + w * kChannels < channels.left && base + step < in.seqlen;
  }

  template <class Element>
  AM_DEVICE Element* slot(int k, int w, i32 c, i32 t) const {
    return reinterpret_cast<Element*>(room) +
           ((k * WINDOWS + w) * kChannels + c) * kPitch<Element> + t;
  }

  // No other lane reads a run that is copied whole, so it may lie where no two share a bank.
  template <class Element>
  AM_DEVICE Element* own_slot(int k, int w) const {
    const bool is_packed = sizeof(Element) == 2 && in.direct;
    return slot<Element>(k, w, 0, is_packed ? lane() * kRun : channel * kPitch<Element> + step);
  }

  template <class Element>
  AM_DEVICE Element* address(const View<3>& view, i32 c, i32 t) const {
    return element<Element>(view, row, channels.first + c, t);
  }

  template <class Element>
  static AM_DEVICE Element* in_window(int w, const View<3>& view, Element* in_first) {
    return w == 0 ? in_first : moved(in_first, w * kChannels, view.stride[1]);
  }

  template <class Element>
  AM_DEVICE Element* own_run(const View<3>& view, int w) const {
    return in_window(w, view, address<Element>(view, channel, base + step));
  }

  // The 8 elements that a lane moves for the wave, in each window.
  template <class Element>
  struct Share {
    Element *address, *slot;
    i32 stride, slot_stride;
    // How many of them exist.
    i32 count[WINDOWS];
  };

  template <class Element>
  AM_DEVICE Share<Element> share_of(const View<3>& view, int k) const {
    constexpr i32 kRuns = STEPS / kRun;
    const u32 lane = u32(afresh(thread_index())) % kWave;
    // Lanes lie along the channels, or along all the steps, or along as many as there are runs.
    const bool across = view.stride[1] == 1, down = !across && STEPS == kWave;
    const i32 c = across ? lane % kChannels : down ? 0 : lane / kRuns;
    const i32 t = across ? lane / kChannels : down ? lane : lane % kRuns;
    Share<Element> share = {address<Element>(view, c, base + t), slot<Element>(k, 0, c, t),
                            down ? i32(view.stride[1]) : kRuns * i32(view.stride[2]),
                            down ? kPitch<Element> : kRuns};
    AM_UNROLL for (int w = 0; w < WINDOWS; ++w) {
      const i32 more_channels = channels.left - w * kChannels - c,
                more_steps = in.seqlen - base - t;
      const i32 count = down ? more_channels : i32(u32(more_steps + kRuns - 1) / kRuns);
      share.count[w] = more_channels > 0 && more_steps > 0 ? count : 0;
    }
    return share;
  }

  template <class Element, int COUNT, bool WHOLE>
  AM_DEVICE void gather(i32 ahead) const {
    u32 words[COUNT][kEach] = {};
    AM_UNROLL for (int k = 0; k < COUNT; ++k) {
      if (is_absent(k)) continue;
      const View<3>& view = in.tokens[k];
      const Share<Element> share = share_of<Element>(view, k);
      AM_UNROLL for (int w = 0; w < WINDOWS; ++w) {
        const Element* from = in_window(w, view, share.address);
        AM_UNROLL for (int i = 0; i < kRun; ++i) {
          if (WHOLE || i < share.count[w]) words[k][w * kRun + i] = *from;
          from = moved(from, 1, share.stride);
        }
      }
      prefetch<Element>(view, ahead);
    }
    AM_UNROLL for (int k = 0; k < COUNT; ++k) {
      const Share<Element> share = share_of<Element>(in.tokens[k], k);
      AM_UNROLL for (int i = 0; i < kEach; ++i) {
        share.slot[i / kRun * kChannels * kPitch<Element> + i % kRun * share.slot_stride] =
            Element(words[k][i]);
      }
    }
  }

  template <class Element>
  AM_DEVICE void prefetch(const View<3>& view, i32 ahead) const {
    const bool across = view.stride[1] == 1;
    const i32 t = base + ahead + step + (across ? channel % kRun : kRun - 1);
    AM_UNROLL for (int w = 0; w < WINDOWS; ++w) {
      const i32 c = channel + w * kChannels;
      if (u32(t) < u32(in.seqlen) && c < channels.left) am::prefetch(address<Element>(view, c, t));
    }
  }

  template <class Element>
  AM_DEVICE void put(const View<3>& view, int k, const u32* words) const {
    constexpr int kWords = kRun * sizeof(Element) / 4;
    if (in.direct) {
      AM_UNROLL for (int w = 0; w < WINDOWS; ++w) {
        if (has_run(w))
          store_run<kWords>(reinterpret_cast<u32*>(own_run<Element>(view, w)), words + w * kWords);
      }
      return;
    }
    AM_UNROLL for (int w = 0; w < WINDOWS; ++w)
      store_run<kWords>(reinterpret_cast<u32*>(own_slot<Element>(k, w)), words + w * kWords);
    wave_barrier();
    is_whole() ? scatter<Element, true>(view, k) : scatter<Element, false>(view, k);
  }

  template <class Element, bool WHOLE>
  AM_DEVICE void scatter(const View<3>& view, int k) const {
    const Share<Element> share = share_of<Element>(view, k);
    Element values[kEach];
    AM_UNROLL for (int i = 0; i < kEach; ++i)
      values[i] = share.slot[i / kRun * kChannels * kPitch<Element> + i % kRun * share.slot_stride];
    AM_UNROLL for (int w = 0; w < WINDOWS; ++w) {
      Element* to = in_window(w, view, share.address);
      AM_UNROLL for (int i = 0; i < kRun; ++i) {
        if (WHOLE || i < share.count[w]) *to = values[w * kRun + i];
        to = moved(to, 1, share.stride);
      }
    }
  }

  const DenseInputs& in;
  const Channels& channels;
  const i32 row, base, channel, step;
  u8* const room;
};

}  // namespace am::dense
