// The sigmoid of a row, for routers and gates.
#pragma once

#include "isa/dispatch.h"

namespace elinvar {

// An infinite x gives NaN, or the sigmoid would hide an overflow.
ELINVAR_KERNEL(sigmoid_row, void(const float* x, int count, float* out));

}  // namespace elinvar
