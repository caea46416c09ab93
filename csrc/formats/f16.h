// Half floats. A tile is [input][output].
#pragma once

#include "formats/packing.h"
#include "kernels/float_tile.h"

namespace elinvar::ELINVAR_ISA {

struct F16 {
  static constexpr FormatLayout kLayout{
      .name = "f16",
      .tile_bytes = kPanel * kGroup * 2,
      .source = {.weights = 1, .bytes = 2, .float_type = FloatType::f16},
  };
  using Tile = FloatTile<F16>;

  template <int Odd> static ELINVAR_INLINE Floats load_weights(const uint8_t* tile, int k, int output) {
    return load_f16(reinterpret_cast<const uint16_t*>(tile) + (k + Odd) * kPanel + output);
  }

  static void pack_panel(const SourceRows& source, const MatrixView& matrix, uint8_t* panel) {
    pack_floats<uint16_t>(source, matrix, panel);
  }
};

}  // namespace elinvar::ELINVAR_ISA
