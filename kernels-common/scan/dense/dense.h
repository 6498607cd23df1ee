// The selective scan's usual case: whole rows, a real A, and a B and C that many channels share.
// Its kernels bring every operand through shared memory by asynchronous copies, a tile ahead.
#pragma once

#include "backward.h"
#include "chain.h"
#include "stage.h"
#include "walk.h"
