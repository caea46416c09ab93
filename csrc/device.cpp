#include "device.h"

#if defined(__aarch64__) && defined(__linux__)
#include <asm/hwcap.h>
#include <sys/auxv.h>
#endif

namespace elinvar {
namespace sets {
extern const KernelSet scalar, avx2, avx512, neon;
}

namespace {

constexpr int kMaxThreads = 1024;

const KernelSet& find_kernel_set(const std::string& name) {
  for (const KernelSet* set : supported_kernel_sets()) {
    if (name == set->name) return *set;
  }
  throw std::invalid_argument("this processor cannot run the kernel set " + name);
}

int checked_threads(int threads) {
  require(threads >= 1 && threads <= kMaxThreads, "threads must be from 1 to 1024");
  return threads;
}

}  // namespace

std::vector<const KernelSet*> supported_kernel_sets() {
  std::vector<const KernelSet*> found;
#if defined(__x86_64__)
  const bool avx2 =
      __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && __builtin_cpu_supports("f16c");
#ifdef ELINVAR_EMULATE_AVX512
  const bool avx512 = true;
#else
  const bool avx512 = __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
                      __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512vnni");
#endif
  if (avx2 && avx512) found.push_back(&sets::avx512);
  if (avx2) found.push_back(&sets::avx2);
#elif defined(__linux__)
  if (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) found.push_back(&sets::neon);
#elif defined(__APPLE__)
  found.push_back(&sets::neon);
#endif
  found.push_back(&sets::scalar);
  return found;
}

Device::Device(const KernelSet& kernel_set, int threads)
    : kernels(kernel_set), pool(checked_threads(threads)), scratch(threads) {}

Device::Device(const std::string& kernel_set, int threads) : Device(find_kernel_set(kernel_set), threads) {}

}  // namespace elinvar
