// Device primitives for AMD, gfx7 to gfx12, compiled by clang from builtins alone.
// docs/testing.md says what each one promises on every platform.
#pragma once

#define AM_DEVICE __attribute__((device, always_inline)) inline
#define AM_UNROLL _Pragma("unroll")
#define AM_NO_UNROLL _Pragma("nounroll")
#define AM_OFFSET_OF(type, field) __builtin_offsetof(type, field)

namespace am {

template <class To, class From>
AM_DEVICE To bit_cast(const From& from) {
  return __builtin_bit_cast(To, from);
}

}  // namespace am

#include "scalar.h"

namespace am {

#if defined(__GFX7__) || defined(__GFX8__) || defined(__GFX9__)
constexpr i32 kWave = 64;
#elif defined(__GFX10__) || defined(__GFX11__) || defined(__GFX12__)
constexpr i32 kWave = 32;
#else
#error "unknown AMD generation: state its wave width and choose its cross-lane header"
#endif

AM_DEVICE i32 thread_index() { return i32(__builtin_amdgcn_workitem_id_x()); }

template <class T>
AM_DEVICE T* shared_memory() {
  extern __attribute__((shared, aligned(16))) u8 dynamic_shared[];
  return reinterpret_cast<T*>(dynamic_shared);
}

// s_barrier alone orders no memory: the fences make the compiler wait for earlier accesses. At the
// head of a loop LLVM can drop a fence's wait for LDS, so that one is spelled out.
AM_DEVICE void barrier() {
  __builtin_amdgcn_fence(__ATOMIC_RELEASE, "workgroup");
#if defined(__GFX12__)
  asm volatile("s_wait_dscnt 0x0");
#elif defined(__GFX11__)
  __builtin_amdgcn_s_waitcnt(0xfc07);  // lgkmcnt(0)
#else
  __builtin_amdgcn_s_waitcnt(0xc07f);
#endif
  __builtin_amdgcn_s_barrier();
  __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "workgroup");
}

// Lanes run in lockstep, so this emits nothing. It only stops the compiler reordering accesses.
AM_DEVICE void wave_barrier() {
  __builtin_amdgcn_fence(__ATOMIC_RELEASE, "wavefront");
  __builtin_amdgcn_wave_barrier();
  __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "wavefront");
}

AM_DEVICE i32 uniform(i32 value) { return __builtin_amdgcn_readfirstlane(value); }

// The same value, but what is computed from it is computed again here rather than kept in registers.
AM_DEVICE i32 afresh(i32 value) {
  asm volatile("" : "+v"(value));
  return value;
}

AM_DEVICE float exp2_fast(float x) { return __builtin_amdgcn_exp2f(x); }
AM_DEVICE float log2_fast(float x) { return __builtin_amdgcn_logf(x); }
AM_DEVICE float rcp_fast(float x) { return __builtin_amdgcn_rcpf(x); }
AM_DEVICE float rsqrt_fast(float x) { return __builtin_amdgcn_rsqf(x); }

AM_DEVICE float fma(float a, float b, float c) { return __builtin_fmaf(a, b, c); }
AM_DEVICE float abs(float x) { return __builtin_fabsf(x); }
AM_DEVICE float min(float a, float b) { return __builtin_fminf(a, b); }
AM_DEVICE float max(float a, float b) { return __builtin_fmaxf(a, b); }
AM_DEVICE u32 upper_halves(u32 lo, u32 hi) { return lo >> 16 | (hi & 0xffff0000u); }
AM_DEVICE u32 mul_high(u32 a, u32 b) { return u32(u64(a) * b >> 32); }

AM_DEVICE float f16_to_float(u16 bits) { return float(bit_cast<_Float16>(bits)); }

// Not v_cvt_pkrtz_f16_f32, which rounds toward zero.
AM_DEVICE u32 pack_f16(float lo, float hi) {
  using Pair = _Float16 __attribute__((ext_vector_type(2)));
  return bit_cast<u32>(Pair{_Float16(lo), _Float16(hi)});
}

AM_DEVICE u32 pack_bf16(float lo, float hi) {
#if defined(__gfx950__)
  using Pair = __bf16 __attribute__((ext_vector_type(2)));
  return bit_cast<u32>(Pair{__bf16(lo), __bf16(hi)});
#else
  return detail::pack_bf16_in_software(lo, hi);
#endif
}

// None of these targets can prefetch from a per-lane address.
AM_DEVICE void prefetch(const void*) {}

// A kernel starts only when the one before it has ended.
struct Predecessor {
  static constexpr bool kMayStillRun = false;
  AM_DEVICE void await() const {}
};

namespace detail {

// Reading the argument where the runtime put it keeps each field a scalar load at its point of
// use. A by-value copy would load them all on entry, and needs scratch if an array is indexed.
template <class Params>
AM_DEVICE const KernelArgument<Params>& kernel_argument() {
  return *(const KernelArgument<Params>*)__builtin_amdgcn_kernarg_segment_ptr();
}

}  // namespace detail
}  // namespace am

#if defined(__GFX7__)
#include "lanes_gfx7.h"
#elif defined(__GFX8__) || defined(__GFX9__)
#include "lanes_wave64.h"
#else
#include "lanes_wave32.h"
#endif

#include "shuffle.h"

// `min_blocks` is ignored: a register cap chosen for NVIDIA's register file would spill here.
#define AM_KERNEL(name, Params, max_threads, min_blocks, ...)                               \
  extern "C" __attribute__((global, amdgpu_flat_work_group_size(1, max_threads))) void      \
  name(::am::detail::KernelArgument<Params>) {                                              \
    const auto& argument = ::am::detail::kernel_argument<Params>();                         \
    __VA_ARGS__(argument.params, argument.first_block + __builtin_amdgcn_workgroup_id_x()); \
  }
