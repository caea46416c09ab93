// A digest of every kernel's results on fixed inputs. Sets that agree on it agree bit for bit.
#pragma once

#include <cstdint>

#include "isa/dispatch.h"

namespace elinvar {

// Each round is a small model of another shape, in every weight format. One takes milliseconds.
uint64_t arithmetic_digest(Isa isa, int rounds);

}  // namespace elinvar
