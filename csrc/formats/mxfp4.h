// MXFP4, with its values unchanged: nibbles that are E2M1 floats, and a power of two for each 32 inputs.
// Twice an E2M1 float is an integer, so the levels are doubled and the scales halved.
//
// The source is GGUF's block: the scale's exponent plus 127 in one byte, and then nibbles as in Q4_0.
#pragma once

#include "formats/packing.h"
#include "kernels/integer_tile.h"

namespace elinvar::ELINVAR_ISA {

struct Mxfp4 {
  static constexpr FormatLayout kLayout{
      .name = "mxfp4",
      .tile_bytes = kPanel * (kGroup / 2 + 2),
      .source = {.weights = 32, .bytes = 17, .scales_begin = 0, .scales_end = 1},
  };
  using Tile = IntegerTile<Mxfp4>;
  using Scale = int8_t;
  static constexpr int kBits = 4;
  static constexpr int kScaleRun = 32;
  static constexpr bool kRotated = false;

  alignas(16) static constexpr int8_t kLevels[16] = {0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12};

  static constexpr int level(int nibble) { return kLevels[nibble]; }

  // The byte becomes a float's exponent. 0 has no normal float, and 255, the format's NaN, becomes infinity.
  static ELINVAR_INLINE Floats load_scales(const int8_t* from) {
    const Floats power = magnitude(from_bits(bits_of(load_int8(from) + kRounder) << 23));
    return larger(power * 0.5f, splat(0x1p-128f));
  }

  static uint32_t tile_word(const uint8_t* values, int index) { return nibble_word(values, index); }

  static void pack_panel(const SourceRows& source, const MatrixView&, uint8_t* panel) {
    pack_blocks<Mxfp4>(source, panel);
  }
};

}  // namespace elinvar::ELINVAR_ISA
