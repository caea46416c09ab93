// Compiled once for each instruction set, which ELINVAR_SET names.
//
// Nothing here may use an inline function of the standard library: the linker keeps one copy of
// each, and could keep one that needs instructions this machine lacks.
#include "kernel_set.h"

#if defined(ELINVAR_OVER_SIMDE)
#include "simd/simde.h"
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

namespace elinvar {
namespace {

// Each header builds on those above it.
// clang-format off
#include ELINVAR_STRING(simd/ELINVAR_SET.h)
#include "kernels/lanes.h"
#include "kernels/math.h"
#include "kernels/groups.h"
#include "kernels/pack.h"
#include "kernels/linear.h"
#include "kernels/rows.h"
#include "kernels/attention.h"
#include "kernels/logits.h"
// clang-format on

}  // namespace

namespace sets {
extern const KernelSet ELINVAR_SET = {
    .name = ELINVAR_STRING(ELINVAR_SET),
    .measure_inputs = measure_inputs,
    .pack_panel = pack_panel,
    .read_row = read_row,
    .pack_input = pack_input,
    .multiply_panel = multiply_panel,
    .rms_norm = rms_norm,
    .subtract_mean = subtract_mean,
    .scale_and_add = scale_and_add,
    .soft_cap = soft_cap,
    .store_kv = store_kv,
    .attend = attend,
    .checked_max = checked_max,
    .find_first = find_first,
    .log_sum_exp = log_sum_exp,
    .temper = temper,
    .add_gumbel_noise = add_gumbel_noise,
};
}  // namespace sets
}  // namespace elinvar
