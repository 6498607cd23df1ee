// The twin of kernels-cuda/teams.h. All calls count as one barrier.
#pragma once

#include "view.h"

namespace am {

template <int THREADS>
AM_DEVICE void meet_teams() {
  barrier();
}

}  // namespace am
