// Prints each supported instruction set's digest, for builds that run under emulation without Python.
#include <cinttypes>
#include <cstdio>
#include <cstdlib>

#include "isa/detect.h"
#include "runtime/self_check.h"

int main(int argc, char** argv) {
  const int rounds = argc > 1 ? std::atoi(argv[1]) : 1;
  for (const elinvar::Isa isa : elinvar::supported_isas()) {
    std::printf("%s %" PRIu64 "\n", elinvar::isa_name(isa), elinvar::arithmetic_digest(isa, rounds));
  }
}
