// Prints each supported kernel set's digest, for builds that run under emulation without Python.
#include <cinttypes>
#include <cstdio>
#include <cstdlib>

#include "self_check.h"

int main(int argc, char** argv) {
  const int rounds = argc > 1 ? std::atoi(argv[1]) : 1;
  for (const elinvar::KernelSet* set : elinvar::supported_kernel_sets()) {
    std::printf("%s %" PRIu64 "\n", set->name, elinvar::arithmetic_digest(*set, rounds));
  }
}
