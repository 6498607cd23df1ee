// A step through global memory by a product of 32-bit factors, in one instruction.
#pragma once

#include "primitives.h"

namespace am {

// `from + count * stride`, where `count` elements have a size of 32 bits. Written out, a factor
// that no loop changes is widened early, and each step then takes six instructions.
template <class T>
AM_DEVICE T* moved(T* from, i32 count, i32 stride) {
  asm("mad.wide.s32 %0, %1, %2, %0;" : "+l"(from) : "r"(count * i32(sizeof(T))), "r"(stride));
  __builtin_assume(__isGlobal(from));
  return from;
}

}  // namespace am
