#include "isa/detect.h"

#include <stdexcept>

#if defined(__x86_64__)
#include <cpuid.h>
#elif defined(__linux__)
#include <asm/hwcap.h>
#include <sys/auxv.h>
#endif

namespace elinvar {

#if defined(__x86_64__)
static bool is_zen4() {
  __builtin_cpu_init();
  // Zen 3 has the same family, but no AVX-512.
  return __builtin_cpu_is("amdfam19h") && __builtin_cpu_supports("avx512f");
}

// Clang 14's __builtin_cpu_supports has no name for it.
static bool has_f16c() {
  unsigned eax, ebx, ecx, edx;
  return __get_cpuid(1, &eax, &ebx, &ecx, &edx) && (ecx & bit_F16C);
}

const bool kPrefetchesIntoL2 = is_zen4();
#else
const bool kPrefetchesIntoL2 = false;
#endif

std::vector<Isa> supported_isas() {
  std::vector<Isa> found;
#if defined(__x86_64__)
  const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && has_f16c();
#ifdef ELINVAR_EMULATE_AVX512
  const bool avx512 = true;
#else
  const bool avx512 = __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
                      __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512vnni");
#endif
  if (avx2 && avx512) found.push_back(Isa::avx512);
  if (avx2) found.push_back(Isa::avx2);
#elif defined(__linux__)
  if (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) found.push_back(Isa::neon);
#elif defined(__APPLE__)
  found.push_back(Isa::neon);
#endif
  found.push_back(Isa::scalar);
  return found;
}

Isa find_isa(const std::string& name) {
  for (const Isa isa : supported_isas()) {
    if (name == isa_name(isa)) return isa;
  }
  throw std::invalid_argument("this processor cannot run the kernel set " + name);
}

}  // namespace elinvar
