// The causal convolution:  out[t] = act(bias + sum over j of weight[width - 1 - j] * x[t - j]).
//
// x and out are (batch, dim, seqlen). A pass takes up to three steps:
//   marks.h   counts the taps of each token, if sequences are packed;
//   time_last.h, channel_last.h or wide.h  do the bulk, which knows nothing of states;
//   edges.h   does the tokens that a state touches, and the states.
// update.h has the decode steps.
#pragma once

#include "conv/channel_last.h"
#include "conv/edges.h"
#include "conv/marks.h"
#include "conv/time_last.h"
#include "conv/update.h"
#include "conv/wide.h"
