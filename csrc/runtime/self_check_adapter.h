// The self-check's part for LoRA adapters.
#pragma once

#include "runtime/self_check_values.h"

namespace elinvar {

// Runs an adapter's two products, in both types of weights and for every height of a tile.
void check_adapter(Isa isa, Random& random, Digest& digest);

}  // namespace elinvar
