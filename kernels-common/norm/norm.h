// Both directions of the residual and gated norms.
#pragma once

#include "norm/backward.h"
#include "norm/forward.h"
