// The instruction sets, and calls from portable code into the kernels of one of them.
//
// A kernel's source is compiled once for each set, with ELINVAR_ISA naming it, and all versions give
// the same bits. That source may use no inline function of the standard library and no static
// initializer: the linker keeps one copy of each, and could keep one that this processor cannot run.
#pragma once

// Calls APPLY(set, base) for each set of this architecture, fastest first. A set whose base is another one
// adds only int8 dot products to it, and takes every other kernel from it.
#if defined(__x86_64__)
#define ELINVAR_EACH_ISA(APPLY, ...) \
  APPLY(avx512, avx512, __VA_ARGS__) \
  APPLY(avx_vnni, avx2, __VA_ARGS__) \
  APPLY(avx2, avx2, __VA_ARGS__)     \
  APPLY(scalar, scalar, __VA_ARGS__)
#else
#define ELINVAR_EACH_ISA(APPLY, ...) \
  APPLY(i8mm, neon, __VA_ARGS__)     \
  APPLY(neon, neon, __VA_ARGS__)     \
  APPLY(scalar, scalar, __VA_ARGS__)
#endif

// The sets that a test's build leaves out.
#ifndef ELINVAR_UNUSED_ISAS
#define ELINVAR_UNUSED_ISAS
#endif

namespace elinvar {

#define ELINVAR_ENUMERATOR(isa, ...) isa,
enum class Isa { ELINVAR_EACH_ISA(ELINVAR_ENUMERATOR, ) };

#define ELINVAR_NAME(isa, ...) #isa,
constexpr const char* kIsaNames[] = {ELINVAR_EACH_ISA(ELINVAR_NAME, )};
constexpr int kIsaCount = sizeof kIsaNames / sizeof *kIsaNames;

template <Isa... Sets> static constexpr bool is_one_of([[maybe_unused]] Isa isa) {
  return ((isa == Sets) || ...);
}
[[maybe_unused]] static constexpr bool is_built(Isa isa) { return !is_one_of<ELINVAR_UNUSED_ISAS>(isa); }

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

// Where one kernel calls another by its plain name, a set finds its base's.
#ifdef ELINVAR_BASE_ISA
namespace elinvar::ELINVAR_BASE_ISA {}
namespace elinvar::ELINVAR_ISA {
using namespace ELINVAR_BASE_ISA;
}
#endif

// `OWNER` is one of these, and chooses the set that compiles a set's version of a kernel.
#define ELINVAR_ITSELF(isa, base) isa
#define ELINVAR_ITS_BASE(isa, base) base

#define ELINVAR_DECLARE_VERSION(isa, base, OWNER, name, ...) \
  namespace OWNER(isa, base) {                               \
  Kernel<__VA_ARGS__>::Function name;                        \
  }
#define ELINVAR_VERSION(isa, base, OWNER, name) is_built(Isa::isa) ? OWNER(isa, base)::name : nullptr,
#define ELINVAR_DECLARE_KERNEL(OWNER, name, ...)                                                         \
  ELINVAR_EACH_ISA(ELINVAR_DECLARE_VERSION, OWNER, name, __VA_ARGS__)                                    \
  namespace kernels {                                                                                    \
  [[maybe_unused]] constexpr Kernel<__VA_ARGS__> name{{ELINVAR_EACH_ISA(ELINVAR_VERSION, OWNER, name)}}; \
  }                                                                                                      \
  static_assert(true)

// ELINVAR_KERNEL(name, signature) declares a kernel, inside namespace elinvar. Its source defines
// `ELINVAR_ISA::name(arguments...)`, and portable code calls `kernels::name(isa, arguments...)`.
// Callers check every size. Float rows must be readable and writable up to the next multiple of 64.
#define ELINVAR_KERNEL(name, ...) ELINVAR_DECLARE_KERNEL(ELINVAR_ITS_BASE, name, __VA_ARGS__)

// The same for a kernel with int8 dot products, whose source is one of CMakeLists.txt's `dot_sources`.
#define ELINVAR_DOT_KERNEL(name, ...) ELINVAR_DECLARE_KERNEL(ELINVAR_ITSELF, name, __VA_ARGS__)
