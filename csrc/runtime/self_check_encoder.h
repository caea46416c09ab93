// The self-check's part for encoders.
#pragma once

#include "runtime/device.h"
#include "runtime/self_check_values.h"

namespace elinvar {

// Adds the results of an encoder's attention, activations and pooling to the digest.
void check_encoder(Device& device, int round, Random& random, Digest& digest);

}  // namespace elinvar
