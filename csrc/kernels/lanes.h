// What every kernel builds on: loads, stores, and reductions in a fixed order.
#pragma once

#include "formats/sizes.h"
#include "isa/vectors.h"

#define ELINVAR_UNROLL _Pragma("GCC unroll 16")
#define ELINVAR_NO_UNROLL _Pragma("GCC unroll 1")
#define ELINVAR_LAMBDA __attribute__((always_inline))

namespace elinvar::ELINVAR_ISA {

constexpr float kInfinity = __builtin_inff();
constexpr int kLineFloats = kCacheLine / sizeof(float);

template <class Vector = Floats> ELINVAR_INLINE Vector load(const void* from) {
  Vector x;
  __builtin_memcpy(&x, from, sizeof x);
  return x;
}

template <class Vector> ELINVAR_INLINE void store(void* to, Vector x) { __builtin_memcpy(to, &x, sizeof x); }

// Subtracting zero keeps the sign of -0; adding it would not.
ELINVAR_INLINE Floats splat(float x) { return x - Floats{}; }
ELINVAR_INLINE Ints splat(int32_t x) { return x + Ints{}; }
ELINVAR_INLINE Words splat(uint32_t x) { return x + Words{}; }

ELINVAR_INLINE Words bits_of(Floats x) { return __builtin_bit_cast(Words, x); }
ELINVAR_INLINE Floats from_bits(Words x) { return __builtin_bit_cast(Floats, x); }
ELINVAR_INLINE Ints as_signed(Words x) { return __builtin_bit_cast(Ints, x); }

ELINVAR_INLINE Floats magnitude(Floats x) { return from_bits(bits_of(x) & 0x7fffffff); }
// Ignores a NaN in `b`.
ELINVAR_INLINE Floats larger(Floats a, Floats b) { return b > a ? b : a; }

// Zero for a finite x, else NaN. Added to a scale, it carries on a fault that `larger` or a
// conversion to integers would swallow.
template <class T> ELINVAR_INLINE T poison(T x) { return x - x; }

ELINVAR_INLINE Ints lane_indices(int first) {
  static constexpr int32_t kIndices[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return load<Ints>(kIndices) + first;
}

// The vector at `x[at]`, with `filler` in the lanes from `count` on.
ELINVAR_INLINE Floats load_until(const float* x, int at, int count, float filler) {
  const Floats loaded = load(x + at);
  if (at + kWidth <= count) return loaded;
  return lane_indices(at) < count ? loaded : splat(filler);
}

// Stores at `x[at]`, and leaves the floats from `count` on as they are: they may be another thread's.
ELINVAR_INLINE void store_until(float* x, int at, int count, Floats values) {
  if (at + kWidth <= count) {
    store(x + at, values);
  } else if (at < count) {
    __builtin_memcpy(x + at, &values, (count - at) * sizeof(float));
  }
}

ELINVAR_INLINE float lane_of(Floats x, int lane) {
  return load<float>(reinterpret_cast<const float*>(&x) + lane);
}

// Turns a square of vectors over, so that lane j of vector i becomes lane i of vector j.
template <int Distance = 1> ELINVAR_INLINE void transpose(Floats (&square)[kWidth]) {
  if constexpr (Distance < kWidth) {
    const auto is_low = (lane_indices(0) & Distance) == 0;
    ELINVAR_UNROLL
    for (int i = 0; i < kWidth; ++i) {
      if (i & Distance) continue;
      const Floats low = square[i], high = square[i + Distance];
      square[i] = is_low ? low : exchange_lanes<Distance>(high);
      square[i + Distance] = is_low ? exchange_lanes<Distance>(low) : high;
    }
    transpose<2 * Distance>(square);
  }
}

// Joins lane i with lane i + Distance, halving the distance down to 1.
template <int Distance = kWidth / 2, class Join> ELINVAR_INLINE float fold_lanes(Floats x, Join join) {
  if constexpr (Distance == 0) {
    return lane_of(x, 0);
  } else {
    return fold_lanes<Distance / 2>(join(x, exchange_lanes<Distance>(x)), join);
  }
}

ELINVAR_INLINE float largest_lane(Floats x) {
  return fold_lanes(x, [](Floats a, Floats b) ELINVAR_LAMBDA { return larger(a, b); });
}

// Its order depends on the width, so it serves only sums that are exact.
ELINVAR_INLINE float add_lanes(Floats x) {
  return fold_lanes(x, [](Floats a, Floats b) ELINVAR_LAMBDA { return a + b; });
}

// Sums a row in 16 virtual lanes, element i going to lane i % 16, and joins them in a fixed tree.
// `add(sum, at)` adds the vector that starts at element `at`, and must add zeros from `count` on.
template <class Add> ELINVAR_INLINE float sum_row(int count, Add add) {
  constexpr int kParts = kSumLanes / kWidth;
  Floats parts[kParts] = {};
  for (int at = 0; at < count; at += kSumLanes) {
    ELINVAR_UNROLL
    for (int i = 0; i < kParts; ++i) parts[i] = add(parts[i], at + i * kWidth);
  }
  for (int half = kParts / 2; half > 0; half /= 2) {
    for (int i = 0; i < half; ++i) parts[i] += parts[i + half];
  }
  return add_lanes(parts[0]);
}

}  // namespace elinvar::ELINVAR_ISA
