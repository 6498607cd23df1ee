// Device primitives for NVIDIA, sm_50 and later, compiled by NVRTC with no headers.
// docs/testing.md says what each one promises on every platform.
#pragma once

#define AM_DEVICE __device__ __forceinline__
#define AM_UNROLL _Pragma("unroll")
#define AM_NO_UNROLL _Pragma("unroll 1")
#define AM_OFFSET_OF(type, field) __INTADDR__(&((type*)0)->field)

namespace am {

template <class To, class From>
AM_DEVICE To bit_cast(const From& from) {
  static_assert(sizeof(To) == sizeof(From), "bit_cast keeps the size");
  To to;
  memcpy(&to, &from, sizeof(To));
  return to;
}

}  // namespace am

#include "scalar.h"

namespace am {

constexpr i32 kWave = 32;

AM_DEVICE i32 thread_index() { return i32(threadIdx.x); }

template <class T>
AM_DEVICE T* shared_memory() {
  extern __shared__ __align__(1024) u8 dynamic_shared[];
  return reinterpret_cast<T*>(dynamic_shared);
}

AM_DEVICE void barrier() { __syncthreads(); }
AM_DEVICE void wave_barrier() { __syncwarp(); }
AM_DEVICE i32 uniform(i32 value) { return __shfl_sync(0xffffffffu, value, 0); }

// The same value, but what is computed from it is computed again here rather than kept in registers.
AM_DEVICE i32 afresh(i32 value) {
  asm volatile("" : "+r"(value));
  return value;
}

namespace lanes {

constexpr u32 kAll = 0xffffffffu;

AM_DEVICE u32 read(u32 value, i32 lane) { return __shfl_sync(kAll, value, lane); }

template <int MASK>
AM_DEVICE u32 butterfly(u32 value) {
  return __shfl_xor_sync(kAll, value, MASK);
}

template <int DELTA, int WIDTH>
AM_DEVICE u32 up(u32 value) {
  return __shfl_up_sync(kAll, value, DELTA, WIDTH);
}

template <int DELTA, int WIDTH>
AM_DEVICE u32 down(u32 value) {
  return __shfl_down_sync(kAll, value, DELTA, WIDTH);
}

}  // namespace lanes

// The flush-to-zero forms are single instructions; the others add a rescaling for subnormals.
AM_DEVICE float exp2_fast(float x) {
  float y;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

AM_DEVICE float log2_fast(float x) {
  float y;
  asm("lg2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

AM_DEVICE float rcp_fast(float x) {
  float y;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

AM_DEVICE float rsqrt_fast(float x) {
  float y;
  asm("rsqrt.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

AM_DEVICE float fma(float a, float b, float c) { return __fmaf_rn(a, b, c); }
AM_DEVICE float abs(float x) { return ::fabsf(x); }
AM_DEVICE float min(float a, float b) { return ::fminf(a, b); }
AM_DEVICE float max(float a, float b) { return ::fmaxf(a, b); }
AM_DEVICE u32 upper_halves(u32 lo, u32 hi) { return __byte_perm(lo, hi, 0x7632); }
AM_DEVICE u32 mul_high(u32 a, u32 b) { return __umulhi(a, b); }

AM_DEVICE float f16_to_float(u16 bits) {
  float y;
  asm("cvt.f32.f16 %0, %1;" : "=f"(y) : "h"(bits));
  return y;
}

AM_DEVICE u32 pack_f16(float lo, float hi) {
  u32 packed;
#if __CUDA_ARCH__ >= 800
  asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(packed) : "f"(lo), "f"(hi));
#else
  asm("{ .reg .b16 l, h; cvt.rn.f16.f32 l, %1; cvt.rn.f16.f32 h, %2; mov.b32 %0, {l, h}; }"
      : "=r"(packed)
      : "f"(lo), "f"(hi));
#endif
  return packed;
}

AM_DEVICE u32 pack_bf16(float lo, float hi) {
#if __CUDA_ARCH__ >= 800
  u32 packed;
  asm("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(packed) : "f"(lo), "f"(hi));
  return packed;
#else
  return detail::pack_bf16_in_software(lo, hi);
#endif
}

AM_DEVICE void prefetch(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" : : "l"(address));
}

// From sm_90 a kernel is launched while the one before it drains (programmatic dependent launch),
// so it must wait before it touches memory. Never load through ld.global.nc (__ldg, or
// const __restrict__): ptxas may move such loads ahead of the wait.
//
// A kernel that has a `Predecessor` as its last parameter waits where it likes, and all others on
// entry. It then lets its own successor start. On an H100 that saves a small launch 0.5 us.
struct Predecessor {
  static constexpr bool kMayStillRun = __CUDA_ARCH__ >= 900;

  AM_DEVICE void await() const {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.wait;" : : : "memory");
    asm volatile("griddepcontrol.launch_dependents;");
#endif
  }
};

namespace detail {

template <class Function>
constexpr bool kAwaitsItself = false;
template <class Params>
constexpr bool kAwaitsItself<void(const Params&, u32, Predecessor)> = true;

// Pulling the parameters into the constant cache ahead of the wait saves another 0.2 us.
template <class Function, class Argument>
AM_DEVICE void enter_kernel(const Argument& argument) {
#if __CUDA_ARCH__ >= 900
  u32 touched = 0;
  AM_UNROLL for (int i = 0; i < sizeof(Argument) / 4; i += 16) touched |= reinterpret_cast<const u32*>(&argument)[i];
  // Block numbers are below 2^31, so this never happens; it keeps the reads.
  if (touched == 1 && argument.first_block == ~0u) asm volatile("exit;");
#endif
  if constexpr (!kAwaitsItself<Function>) Predecessor{}.await();
}

}  // namespace detail
}  // namespace am

#include "shuffle.h"

// Without __grid_constant__, indexing an array of the parameters copies them all to local memory.
#if __CUDA_ARCH__ >= 700
#define AM_GRID_CONSTANT __grid_constant__
#else
#define AM_GRID_CONSTANT
#endif

#define AM_KERNEL(name, Params, max_threads, min_blocks, ...)                      \
  extern "C" __global__ void __launch_bounds__(max_threads, min_blocks)            \
      name(const AM_GRID_CONSTANT ::am::detail::KernelArgument<Params> argument) { \
    ::am::detail::enter_kernel<decltype(__VA_ARGS__)>(argument);                   \
    __VA_ARGS__(argument.params, argument.first_block + blockIdx.x);               \
  }
