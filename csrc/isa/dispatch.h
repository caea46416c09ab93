// The instruction sets, and calls from portable code into the kernels of one of them.
//
// A kernel's source is compiled once for each set, with ELINVAR_ISA naming it, and all versions give
// the same bits. That source may use no inline function of the standard library and no static
// initializer: the linker keeps one copy of each, and could keep one that this processor cannot run.
#pragma once

// Calls APPLY for each set of this architecture, fastest first.
#if defined(__x86_64__)
#define ELINVAR_EACH_ISA(APPLY, ...) \
  APPLY(avx512, __VA_ARGS__) APPLY(avx2, __VA_ARGS__) APPLY(scalar, __VA_ARGS__)
#else
#define ELINVAR_EACH_ISA(APPLY, ...) APPLY(neon, __VA_ARGS__) APPLY(scalar, __VA_ARGS__)
#endif

namespace elinvar {

#define ELINVAR_ENUMERATOR(isa, ...) isa,
enum class Isa { ELINVAR_EACH_ISA(ELINVAR_ENUMERATOR, ) };

#define ELINVAR_NAME(isa, ...) #isa,
constexpr const char* kIsaNames[] = {ELINVAR_EACH_ISA(ELINVAR_NAME, )};
constexpr int kIsaCount = sizeof kIsaNames / sizeof *kIsaNames;

// Whether weights and KV pages are prefetched only as far as the L2 cache. That reads up to 40% faster on
// Zen 4, but up to 15% slower on Ice Lake and 30% on Zen 5, so only Zen 4 does it.
[[gnu::visibility("hidden")]] extern const bool kPrefetchesIntoL2;

// Every set's version of one single-threaded function.
template <class Signature> struct Kernel;

template <class Result, class... Parameters> struct Kernel<Result(Parameters...)> {
  using Function = Result(Parameters...);

  Function* versions[kIsaCount];

  Result operator()(Isa isa, Parameters... arguments) const {
    return versions[static_cast<int>(isa)](arguments...);
  }
};

}  // namespace elinvar

#define ELINVAR_DECLARE_VERSION(isa, name, ...) \
  namespace isa {                               \
  Kernel<__VA_ARGS__>::Function name;           \
  }
#define ELINVAR_VERSION(isa, name) isa::name,

// ELINVAR_KERNEL(name, signature) declares a kernel, inside namespace elinvar. Its source defines
// `ELINVAR_ISA::name(arguments...)`, and portable code calls `kernels::name(isa, arguments...)`.
// Callers check every size. Float rows must be readable and writable up to the next multiple of 64.
#define ELINVAR_KERNEL(name, ...)                                                                 \
  ELINVAR_EACH_ISA(ELINVAR_DECLARE_VERSION, name, __VA_ARGS__)                                    \
  namespace kernels {                                                                             \
  [[maybe_unused]] constexpr Kernel<__VA_ARGS__> name{{ELINVAR_EACH_ISA(ELINVAR_VERSION, name)}}; \
  }                                                                                               \
  static_assert(true)
