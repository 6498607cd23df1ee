// The twin of kernels-cuda/wide_product.h.
#pragma once

#include "primitives.h"

namespace am {

template <class T>
AM_DEVICE T* moved(T* from, i32 count, i32 stride) {
  return from + i64(count * i32(sizeof(T))) / i64(sizeof(T)) * stride;
}

}  // namespace am
