// AVX2 with FMA and F16C. scalar.h explains each name.

#include "avx2_vectors.h"

constexpr int kIntTileRows = 3, kIntTileSums = 12, kLevelTileSums = 6;
constexpr int kBlockTileVectors = 1, kBlockTileRows = 2;

// vpmaddubsw saturates at 16 bits, which offset weights would pass and the inputs' magnitudes do not
// (2 * 127 * 128 < 32768). So the inputs' signs move to the weights. An exclusive or moves them,
// because on Zen 3 vpsignb would take a third of the multipliers' time.
using Quads = Words;
constexpr bool kDotKeepsOffset = false;
constexpr int kInputPlanes = 2;

ELINVAR_INLINE Quads to_quads(Words stored) { return stored; }

ELINVAR_INLINE Ints dot_quads(Ints sum, Quads weights, const Words (&inputs)[kInputPlanes]) {
  const __m256i pairs = _mm256_maddubs_epi16(__m256i(inputs[0]), __m256i(weights ^ inputs[1]));
  sum += Ints(_mm256_madd_epi16(pairs, _mm256_set1_epi16(1)));
  asm("" : "+x"(sum));  // Keeps GCC from regrouping the additions, which spills the tile.
  return sum;
}

// Small levels cannot saturate, and several quads' products are even added up in 16 bits.
template <int Largest, int Count> struct LevelDot {
  static constexpr int kOffset = Largest > 127 ? 128 : 0;
  static constexpr int kFitting = Largest > 127 ? 1 : 32767 / (2 * 127 * Largest);
  static constexpr int kQuadsIn16Bits = kFitting < Count ? kFitting : Count;
  static_assert(Count % kQuadsIn16Bits == 0);
  Ints total;
  __m256i pairs;

  ELINVAR_INLINE void add(Words levels, Words inputs, int index) {
    const __m256i centred = __m256i(levels ^ 0x80808080);
    const __m256i products =
        kOffset ? _mm256_maddubs_epi16(_mm256_abs_epi8(centred), _mm256_sign_epi8(__m256i(inputs), centred))
                : _mm256_maddubs_epi16(__m256i(levels), __m256i(inputs));
    pairs = index % kQuadsIn16Bits == 0 ? products : _mm256_add_epi16(pairs, products);
    if ((index + 1) % kQuadsIn16Bits == 0) {
      total = Ints(Words(total) + Words(_mm256_madd_epi16(pairs, _mm256_set1_epi16(1))));
      asm("" : "+x"(total));  // As in `dot_quads`.
    } else {
      asm("" : "+x"(pairs));
    }
  }
};
