// Applies every primitive to one value per thread, and writes a row of results for each.
#include "primitives.h"
#include "math.h"

namespace am {

constexpr i32 kThreads = 128;

struct Probe {
  const float* in;
  u32* out;
};

struct Rows {
  u32* next;

  template <class T>
  AM_DEVICE void add(T value) {
    *next = bit_cast<u32>(value);
    next += kThreads;
  }
};

template <int MASK = 1>
AM_DEVICE void add_butterflies(Rows& rows, i32 value) {
  if constexpr (MASK < kWave) {
    rows.add(shuffle_xor<MASK>(value));
    add_butterflies<MASK + 1>(rows, value);
  }
}

// Distances 1, 2, 3, 4, 8, 16 and 32, in groups of every width that is larger.
template <int DELTA = 1, int WIDTH = 2>
AM_DEVICE void add_shifts(Rows& rows, i32 value) {
  if constexpr (DELTA < WIDTH) {
    rows.add(shuffle_up<DELTA, WIDTH>(value));
    rows.add(shuffle_down<DELTA, WIDTH>(value));
    add_shifts<(DELTA < 4 ? DELTA + 1 : 2 * DELTA), WIDTH>(rows, value);
  } else if constexpr (WIDTH < kWave) {
    add_shifts<1, 2 * WIDTH>(rows, value);
  }
}

AM_DEVICE void move(const Probe& p, u32) {
  const i32 thread = thread_index();
  Rows rows{p.out + thread};
  rows.add(kWave);
  rows.add(uniform(thread / kWave));
  rows.add(shuffle(thread, (5 * thread + 3) % kWave));
  rows.add(wave_sum(float(thread)));

  i32* shared = shared_memory<i32>();
  shared[thread] = thread;
  wave_barrier();
  rows.add(shared[thread ^ (kWave - 1)]);
  barrier();
  rows.add(shared[kThreads - 1 - thread]);

  add_butterflies(rows, thread);
  add_shifts(rows, thread);
}

AM_DEVICE void compute(const Probe& p, u32) {
  const i32 thread = thread_index();
  const float x = p.in[thread], y = p.in[thread ^ 1];
  Rows rows{p.out + thread};
  rows.add(pack_f16(x, y));
  rows.add(pack_bf16(x, y));
  rows.add(f16_to_float(u16(bit_cast<u32>(x) >> 16)));
  rows.add(mul_high(bit_cast<u32>(x), bit_cast<u32>(y)));
  rows.add(min(x, y));
  rows.add(max(x, y));
  rows.add(exp2_fast(x));
  rows.add(log2_fast(x));
  rows.add(rcp_fast(x));
  rows.add(rsqrt_fast(x));
  rows.add(sigmoid(x));
  rows.add(softplus(x));
}

AM_KERNEL(probe_move, Probe, kThreads, 1, move)
AM_KERNEL(probe_compute, Probe, kThreads, 1, compute)

}  // namespace am
