// `store_run<4>` for hot stores to shared memory, which stay whole by themselves. The integer that
// keeps other stores whole on NVIDIA makes ptxas copy each through the same four registers.
#pragma once

#include "view.h"

namespace am {

template <class T>
AM_DEVICE void store_shared_four(T* address, const T* from) {
  *reinterpret_cast<Packed<T, 4>*>(address) = {{from[0], from[1], from[2], from[3]}};
}

}  // namespace am
