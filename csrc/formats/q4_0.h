// GGUF's Q4_0, with its values unchanged: nibbles for -8 to 7, and an f16 scale for each 32 inputs.
#pragma once

#include "formats/packing.h"
#include "kernels/integer_tile.h"

namespace elinvar::ELINVAR_ISA {

struct Q4_0 {
  static constexpr FormatLayout kLayout{
      .name = "q4_0",
      .tile_bytes = kPanel * (kGroup / 2 + 2 * 2),
      .source = {.weights = 32, .bytes = 18, .scales_begin = 0, .scales_end = 2},
  };
  using Tile = IntegerTile<Q4_0>;
  using Scale = uint16_t;
  static constexpr int kBits = 4;
  static constexpr int kScaleRun = 32;
  static constexpr bool kRotated = false;

  static constexpr int level(int nibble) { return nibble - 8; }

  static ELINVAR_INLINE Floats load_scales(const uint16_t* from) { return load_f16(from); }

  static uint32_t tile_word(const uint8_t* values, int index) { return nibble_word(values, index); }

  static void pack_panel(const SourceRows& source, const MatrixView&, uint8_t* panel) {
    pack_blocks<Q4_0>(source, panel);
  }
};

}  // namespace elinvar::ELINVAR_ISA
