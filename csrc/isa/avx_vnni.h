// AVX2 with AVX-VNNI, which is AVX-512's dot product on 16 registers of 256 bits. scalar.h explains each
// name.

#include "avx2_vectors.h"

// Two vpdpbusd start in each cycle and take 5, so they need 10 independent sums. 6 rows by 2 vectors of
// them leave 4 registers for operands, at 8 loads to 12 products.
constexpr int kIntTileRows = 6, kIntTileSums = 12, kLevelTileSums = 12;
// 8 registers of weights leave room for 4 sums. The next rows' sums overlap with them.
constexpr int kBlockTileVectors = 1, kBlockTileRows = 4;

// With the intrinsic, GCC 12 copies every sum to another register and back. Without {vex}, the assembler
// would choose AVX-512's encoding.
ELINVAR_INLINE Ints dot_unsigned(Ints sum, Words levels, Words inputs) {
  asm("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sum) : "x"(levels), "x"(inputs));
  return sum;
}

#include "unsigned_dot.h"
