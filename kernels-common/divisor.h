// Division by a launch constant, for units whose parameters hold a `Divisor` (src/gpu/divisor.rs).
#pragma once

#include "primitives.h"

namespace am {

struct Division {
  u32 quotient, remainder;
};

// Exact for `number` below 2^31.
AM_DEVICE Division divide(u32 number, const Divisor& by) {
  const u32 quotient = (mul_high(number, by.multiplier) + number) >> by.shift;
  return {quotient, number - quotient * by.value};
}

}  // namespace am
