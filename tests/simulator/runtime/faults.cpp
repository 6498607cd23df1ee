// Turns what goes wrong inside a simulated kernel into a failed launch: signals, and the checks
// that -fsanitize compiles in. The handlers stand in for UBSan's own library.

#include <pthread.h>
#include <signal.h>

#include <cstdint>

#include "grid.h"
#include "memory.h"

namespace am::sim {
namespace {

constexpr int kSignals[] = {SIGSEGV, SIGBUS, SIGFPE, SIGILL};
constexpr int kSignalCount = sizeof kSignals / sizeof kSignals[0];

struct sigaction earlier_actions[kSignalCount];
stack_t earlier_stack;
char signal_stack[1 << 16];
pthread_t trapped_thread;

void restore_actions() {
  for (int i = 0; i < kSignalCount; ++i) sigaction(kSignals[i], &earlier_actions[i], nullptr);
}

void on_signal(int number, siginfo_t* info, void*) {
  // Another thread's fault is not ours: it recurs on return, under the earlier handler.
  if (!pthread_equal(pthread_self(), trapped_thread)) return restore_actions();
  if (number == SIGFPE) fail("integer division by zero");
  if (number == SIGILL) fail("trap");
  fail("out of bounds: no memory at %p", info->si_addr);
}

// Every record that the compiler passes to a handler begins like this.
struct Location {
  const char* file;
  uint32_t line, column;
};

void fail_at(const char* what, const Location* where) {
  fail("%s at %s:%u", what, where->file, where->line);
}

}  // namespace

// AddressSanitizer's own report of a fault says more than ours, so it keeps the signals.
FaultTrap::FaultTrap() {
  if (sanitizer_present()) return;
  trapped_thread = pthread_self();
  const stack_t stack{signal_stack, 0, sizeof signal_stack};
  sigaltstack(&stack, &earlier_stack);
  struct sigaction action{};
  action.sa_sigaction = on_signal;
  action.sa_flags = SA_SIGINFO | SA_ONSTACK | SA_NODEFER;  // The handler never returns.
  for (int i = 0; i < kSignalCount; ++i) sigaction(kSignals[i], &action, &earlier_actions[i]);
}

FaultTrap::~FaultTrap() {
  if (sanitizer_present()) return;
  restore_actions();
  sigaltstack(&earlier_stack, nullptr);
}

extern "C" {
void __ubsan_handle_type_mismatch_v1(const Location* at) { fail_at("misaligned access", at); }
void __ubsan_handle_out_of_bounds(const Location* at) { fail_at("index outside its array", at); }
void __ubsan_handle_shift_out_of_bounds(const Location* at) { fail_at("shift too wide", at); }
void __ubsan_handle_add_overflow(const Location* at) { fail_at("signed overflow", at); }
void __ubsan_handle_sub_overflow(const Location* at) { fail_at("signed overflow", at); }
void __ubsan_handle_mul_overflow(const Location* at) { fail_at("signed overflow", at); }
void __ubsan_handle_negate_overflow(const Location* at) { fail_at("signed overflow", at); }
void __ubsan_handle_divrem_overflow(const Location* at) { fail_at("signed overflow", at); }
}

}  // namespace am::sim
