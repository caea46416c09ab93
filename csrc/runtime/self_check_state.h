// The self-check's part for recurrent layers.
#pragma once

#include "runtime/device.h"
#include "runtime/self_check_values.h"

namespace elinvar {

// Adds the results of every recurrent operation to the digest, through a snapshot and rejected drafts.
void check_state(Device& device, int round, Random& random, Digest& digest);

}  // namespace elinvar
