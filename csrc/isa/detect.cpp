#include "isa/detect.h"

#include <stdexcept>

#if defined(__x86_64__)
#include <cpuid.h>
#elif defined(__APPLE__)
#include <sys/sysctl.h>
#elif defined(__linux__)
#include <sys/auxv.h>
#endif

namespace elinvar {
namespace {

#if defined(__x86_64__)
bool is_zen4() {
  __builtin_cpu_init();
  // Zen 3 has the same family, but no AVX-512.
  return __builtin_cpu_is("amdfam19h") && __builtin_cpu_supports("avx512f");
}

// Clang 14's __builtin_cpu_supports has no name for this or the next.
bool has_f16c() {
  unsigned eax, ebx, ecx, edx;
  return __get_cpuid(1, &eax, &ebx, &ecx, &edx) && (ecx & bit_F16C);
}

bool has_avx_vnni() {
  unsigned eax, ebx, ecx, edx;
  const bool has_subleaf = __get_cpuid_count(7, 0, &eax, &ebx, &ecx, &edx) && eax >= 1;
  return has_subleaf && __get_cpuid_count(7, 1, &eax, &ebx, &ecx, &edx) && (eax & bit_AVXVNNI);
}

// The builtin also checks that the system saves the 256-bit registers, which is all that AVX-VNNI needs.
bool has_avx2() { return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && has_f16c(); }

bool has_avx512() {
#ifdef ELINVAR_EMULATE_AVX512
  return true;
#else
  return __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
         __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512vnni");
#endif
}

bool can_run(Isa isa) {
  if (isa == Isa::avx512) return has_avx2() && has_avx512();
  if (isa == Isa::avx_vnni) return has_avx2() && has_avx_vnni();
  if (isa == Isa::avx2) return has_avx2();
  return true;
}

#else
#if defined(__APPLE__)
bool has_dot_product() { return true; }  // From the M1 on.

// Before macOS 12 the name is unknown, and so are processors that have it.
bool has_i8mm() {
  int present = 0;
  size_t size = sizeof present;
  return sysctlbyname("hw.optional.arm.FEAT_I8MM", &present, &size, nullptr, 0) == 0 && present;
}
#elif defined(__linux__)
// HWCAP_ASIMDDP and HWCAP2_I8MM. Older systems' headers lack the second.
constexpr unsigned long kDotProductBit = 1 << 20, kI8mmBit = 1 << 13;

bool has_dot_product() { return getauxval(AT_HWCAP) & kDotProductBit; }
bool has_i8mm() { return getauxval(AT_HWCAP2) & kI8mmBit; }
#else
bool has_dot_product() { return false; }
bool has_i8mm() { return false; }
#endif

bool is_zen4() { return false; }

bool can_run(Isa isa) {
  if (isa == Isa::i8mm) return has_dot_product() && has_i8mm();
  if (isa == Isa::neon) return has_dot_product();
  return true;
}
#endif

}  // namespace

const bool kPrefetchesIntoL2 = is_zen4();

std::vector<Isa> supported_isas() {
  std::vector<Isa> found;
  for (int index = 0; index < kIsaCount; ++index) {
    const Isa isa = static_cast<Isa>(index);
    if (is_built(isa) && can_run(isa)) found.push_back(isa);
  }
  return found;
}

Isa find_isa(const std::string& name) {
  for (const Isa isa : supported_isas()) {
    if (name == isa_name(isa)) return isa;
  }
  throw std::invalid_argument("this processor cannot run the kernel set " + name);
}

}  // namespace elinvar
