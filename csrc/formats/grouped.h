// AWQ, GPTQ and compressed-tensors: unsigned integers of 4 or 8 bits, with a scale and a zero point for
// each group of inputs. See blocks.h.
//
// The source is checkpoint/quantized.py's: an f32 scale, a u16 zero point below 256, and then
// the values in order, the low nibble first.
#pragma once

#include "kernels/block_tile.h"

namespace elinvar::ELINVAR_ISA {

constexpr const char* grouped_name(int bits, int group) {
  if (bits == 4) return group == 32 ? "u4g32" : "u4g128";
  return group == 32 ? "u8g32" : "u8g128";
}

template <int Bits, int Size> struct Grouped : Blocks<Grouped<Bits, Size>, Bits, 5> {
  static constexpr FormatLayout kLayout = Grouped::layout(
      grouped_name(Bits, Size), {.weights = Size, .bytes = 6 + Size * Bits / 8, .float_scale = true});
  static constexpr Offset kOffset = Offset::zero_point;

  static ELINVAR_INLINE uint32_t source_quad(const uint8_t* block, int step, int i) {
    const uint8_t* values = block + 6 + (step * kStep + 4 * i) * Bits / 8;
    if (Bits == 8) return load<uint32_t>(values);
    const uint32_t pairs = values[0] | values[1] << 16;
    return (pairs | pairs << 4) & byte_mask(4);
  }

  static ELINVAR_INLINE void pack_header(const uint8_t* block, const TileWriter& tile) {
    tile.put(0, load<uint32_t>(block));
    tile.put<uint8_t>(4, block[4] ^ 0x80);
  }

  static ELINVAR_INLINE RunScales scales(const TileReader& tile, int) {
    return {from_bits(tile.word(0)), -128.0f - tile.signed_byte(4)};
  }
};

}  // namespace elinvar::ELINVAR_ISA
