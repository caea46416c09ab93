// GGUF's K-quants. A block has 256 weights. Each run's scale, and its minimum if it has one, is a small
// integer times an f16 that the block shares; that product is exact in f32. See blocks.h.
#pragma once

#include "kernels/block_tile.h"

namespace elinvar::ELINVAR_ISA {

// Source: 16 bytes of a scale and a minimum, 64 of values, 2 f16s.
struct Q2_K : Blocks<Q2_K, 2, 20> {
  static constexpr FormatLayout kLayout =
      layout("q2_k", {.weights = 256, .bytes = 84, .scales_begin = 80, .scales_end = 84});
  static constexpr int kRun = 16;
  static constexpr Offset kOffset = Offset::minimum;

  static ELINVAR_INLINE uint32_t source_quad(const uint8_t* block, int step, int i) {
    return bits_of_bytes(block + 16 + step / 4 * 32 + 4 * i, step % 4 * 2, 2);
  }

  static ELINVAR_INLINE void pack_header(const uint8_t* block, const TileWriter& tile) {
    tile.put_half(0, block + 80);
    tile.put_negated_half(2, block + 82);
    for (int at = 0; at < 16; at += 4) tile.put(4 + at, load<uint32_t>(block + at));
  }

  static ELINVAR_INLINE RunScales scales(const TileReader& tile, int run) {
    return {tile.half(0) * to_floats(tile.nibble(4, 2 * run)),
            tile.half(2) * to_floats(tile.nibble(4, 2 * run + 1))};
  }
};

// Source: 32 bytes of high bits, 64 of low bits, 12 of scales plus 32, an f16.
struct Q3_K : Blocks<Q3_K, 3, 14> {
  static constexpr FormatLayout kLayout =
      layout("q3_k", {.weights = 256, .bytes = 110, .scales_begin = 108, .scales_end = 110});
  static constexpr int kRun = 16;
  static constexpr int kZero = 4;

  static ELINVAR_INLINE uint32_t source_quad(const uint8_t* block, int step, int i) {
    const uint32_t low = bits_of_bytes(block + 32 + step / 4 * 32 + 4 * i, step % 4 * 2, 2);
    return low | bits_of_bytes(block + 4 * i, step, 1) << 2;
  }

  static ELINVAR_INLINE void pack_header(const uint8_t* block, const TileWriter& tile) {
    const uint8_t* packed = block + 96;
    tile.put_half(0, block + 108);
    tile.put_six_bits(2, [&](int run) ELINVAR_LAMBDA {
      return (packed[run % 8] >> run / 8 * 4 & 15) | (packed[8 + run % 4] >> run / 4 * 2 & 3) << 4;
    });
  }

  static ELINVAR_INLINE RunScales scales(const TileReader& tile, int run) {
    return {tile.half(0) * to_floats(tile.six_bits(2, run) - 32)};
  }
};

// Q4_K and Q5_K. Source: 2 f16s, 12 bytes of scales and minimums, in Q5_K 32 of high bits, 128 of nibbles.
template <int Bits> struct Q45_K : Blocks<Q45_K<Bits>, Bits, 16> {
  static constexpr FormatLayout kLayout =
      Q45_K::layout(Bits == 4 ? "q4_k" : "q5_k",
                    {.weights = 256, .bytes = 16 + 32 * Bits, .scales_begin = 0, .scales_end = 4});
  static constexpr Offset kOffset = Offset::minimum;

  static ELINVAR_INLINE uint32_t source_quad(const uint8_t* block, int step, int i) {
    const uint8_t* nibbles = block + kLayout.source.bytes - 128;
    const uint32_t low = bits_of_bytes(nibbles + step / 2 * 32 + 4 * i, step % 2 * 4, 4);
    return Bits == 4 ? low : low | bits_of_bytes(block + 16 + 4 * i, step, 1) << 4;
  }

  // The fields are the 8 scales, and then the 8 minimums.
  static ELINVAR_INLINE void pack_header(const uint8_t* block, const TileWriter& tile) {
    tile.put_half(0, block);
    tile.put_negated_half(2, block + 2);
    tile.put_six_bits(4, [&](int index) ELINVAR_LAMBDA {
      const int is_minimum = index / 8;
      const uint8_t early = block[4 + 4 * is_minimum + index % 4];
      if (index % 8 < 4) return early & 63;
      return (block[12 + index % 4] >> 4 * is_minimum & 15) | (early >> 6) << 4;
    });
  }

  static ELINVAR_INLINE RunScales scales(const TileReader& tile, int run) {
    return {tile.half(0) * to_floats(tile.six_bits(4, run)),
            tile.half(2) * to_floats(tile.six_bits(4, 8 + run))};
  }
};

// Source: 128 bytes of nibbles, 64 of high bits, 16 int8 scales, an f16.
struct Q6_K : Blocks<Q6_K, 6, 18> {
  static constexpr FormatLayout kLayout =
      layout("q6_k", {.weights = 256, .bytes = 210, .scales_begin = 208, .scales_end = 210});
  static constexpr int kRun = 16;
  static constexpr int kZero = 32;

  static ELINVAR_INLINE uint32_t source_quad(const uint8_t* block, int step, int i) {
    const uint32_t low = bits_of_bytes(block + step / 4 * 64 + step % 2 * 32 + 4 * i, step % 4 / 2 * 4, 4);
    return low | bits_of_bytes(block + 128 + step / 4 * 32 + 4 * i, step % 4 * 2, 2) << 4;
  }

  static ELINVAR_INLINE void pack_header(const uint8_t* block, const TileWriter& tile) {
    tile.put_half(0, block + 208);
    for (int run = 0; run < 16; ++run) tile.put(2 + run, block[192 + run]);
  }

  static ELINVAR_INLINE RunScales scales(const TileReader& tile, int run) {
    return {tile.half(0) * tile.signed_byte(2 + run)};
  }
};

}  // namespace elinvar::ELINVAR_ISA
