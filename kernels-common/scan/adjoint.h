// What the backward pass keeps for each state of each channel, from one tile to the one before.
//
// The adjoint G of a state h is the number for which the loss changes by Re(G * dh). The gradient
// that torch means is its conjugate.
#pragma once

#include "coefficients.h"

namespace am::scan {

template <class Number>
struct alignas(16) Record {
  Number rate;
  // The state before the tile.
  Number state;
  Number adjoint;
  Number da;
};

// Records live in shared memory for one block of states at a time. If that is all of them they stay
// there; otherwise they rest in global memory. A thread moves four states of a channel at once.
template <class Number, int CHANNELS>
class Records {
 public:
  AM_DEVICE Records(const ScanBackwardParams& p, const Channels& channels, i32 worker)
      : p(p),
        in(p.inputs),
        worker(worker),
        own(u32(afresh(thread_index())) % CHANNELS),
        exists(own < channels.count),
        channel(channels.first + own) {}

  static AM_DEVICE Record<Number>* all() { return shared_memory<Record<Number>>(); }

  AM_DEVICE void clear_sums(const View<4>& sums) const {
    if (!sums.present() || !exists) return;
    each_state([&](i32 n) { store_number(sums, sums.offset(worker, channel, n), Number{}); });
  }

  // The adjoint at the end of a chunk: that of the sequence's end, taken through the later chunks.
  template <bool SUMMARISE>
  AM_DEVICE void enter(i32 sequence, i32 chunk) const {
    if (!exists) return;
    each_quad(0, in.dstate, [&](i32 first) {
      Number adjoint[4] = {}, rates[4] = {};
      if (!SUMMARISE && sequence < in.sequences) {
        AM_UNROLL for (int i = 0; i < 4; ++i) {
          if (first + i >= in.dstate) continue;
          rates[i] = rate(first + i);
          if (!p.tensors.dend_states.present()) continue;
          adjoint[i] = conjugate(load_number<Number>(
              p.tensors.dend_states, p.tensors.dend_states.offset(sequence, channel, first + i)));
        }
        AM_NO_UNROLL for (i32 later = p.chunks.value - 1; later > chunk; later -= kChunksInFlight) {
          pass_through(sequence * p.chunks.value + later, later - chunk, first, rates, adjoint);
        }
      }
      store_run<4>(resting(first), adjoint);
    });
  }

  // A thread's share of a block of states.
  struct States {
    Number value[kMostStates * CHANNELS / kThreads] = {};
  };

  // Asks for the checkpoint of the block of states from `first`, if the tile starts from one.
  template <bool SUMMARISE>
  AM_DEVICE States request(i32 first, const Tile& tile, bool at_start) const {
    States states;
    if (SUMMARISE || !exists || tile.restarts || at_start) return states;
    const Number* from = checkpoint(tile.row, tile.base) + first;
    each_own_quad(min(in.state_block, in.dstate - first),
                  [&](int k, i32 n) { load_run<4>(states.value + k, from + n); });
    return states;
  }

  // `start` is the sequence whose start state precedes the tile, or negative.
  template <bool SUMMARISE>
  AM_DEVICE void load(i32 first, i32 count, const States& states, bool from_rest, bool cut,
                      i32 start) const {
    if constexpr (!SUMMARISE) {
      each_own_quad(count, [&](int k, i32 n) {
        AM_UNROLL for (int i = 0; i < 4; ++i)
          all()[(n + i) * CHANNELS + own].state = states.value[k + i];
      });
    }
    if (!from_rest && !cut && start < 0) return;
    each_quad(first, count, [&](i32 n) {
      Record<Number>* record = all() + (n - first) * CHANNELS + own;
      Number adjoints[4] = {}, rates[4] = {};
      if (from_rest && exists) {
        load_run<4>(adjoints, resting(n));
        AM_UNROLL for (int i = 0; i < 4; ++i) rates[i] = rate(min(n + i, in.dstate - 1));
      }
      AM_UNROLL for (int i = 0; i < 4; ++i, record += CHANNELS) {
        if (!SUMMARISE && start >= 0 && exists && n + i < in.dstate) {
          const View<4>& starts = p.tensors.start_states;
          record->state = load_number<Number>(starts, starts.offset(start, channel, n + i));
        }
        if (from_rest) record->rate = rates[i], record->adjoint = adjoints[i], record->da = {};
        if (cut) record->adjoint = {};
      }
    });
  }

  template <bool SUMMARISE>
  AM_DEVICE void rest(i32 first, i32 count) const {
    if (!exists) return;
    each_quad(first, count, [&](i32 n) {
      Number adjoints[4], sums[4];
      AM_UNROLL for (int i = 0; i < 4; ++i) {
        const Record<Number> record = all()[(n + i - first) * CHANNELS + own];
        adjoints[i] = record.adjoint;
        if (SUMMARISE || n + i >= in.dstate) continue;
        sums[i] =
            conjugate(record.da) + load_number<Number>(p.da, p.da.offset(worker, channel, n + i));
      }
      store_run<4>(resting(n), adjoints);
      AM_UNROLL for (int i = 0; i < 4; ++i) {
        if (!SUMMARISE && n + i < in.dstate)
          store_number(p.da, p.da.offset(worker, channel, n + i), sums[i]);
      }
    });
  }

  // Stores the adjoint before a chunk, which is zero if the state restarts there.
  template <bool SUMMARISE>
  AM_DEVICE void leave(i32 sequence, bool cut) const {
    if (!exists) return;
    each_state([&](i32 n) {
      if constexpr (SUMMARISE) {
        if (cut) *resting(n) = {};
      } else {
        const Number adjoint = choose(cut, Number{}, *resting(n));
        store_number(p.tensors.dstart_states, p.tensors.dstart_states.offset(sequence, channel, n),
                     conjugate(adjoint));
      }
    });
  }

  AM_DEVICE void prefetch_before(const Tile& tile) const {
    if (exists && tile.base > kCheckpointSteps)
      am::prefetch(checkpoint(tile.row, tile.base - kCheckpointSteps));
  }

 private:
  static constexpr int kChunksInFlight = 4;

  template <class Visit>
  static AM_DEVICE void each_quad(i32 first, i32 count, Visit visit) {
    AM_NO_UNROLL for (i32 n = u32(afresh(thread_index())) / CHANNELS * 4; n < count;
                      n += kThreads / CHANNELS * 4) {
      visit(first + n);
    }
  }

  // The same within one block, with the index of the quad's first value among the thread's own.
  template <class Visit>
  static AM_DEVICE void each_own_quad(i32 count, Visit visit) {
    const i32 first = u32(afresh(thread_index())) / CHANNELS * 4;
    AM_UNROLL for (int k = 0; k < kMostStates * CHANNELS / kThreads; k += 4) {
      if (first + k * (kThreads / CHANNELS) < count) visit(k, first + k * (kThreads / CHANNELS));
    }
  }

  template <class Visit>
  AM_DEVICE void each_state(Visit visit) const {
    each_quad(0, in.dstate, [&](i32 first) {
      AM_NO_UNROLL for (i32 n = first; n < min(first + 4, in.dstate); ++n) visit(n);
    });
  }

  // Takes the adjoints through job `last` and the jobs before it, `count` at most.
  AM_DEVICE void pass_through(i32 last, i32 count, i32 n, const Number* rates,
                              Number* adjoint) const {
    Number added[kChunksInFlight][4];
    Packed<float, 2> spans[kChunksInFlight];
    AM_UNROLL for (int k = 0; k < kChunksInFlight; ++k) {
      const i32 job = last - min(k, count - 1);
      load_run<4>(added[k], numbers(p.summaries, p.summaries.offset(job, channel)) + n);
      spans[k] = load_packed<2>(p.spans.as<float>() + p.spans.offset(job, channel));
    }
    AM_UNROLL for (int k = 0; k < kChunksInFlight; ++k) {
      if (k >= count) continue;
      AM_UNROLL for (int i = 0; i < 4; ++i) {
        const Number through = mad(decay(rates[i], spans[k][0]), adjoint[i], added[k][i]);
        adjoint[i] = choose(spans[k][1] != 0.0f, added[k][i], through);
      }
    }
  }

  template <int N>
  static AM_DEVICE Number* numbers(const View<N>& view, i64 offset) {
    return reinterpret_cast<Number*>(view.template as<float>() + offset);
  }

  AM_DEVICE Number rate(i32 n) const {
    return to_rate(load_number<Number>(in.a, in.a.offset(channel, n)));
  }
  AM_DEVICE Number* resting(i32 n) const {
    return numbers(p.adjoints, p.adjoints.offset(worker, channel)) + n;
  }

  AM_DEVICE const Number* checkpoint(i32 row, i32 step) const {
    const View<4>& kept = p.tensors.checkpoints;
    return numbers(kept, kept.offset(row, step / kCheckpointSteps - 1, channel));
  }

  const ScanBackwardParams& p;
  const ScanInputs& in;
  const i32 worker, own;
  const bool exists;
  const i32 channel;
};

}  // namespace am::scan
