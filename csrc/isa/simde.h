// AVX-512's intrinsics on AVX2, through SIMDe, so that machines without AVX-512 can check avx512.h.
#pragma once

#define SIMDE_ENABLE_NATIVE_ALIASES
#include <simde/x86/avx512.h>

// SIMDe 0.7 lacks these conversions.
#undef _mm512_cvtepi8_epi32
#undef _mm512_cvtepu16_epi32
#undef _mm512_cvtepi32_epi8
#undef _mm512_cvtph_ps
#undef _mm512_cvtps_ph
#define _mm512_cvtepi8_epi32(x) convert_lanes<int8_t, int32_t, __m512i>(x)
#define _mm512_cvtepu16_epi32(x) convert_lanes<uint16_t, uint32_t, __m512i>(x)
#define _mm512_cvtepi32_epi8(x) convert_lanes<int32_t, int8_t, __m128i>(x)
#define _mm512_cvtph_ps(x) widen_halves(x)
#define _mm512_cvtps_ph(x, rounding) narrow_floats(x)

template <class From, class To, class Result, class Source> static Result convert_lanes(Source source) {
  From from[16];
  To to[16];
  __builtin_memcpy(from, &source, sizeof from);
  for (int i = 0; i < 16; ++i) to[i] = static_cast<To>(from[i]);
  return __builtin_bit_cast(Result, to);
}

static inline __m512 widen_halves(__m256i x) {
  const __m256 halves[] = {_mm256_cvtph_ps(_mm256_castsi256_si128(x)),
                           _mm256_cvtph_ps(_mm256_extracti128_si256(x, 1))};
  return __builtin_bit_cast(__m512, halves);
}

static inline __m256i narrow_floats(__m512 x) {
  __m256 halves[2];
  __builtin_memcpy(halves, &x, sizeof x);
  return _mm256_set_m128i(_mm256_cvtps_ph(halves[1], 0), _mm256_cvtps_ph(halves[0], 0));
}
