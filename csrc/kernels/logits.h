// Passes over one row of logits.
#pragma once

#include <cstdint>

#include "isa/dispatch.h"

namespace elinvar {

struct NoiseKey {
  uint32_t first, second;
};

// The largest value, or NaN if one is NaN or +inf, or is -inf while `masks_allowed` is false.
ELINVAR_KERNEL(checked_max, float(const float* x, int count, bool masks_allowed));

// The first index of `value`, which must occur.
ELINVAR_KERNEL(find_first, int(const float* x, int count, float value));

// log(sum(exp(x - peak)))
ELINVAR_KERNEL(log_sum_exp, float(const float* x, int count, float peak));

// x = (x - peak) / temperature, and weights = exp(x) if they are wanted.
ELINVAR_KERNEL(temper, void(float* x, int count, float peak, float temperature, float* weights));

// `x` begins at the token `first_id`.
ELINVAR_KERNEL(add_gumbel_noise, void(const float* x, int first_id, int count, NoiseKey key, float* out));

}  // namespace elinvar
