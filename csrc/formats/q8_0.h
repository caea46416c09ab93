// GGUF's Q8_0, with its values unchanged: bytes, and an f16 scale for each 32 inputs.
#pragma once

#include "formats/packing.h"
#include "kernels/integer_tile.h"

namespace elinvar::ELINVAR_ISA {

struct Q8_0 {
  static constexpr FormatLayout kLayout{
      .name = "q8_0",
      .tile_bytes = kPanel * (kGroup + 2 * 2),
      .source = {.weights = 32, .bytes = 34, .scales_begin = 0, .scales_end = 2},
  };
  using Tile = IntegerTile<Q8_0>;
  using Scale = uint16_t;
  static constexpr int kBits = 8;
  static constexpr int kScaleRun = 32;
  static constexpr bool kRotated = false;

  static ELINVAR_INLINE Floats load_scales(const uint16_t* from) { return load_f16(from); }

  // A block's values are signed, and a tile's are stored plus 128.
  static uint32_t tile_word(const uint8_t* values, int index) {
    return load<uint32_t>(values + 4 * index) ^ 0x80808080;
  }

  static void pack_panel(const SourceRows& source, const MatrixView&, uint8_t* panel) {
    pack_blocks<Q8_0>(source, panel);
  }
};

}  // namespace elinvar::ELINVAR_ISA
