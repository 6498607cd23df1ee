// The selective scan of whole rows with few states, as vision models have, or with few channels.
//
// A lane owns a run of eight steps in each tile, and takes the states one after another. Tokens go
// between memory and registers, a tile ahead. Where there are few rows, several teams of lanes take
// successive steps of each.
#pragma once

#include "backward.h"
#include "forward.h"
