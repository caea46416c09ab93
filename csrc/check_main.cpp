// Prints each supported instruction set's digest, for builds that run under emulation without Python.
// Usage: check_kernels [ROUNDS [SET]]
#include <cinttypes>
#include <cstdio>
#include <cstdlib>

#include "isa/detect.h"
#include "runtime/self_check.h"

int main(int argc, char** argv) {
  using namespace elinvar;
  const int rounds = argc > 1 ? std::atoi(argv[1]) : 1;
  for (const Isa isa : argc > 2 ? std::vector{find_isa(argv[2])} : supported_isas())
    std::printf("%s %" PRIu64 "\n", isa_name(isa), arithmetic_digest(isa, rounds));
}
