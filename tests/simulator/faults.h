// Small kernels, each with one fault that hardware would often hide, or with none.
#include "primitives.h"
#include "view.h"
#include "math.h"

namespace am {

// Two blocks of 128 threads, with one float of `out` and of shared memory for each thread.
struct Faults {
  float* out;
};

#define AM_FAULT(name)                                                  \
  void name##_body(float* out, float* shared, i32 thread, u32 block);   \
  void name##_run(const Faults& p, u32 block) {                         \
    name##_body(p.out + block * 128, shared_memory<float>(), thread_index(), block); \
  }                                                                     \
  AM_KERNEL(name, Faults, 128, 1, name##_run)                           \
  void name##_body(float* out, float* shared, i32 thread, u32 block)

AM_FAULT(sound) {
  shared[thread] = float(thread);
  wave_barrier();
  const float neighbour = shared[thread ^ 1];
  barrier();
  out[thread] = neighbour + shared[127 - thread];
  barrier();
  shared[0] = 1.0f;  // Every thread stores the same value.
}

AM_FAULT(unwritten_shared) { out[thread] = shared[thread]; }

AM_FAULT(no_barrier_before_load) {
  shared[thread] = 1.0f;
  wave_barrier();
  out[thread] = shared[127 - thread];
}

AM_FAULT(no_barrier_before_store) {
  shared[thread] = 1.0f;
  barrier();
  out[thread] = shared[127 - thread];
  shared[thread] = 2.0f;
}

AM_FAULT(shuffle_as_wave_barrier) {
  shared[thread] = 1.0f;
  const float sum = wave_sum(1.0f);
  out[thread] = sum + shared[thread ^ 1];
}

AM_FAULT(store_after_broadcast) {
  if (thread == 0) shared[0] = 1.0f;
  barrier();
  if (thread >= kWave) return;
  out[thread] = wave_sum(shared[0]);
  if (thread == 0) shared[0] = 2.0f;
}

AM_FAULT(different_values) { shared[0] = float(thread); }
AM_FAULT(blocks_collide) { out[thread - i32(block) * 128] = float(block); }
AM_FAULT(past_shared) { shared[thread + 1] = 1.0f; }
AM_FAULT(past_tensor) { shared[thread] = out[thread + 1]; }
AM_FAULT(before_tensor) { shared[thread] = out[thread - 1]; }
AM_FAULT(null_tensor) { shared[thread] = reinterpret_cast<float*>(u64(block) * 4)[thread]; }

AM_FAULT(misaligned_vector) {
  if (thread == 1) store_packed(out, load_packed<4>(shared + thread));
}

AM_FAULT(divergent_barrier) {
  if (thread != 5) barrier();
}

AM_FAULT(different_barriers) {
  if (thread < 64) {
    barrier();
  } else {
    barrier();
  }
}

AM_FAULT(divergent_shuffle) {
  if (thread % 2) out[thread] = shuffle_xor<2>(1.0f);
}

AM_FAULT(not_uniform) { out[thread] = float(uniform(thread / 16)); }

AM_FAULT(copy_not_awaited) {
  if (thread < 32) sim::defer_copy(shared + 4 * thread, out + 4 * thread, 16, 16);
  sim::commit_copies();
  sim::wait_copies(1);
  barrier();
  out[thread] = shared[thread];
}

AM_FAULT(copy_awaited_after_barrier) {
  if (thread < 32) sim::defer_copy(shared + 4 * thread, out + 4 * thread, 16, 16);
  sim::commit_copies();
  barrier();
  sim::wait_copies(0);
  if (thread == 127) out[thread] = shared[0];
}

}  // namespace am
