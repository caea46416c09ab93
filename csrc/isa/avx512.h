// AVX-512 F, BW, DQ and VL, with VNNI. scalar.h explains each name.

using Floats = float __attribute__((vector_size(64)));
using Ints = int32_t __attribute__((vector_size(64)));
using Words = uint32_t __attribute__((vector_size(64)));

constexpr int kWidth = 16;
constexpr int kRegisters = 32;
// 6 rows by 4 vectors of sums, 4 of weights and 1 input fit 32 registers, at 10 loads to 24 products.
constexpr int kFloatTileRows = 6, kFloatTileSums = 24;
constexpr int kIntTileRows = 6, kIntTileSums = 24, kLevelTileSums = 24;
// 16 registers of weights, and 8 independent sums to hide the latency.
constexpr int kBlockTileVectors = 2, kBlockTileRows = 4;

ELINVAR_INLINE Floats fused(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
ELINVAR_INLINE Floats to_floats(Ints x) { return __builtin_convertvector(x, Floats); }

ELINVAR_INLINE Floats load_int8(const int8_t* from) {
  return to_floats(Ints(_mm512_cvtepi8_epi32(_mm_loadu_si128(reinterpret_cast<const __m128i*>(from)))));
}

ELINVAR_INLINE void store_low_bytes(int8_t* to, Words x) {
  _mm_storeu_si128(reinterpret_cast<__m128i*>(to), _mm512_cvtepi32_epi8(__m512i(x)));
}

ELINVAR_INLINE Floats load_bf16(const uint16_t* from) {
  return Floats(Words(_mm512_cvtepu16_epi32(_mm256_loadu_si256(reinterpret_cast<const __m256i*>(from))))
                << 16);
}

ELINVAR_INLINE Floats load_f16(const uint16_t* from) {
  return _mm512_cvtph_ps(_mm256_loadu_si256(reinterpret_cast<const __m256i*>(from)));
}

ELINVAR_INLINE void store_f16(uint16_t* to, Floats x) {
  _mm256_storeu_si256(reinterpret_cast<__m256i*>(to), _mm512_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
}

template <int D> ELINVAR_INLINE Floats exchange_lanes(Floats x) {
  return __builtin_shufflevector(x, x, 0 ^ D, 1 ^ D, 2 ^ D, 3 ^ D, 4 ^ D, 5 ^ D, 6 ^ D, 7 ^ D, 8 ^ D, 9 ^ D,
                                 10 ^ D, 11 ^ D, 12 ^ D, 13 ^ D, 14 ^ D, 15 ^ D);
}

ELINVAR_INLINE Words look_up_bytes(const uint8_t* table, Words indices) {
  const __m512i entries = _mm512_broadcast_i32x4(_mm_loadu_si128(reinterpret_cast<const __m128i*>(table)));
  return Words(_mm512_shuffle_epi8(entries, __m512i(indices)));
}

ELINVAR_INLINE Ints dot_unsigned(Ints sum, Words levels, Words inputs) {
#ifdef __AVX512VNNI__
  // With the intrinsic, GCC 12 copies every sum to another register and back.
  asm("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(levels), "v"(inputs));
  return sum;
#else
  return Ints(_mm512_dpbusd_epi32(__m512i(sum), __m512i(levels), __m512i(inputs)));
#endif
}

#include "unsigned_dot.h"
