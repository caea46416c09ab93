// A group of 64 inputs in registers: its rotation and its rounding to int8.
//
// Activations have outliers, and one outlier makes its whole group coarse. The Walsh-Hadamard
// transform H spreads it evenly over the group. H * H = 64, so with inputs H x and weights H w / 64
// every dot product is unchanged, and 8-bit inputs in groups of 64 lose less than plain ones in
// groups of 32.
#pragma once

#include "kernels/math.h"

namespace elinvar::ELINVAR_ISA {

constexpr int kGroupVectors = kGroup / kWidth;
using Group = Floats[kGroupVectors];

// Zeros stand in for the elements from `width` on.
ELINVAR_INLINE void load_group(const float* row, int at, int width, Group& group) {
  ELINVAR_UNROLL
  for (int i = 0; i < kGroupVectors; ++i) group[i] = load_until(row, at + i * kWidth, width, 0.0f);
}

ELINVAR_INLINE void store_group(float* to, const Group& group) {
  ELINVAR_UNROLL
  for (int i = 0; i < kGroupVectors; ++i) store(to + i * kWidth, group[i]);
}

ELINVAR_INLINE void scale_group(Group& group, const float* scales) {
  ELINVAR_UNROLL
  for (int i = 0; i < kGroupVectors; ++i) group[i] *= load(scales + i * kWidth);
}

// Each stage turns elements (a, b), a distance apart, into (a + b, a - b).
template <int Distance = 1> ELINVAR_INLINE void hadamard(Group& group) {
  if constexpr (Distance < kWidth) {
    const Floats signs = (lane_indices(0) & Distance) == 0 ? splat(1.0f) : splat(-1.0f);
    ELINVAR_UNROLL
    for (Floats& x : group) x = fused(x, signs, exchange_lanes<Distance>(x));
  } else {
    constexpr int kStep = Distance / kWidth;
    ELINVAR_UNROLL
    for (int i = 0; i < kGroupVectors; ++i) {
      if (i & kStep) continue;
      const Floats a = group[i], b = group[i + kStep];
      group[i] = a + b;
      group[i + kStep] = a - b;
    }
  }
  if constexpr (2 * Distance < kGroup) hadamard<2 * Distance>(group);
}

// Finds the scale that maps the values it is shown onto -127..127. It is NaN if one is not finite.
struct Int8Range {
  // The bits of magnitudes are in their order, with infinity and NaN on top.
  // The floor keeps 127 / peak finite for a run of zeros.
  Ints peak = as_signed(bits_of(splat(0x1p-100f)));

  static ELINVAR_INLINE Ints higher(Ints a, Ints b) { return b > a ? b : a; }

  ELINVAR_INLINE void include(Floats x) { peak = higher(peak, as_signed(bits_of(magnitude(x)))); }

  ELINVAR_INLINE float scale() const {
    const float largest = fold_lanes(__builtin_bit_cast(Floats, peak), [](Floats a, Floats b) ELINVAR_LAMBDA {
      return __builtin_bit_cast(Floats, higher(as_signed(bits_of(a)), as_signed(bits_of(b))));
    });
    return (largest + poison(largest)) / 127.0f;
  }
};

// The nearest integers, as `kRounder` leaves them.
ELINVAR_INLINE Floats round_scaled(Floats x, float inverse_scale) {
  return fused(x, splat(inverse_scale), splat(kRounder));
}

}  // namespace elinvar::ELINVAR_ISA
