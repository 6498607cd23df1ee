// Device primitives for the host simulator. The build defines AM_SIM_WAVE (32 or 64) and one
// macro that names the matrix family. Where hardware leaves a result unspecified, these give
// the most harmful one.
#pragma once

#include "workgroup.h"

#define AM_DEVICE __attribute__((always_inline, no_sanitize("alignment"))) inline
#define AM_UNROLL
#define AM_NO_UNROLL
#define AM_OFFSET_OF(type, field) __builtin_offsetof(type, field)

// For a model of an instruction that reads only registers: it skips the checks on each access.
#define AM_SIM_UNCHECKED \
  __attribute__((noinline, no_sanitize("thread", "alignment"), optimize("O3"))) inline

namespace am {

template <class To, class From>
AM_DEVICE To bit_cast(const From& from) {
  return __builtin_bit_cast(To, from);
}

}  // namespace am

#include "scalar.h"

namespace am {

constexpr i32 kWave = AM_SIM_WAVE;

AM_DEVICE i32 afresh(i32 value) { return value; }
AM_DEVICE i32 thread_index() { return sim::running.thread; }

template <class T>
AM_DEVICE T* shared_memory() {
  return static_cast<T*>(sim::running.shared);
}

AM_DEVICE void barrier(int line = __builtin_LINE()) { sim::meet_block(line); }
AM_DEVICE void wave_barrier(int line = __builtin_LINE()) { sim::meet_wave(line); }

AM_DEVICE i32 uniform(i32 value, int line = __builtin_LINE()) {
  sim::expect_uniform(value, line);
  return value;
}

namespace sim {

constexpr u32 kPoison = 0xffffffffu;  // NaN as float32, float16 and bfloat16.

AM_DEVICE i32 lane() { return thread_index() & (kWave - 1); }

// Every lane's value, valid until this lane's next wave operation.
template <class T>
struct Gathered {
  const Slot* slots;

  AM_DEVICE const T& operator[](i32 lane) const {
    return *reinterpret_cast<const T*>(slots[lane].bytes);
  }
};

// Sites are negative here, to keep them apart from the line numbers of wave barriers.
template <class T>
AM_DEVICE Gathered<T> gather(const T& value, int site = -int(sizeof(T))) {
  static_assert(sizeof(T) <= kSlotBytes && alignof(T) <= alignof(Slot), "too large for a slot");
  Slot* slots = running.slots;
  __builtin_memcpy(slots[lane()].bytes, &value, sizeof(T));
  meet_wave(site);
  return {slots};
}

constexpr int shuffle_site(int kind, int distance, int width) {
  return -(kind << 24 | distance << 16 | width << 8);
}

AM_DEVICE float flush_subnormal(float x) {
  return __builtin_fabsf(x) < 0x1p-126f ? __builtin_copysignf(0.0f, x) : x;
}

}  // namespace sim

namespace lanes {

AM_DEVICE u32 read(u32 value, i32 lane) { return sim::gather(value)[lane & (kWave - 1)]; }

template <int MASK>
AM_DEVICE u32 butterfly(u32 value) {
  return sim::gather(value, sim::shuffle_site(1, MASK, 0))[sim::lane() ^ MASK];
}

template <int DELTA, int WIDTH>
AM_DEVICE u32 up(u32 value) {
  const auto all = sim::gather(value, sim::shuffle_site(2, DELTA, WIDTH));
  return sim::lane() % WIDTH >= DELTA ? all[sim::lane() - DELTA] : sim::kPoison;
}

template <int DELTA, int WIDTH>
AM_DEVICE u32 down(u32 value) {
  const auto all = sim::gather(value, sim::shuffle_site(3, DELTA, WIDTH));
  return sim::lane() % WIDTH + DELTA < WIDTH ? all[sim::lane() + DELTA] : sim::kPoison;
}

}  // namespace lanes

// The hardware's transcendental units treat subnormal inputs and results as zero.
AM_DEVICE float exp2_fast(float x) { return sim::flush_subnormal(__builtin_exp2f(x)); }
AM_DEVICE float log2_fast(float x) { return __builtin_log2f(sim::flush_subnormal(x)); }
AM_DEVICE float rcp_fast(float x) { return sim::flush_subnormal(1.0f / sim::flush_subnormal(x)); }
AM_DEVICE float rsqrt_fast(float x) { return 1.0f / __builtin_sqrtf(sim::flush_subnormal(x)); }

AM_DEVICE float fma(float a, float b, float c) { return __builtin_fmaf(a, b, c); }
AM_DEVICE float abs(float x) { return __builtin_fabsf(x); }
AM_DEVICE float min(float a, float b) { return b < a || a != a ? b : a; }
AM_DEVICE float max(float a, float b) { return a < b || a != a ? b : a; }
AM_DEVICE u32 upper_halves(u32 lo, u32 hi) { return lo >> 16 | (hi & 0xffff0000u); }
AM_DEVICE u32 mul_high(u32 a, u32 b) { return u32(u64(a) * b >> 32); }

AM_DEVICE float f16_to_float(u16 bits) { return float(bit_cast<_Float16>(bits)); }

AM_DEVICE u32 pack_f16(float lo, float hi) {
  return bit_cast<u16>(_Float16(lo)) | u32(bit_cast<u16>(_Float16(hi))) << 16;
}

AM_DEVICE u32 pack_bf16(float lo, float hi) { return detail::pack_bf16_in_software(lo, hi); }

AM_DEVICE void prefetch(const void*) {}

// Launches never overlap here, but what a kernel does ahead of its wait is checked like the rest.
struct Predecessor {
  static constexpr bool kMayStillRun = true;
  AM_DEVICE void await() const {}
};

}  // namespace am

#include "shuffle.h"

// Forcing the algorithms inline too would only slow the compiler.
#undef AM_DEVICE
#define AM_DEVICE inline

#define AM_KERNEL(name, Params, max_threads, min_blocks, ...)                            \
  static void name##_entry(const void* bytes, unsigned block) {                          \
    const auto& argument = *static_cast<const detail::KernelArgument<Params>*>(bytes);   \
    __VA_ARGS__(argument.params, argument.first_block + block);                          \
  }                                                                                      \
  extern "C" __attribute__((visibility("default"))) const sim::Kernel name = {           \
      name##_entry, kWave, max_threads, sizeof(detail::KernelArgument<Params>)};
