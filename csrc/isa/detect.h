// Finds the instruction sets that this processor can run.
#pragma once

#include <string>
#include <vector>

#include "isa/dispatch.h"

namespace elinvar {

// Fastest first. The last is the scalar set.
std::vector<Isa> supported_isas();

// Throws unless this processor can run it.
Isa find_isa(const std::string& name);

inline const char* isa_name(Isa isa) { return kIsaNames[static_cast<int>(isa)]; }

}  // namespace elinvar
