// What avx2.h and avx_vnni.h share: all but the dot products. scalar.h explains each name.

using Floats = float __attribute__((vector_size(32)));
using Ints = int32_t __attribute__((vector_size(32)));
using Words = uint32_t __attribute__((vector_size(32)));

constexpr int kWidth = 8;
constexpr int kRegisters = 16;
// Of 16 registers, tiles need 4 for operands.
constexpr int kFloatTileRows = 6, kFloatTileSums = 12;

ELINVAR_INLINE Floats fused(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
ELINVAR_INLINE Floats to_floats(Ints x) { return __builtin_convertvector(x, Floats); }

ELINVAR_INLINE Floats load_int8(const int8_t* from) {
  return to_floats(Ints(_mm256_cvtepi8_epi32(_mm_loadl_epi64(reinterpret_cast<const __m128i*>(from)))));
}

ELINVAR_INLINE void store_low_bytes(int8_t* to, Words x) {
  const __m256i halves = _mm256_shuffle_epi8(__m256i(x), _mm256_set1_epi32(0x0c080400));
  const __m128i joined =
      _mm_unpacklo_epi32(_mm256_castsi256_si128(halves), _mm256_extracti128_si256(halves, 1));
  _mm_storel_epi64(reinterpret_cast<__m128i*>(to), joined);
}

ELINVAR_INLINE Floats load_bf16(const uint16_t* from) {
  return Floats(Words(_mm256_cvtepu16_epi32(_mm_loadu_si128(reinterpret_cast<const __m128i*>(from)))) << 16);
}

ELINVAR_INLINE Floats load_f16(const uint16_t* from) {
  return _mm256_cvtph_ps(_mm_loadu_si128(reinterpret_cast<const __m128i*>(from)));
}

ELINVAR_INLINE void store_f16(uint16_t* to, Floats x) {
  _mm_storeu_si128(reinterpret_cast<__m128i*>(to), _mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
}

template <int D> ELINVAR_INLINE Floats exchange_lanes(Floats x) {
  return __builtin_shufflevector(x, x, 0 ^ D, 1 ^ D, 2 ^ D, 3 ^ D, 4 ^ D, 5 ^ D, 6 ^ D, 7 ^ D);
}

ELINVAR_INLINE Words look_up_bytes(const uint8_t* table, Words indices) {
  const __m256i entries =
      _mm256_broadcastsi128_si256(_mm_loadu_si128(reinterpret_cast<const __m128i*>(table)));
  return Words(_mm256_shuffle_epi8(entries, __m256i(indices)));
}
