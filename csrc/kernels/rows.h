// Passes over one row of activations that several operations share. `out` may be an input.
#pragma once

#include "isa/dispatch.h"

namespace elinvar {

ELINVAR_KERNEL(rms_norm, void(const float* x, const float* weight, int width, float epsilon, float* out));

// out = x * scale + addend, which is optional.
ELINVAR_KERNEL(scale_and_add, void(const float* x, float scale, const float* addend, int width, float* out));

}  // namespace elinvar
