// NEON with the int8 matrix extension. scalar.h explains each name, but for those of kernels/pair_tiles.h.

#include "neon_vectors.h"

ELINVAR_INLINE Ints dot_unsigned(Ints sum, Words levels, Words inputs) {
  return vusdotq_s32(sum, vreinterpretq_u8_u32(levels), vreinterpretq_s8_u32(inputs));
}

#include "unsigned_dot.h"

#define ELINVAR_PAIRS_ROWS

// Adds the dot products of two outputs' 8 unsigned levels with two rows' 8 int8 inputs, as [output][row].
ELINVAR_INLINE Ints dot_pairs(Ints sums, Words levels, Words inputs) {
  return vusmmlaq_s32(sums, vreinterpretq_u8_u32(levels), vreinterpretq_s8_u32(inputs));
}
