// A sum in global memory to which two blocks add.
#pragma once

#include "primitives.h"

namespace am {

// `*sum` starts at zero and takes two terms at most, so their order changes no bit. The predicate
// is written out, as the compiler would otherwise branch, and split the caller's schedule there.
AM_DEVICE void add_to_pair(float* sum, float term, bool valid) {
  asm volatile("{.reg .pred p; setp.ne.u32 p, %2, 0; @p red.global.add.f32 [%0], %1;}"
               :
               : "l"(sum), "f"(term), "r"(u32(valid)));
}

}  // namespace am
