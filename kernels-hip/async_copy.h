// AMD's loads into LDS cannot scatter or fill with zeros, so copies pass through registers.
#pragma once

#include "plain_copy.h"
