// The vector types and operations of the set that ELINVAR_ISA names. scalar.h explains each name.
#pragma once

#include <cstddef>
#include <cstdint>

#if defined(ELINVAR_OVER_SIMDE)
#include "isa/simde.h"
#elif defined(__AVX2__)
// GCC 12 warns about the deliberately undefined operands in its own intrinsics.
#if !defined(__clang__)
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#pragma GCC diagnostic ignored "-Wuninitialized"
#endif
#include <immintrin.h>
#if !defined(__clang__)
#pragma GCC diagnostic pop
#endif
#elif defined(__ARM_FEATURE_DOTPROD)
#include <arm_neon.h>
#endif

#define ELINVAR_INLINE inline __attribute__((always_inline))
#define ELINVAR_QUOTE(text) #text
#define ELINVAR_STRING(text) ELINVAR_QUOTE(text)

namespace elinvar::ELINVAR_ISA {
// clang-format off
#include ELINVAR_STRING(isa/ELINVAR_ISA.h)
// clang-format on
}  // namespace elinvar::ELINVAR_ISA
