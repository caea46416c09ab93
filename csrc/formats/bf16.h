// Bfloat16. A tile is [input / 2][output][2], so that a shift or a mask widens a weight.
#pragma once

#include "formats/packing.h"
#include "kernels/float_tile.h"

namespace elinvar::ELINVAR_ISA {

struct Bf16 {
  static constexpr FormatLayout kLayout{
      .name = "bf16",
      .tile_bytes = kPanel * kGroup * 2,
      .source = {.weights = 1, .bytes = 2, .float_type = FloatType::bf16},
  };
  using Tile = FloatTile<Bf16>;

  template <int Odd> static ELINVAR_INLINE Floats load_weights(const uint8_t* tile, int k, int output) {
    const Words pair = load<Words>(tile + k * kPanel * 2 + output * 4);
    return from_bits(Odd ? pair & 0xffff0000 : pair << 16);
  }

  static void pack_panel(const SourceRows& source, const MatrixView& matrix, uint8_t* panel) {
    pack_floats<uint32_t>(source, matrix, panel);
  }
};

}  // namespace elinvar::ELINVAR_ISA
