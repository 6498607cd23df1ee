// Fibers for x86-64: a switch saves six registers and makes no system call, unlike swapcontext.
#pragma once

#include <sys/mman.h>

#include <cstdlib>

#include "memory.h"

// Suspends the caller, storing its stack pointer in `from`, and resumes the one stored as `to`.
extern "C" __attribute__((visibility("hidden"))) void switch_fiber(void** from, void* to);
asm(R"(
  .pushsection .text
  .type switch_fiber, @function
switch_fiber:
  push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15
  mov %rsp, (%rdi)
  mov %rsi, %rsp
  pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp
  ret
  .popsection
)");

namespace am::sim {

class Fiber {
 public:
  void* context = nullptr;

  // Makes the next switch to `context` call `body`, which must never return.
  void restart(void (*body)(), int index) {
    if (!stack_) allocate();
    // Staggering the stacks keeps their hot ends from all landing in the same cache sets.
    char* top = stack_ + kStackBytes - index % 64 * 192;
    // The last run never unwound its frames, so their redzones are still marked.
    if (context) allow(context, top - static_cast<char*>(context));
    void** frame = reinterpret_cast<void**>(top) - kSavedRegisters - 2;
    frame[kSavedRegisters] = reinterpret_cast<void*>(body);
    frame[kSavedRegisters + 1] = nullptr;  // Where a backtrace ends.
    context = frame;
  }

 private:
  static constexpr size_t kStackBytes = 256 << 10;
  static constexpr int kSavedRegisters = 6;

  void allocate() {
    const int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | MAP_STACK;
    void* stack = mmap(nullptr, kStackBytes, PROT_READ | PROT_WRITE, flags, -1, 0);
    if (stack == MAP_FAILED || mprotect(stack, 4096, PROT_NONE) != 0) std::abort();
    stack_ = static_cast<char*>(stack);
  }

  char* stack_ = nullptr;
};

}  // namespace am::sim
