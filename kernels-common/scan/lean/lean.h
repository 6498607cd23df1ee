// The selective scan with one state, as vision models have it. Moving the tokens is most of its
// work, so they go straight between memory and registers.
//
// It takes whole rows that are aligned in fours along time. A lane owns a run of eight steps in
// each tile, and a channel's lanes join their runs as in lanes.h.
#pragma once

#include "backward.h"
#include "forward.h"
