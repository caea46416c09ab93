// The self-check's part for attention that threads share.
#pragma once

#include "runtime/self_check_values.h"

namespace elinvar {

// Runs one token's attention in parts, over the end of a segment, in each recipe.
void check_attention_parts(Isa isa, Random& random, Digest& digest);

}  // namespace elinvar
