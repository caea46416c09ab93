// 64-bit NEON with the dot product extension. scalar.h explains each name.

#include "neon_vectors.h"

using Quads = int8x16_t;
constexpr bool kDotKeepsOffset = false;
constexpr int kInputPlanes = 1;

ELINVAR_INLINE Quads to_quads(Words stored) { return vreinterpretq_s8_u32(stored ^ 0x80808080); }

ELINVAR_INLINE Ints dot_quads(Ints sum, Quads weights, const Words (&inputs)[kInputPlanes]) {
  return vdotq_s32(sum, weights, vreinterpretq_s8_u32(inputs[0]));
}

template <int Largest, int Count> struct LevelDot {
  static constexpr int kOffset = Largest > 127 ? 128 : 0;
  Ints total;

  ELINVAR_INLINE void add(Words levels, Words inputs, int) {
    total = dot_quads(total, kOffset ? to_quads(levels) : vreinterpretq_s8_u32(levels), {inputs});
  }
};
