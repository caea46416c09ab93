// Single floats. A tile is [input][output].
#pragma once

#include "formats/packing.h"
#include "kernels/float_tile.h"

namespace elinvar::ELINVAR_ISA {

struct F32 {
  static constexpr FormatLayout kLayout{
      .name = "f32",
      .tile_bytes = kPanel * kGroup * 4,
      .source = {.weights = 1, .bytes = 4, .float_type = FloatType::f32},
  };
  using Tile = FloatTile<F32>;

  template <int Odd> static ELINVAR_INLINE Floats load_weights(const uint8_t* tile, int k, int output) {
    return load(tile + ((k + Odd) * kPanel + output) * 4);
  }

  static void pack_panel(const SourceRows& source, const MatrixView& matrix, uint8_t* panel) {
    pack_floats<uint32_t>(source, matrix, panel);
  }
};

}  // namespace elinvar::ELINVAR_ISA
