// GGUF's Q4_1, Q5_0 and Q5_1: blocks of 32 weights, with an f16 scale and maybe an f16 minimum.
// K-quant files use them for rows that are no multiple of 256. See blocks.h.
#pragma once

#include "kernels/block_tile.h"

namespace elinvar::ELINVAR_ISA {

// Four of 32 nibbles in 16 bytes, whose low nibbles are the first 16.
ELINVAR_INLINE uint32_t nibble_quad(const uint8_t* bytes, int i) {
  return bits_of_bytes(bytes + i % 4 * 4, i / 4 * 4, 4);
}

// Source: the f16s, with 5 bits a word of the high ones, and then the nibbles.
template <int Bits, int Halves> struct SmallBlocks : Blocks<SmallBlocks<Bits, Halves>, Bits, 2 * Halves> {
  static constexpr FormatLayout kLayout =
      SmallBlocks::layout(Bits == 4 ? "q4_1" : (Halves == 1 ? "q5_0" : "q5_1"),
                          {.weights = 32, .bytes = 2 * Halves + 4 * Bits, .scales_end = 2 * Halves});
  static constexpr int kZero = Halves == 1 ? 16 : 0;
  static constexpr Offset kOffset = Halves == 1 ? Offset::none : Offset::minimum;

  static ELINVAR_INLINE uint32_t source_quad(const uint8_t* block, int, int i) {
    const uint32_t low = nibble_quad(block + kLayout.source.bytes - 16, i);
    if (Bits == 4) return low;
    const uint32_t high = load<uint32_t>(block + 2 * Halves) >> 4 * i & 15;
    return low | (high * 0x00204081 & 0x01010101) << 4;  // The product moves each bit to a byte of its own.
  }

  static ELINVAR_INLINE void pack_header(const uint8_t* block, const TileWriter& tile) {
    for (int at = 0; at < 2 * Halves; at += 2) tile.put_half(at, block + at);
  }

  static ELINVAR_INLINE RunScales scales(const TileReader& tile, int) {
    return {tile.half(0), Halves == 1 ? Floats{} : tile.half(2)};
  }
};

using Q4_1 = SmallBlocks<4, 2>;
using Q5_0 = SmallBlocks<5, 1>;
using Q5_1 = SmallBlocks<5, 2>;

}  // namespace elinvar::ELINVAR_ISA
