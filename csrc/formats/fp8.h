// FP8 (E4M3), with an f32 scale for each 64 inputs of each output. A tile is [input][output], and then the
// scales. A weight times its scale is rounded to f32, so the bits are those of the dequantized matrix.
//
// The source is checkpoint/quantized.py's: the scale, and then 64 values.
#pragma once

#include "kernels/float_tile.h"

namespace elinvar::ELINVAR_ISA {

// A tile whose values have become f16s, 256 times too small. They keep their bits, subnormals included.
struct WidenedFp8 {
  alignas(64) uint16_t halves[kGroup * kPanel];
  float scales[kPanel];

  ELINVAR_INLINE explicit WidenedFp8(const uint8_t* tile) {
    for (int at = 0; at < kGroup * kPanel; ++at) halves[at] = static_cast<int8_t>(tile[at]) * 128 & 0xbfff;
    for (int at = 0; at < kPanel; at += kWidth)
      store(scales + at, load(tile + kGroup * kPanel + 4 * at) * 256.0f);
  }

  const uint8_t* bytes() const { return reinterpret_cast<const uint8_t*>(this); }

  template <int Odd> static ELINVAR_INLINE Floats load_weights(const uint8_t* bytes, int k, int output) {
    const auto& tile = *reinterpret_cast<const WidenedFp8*>(bytes);
    return load_f16(tile.halves + (k + Odd) * kPanel + output) * load(tile.scales + output);
  }
};

struct Fp8 {
  static constexpr FormatLayout kLayout{
      .name = "fp8",
      .tile_bytes = kPanel * (kGroup + 4),
      .source = {.weights = kGroup, .bytes = 4 + kGroup, .float_scale = true},
  };

  struct Tile : FloatTile<WidenedFp8> {
    template <int Lines>
    static ELINVAR_INLINE void multiply(const uint8_t* tile, const PackedRows& input, size_t slot,
                                        const RowTiles<kRows>& row_tiles, PanelSums* sums,
                                        Prefetcher& ahead) {
      FloatTile::multiply<Lines>(WidenedFp8(tile).bytes(), input, slot, row_tiles, sums, ahead);
    }

    static void read_column(const uint8_t* tile, int output, float* out) {
      FloatTile::read_column(WidenedFp8(tile).bytes(), output, out);
    }
  };

  static void pack_panel(const SourceRows& source, const MatrixView&, uint8_t* panel) {
    constexpr uint8_t kZeros[kLayout.source.bytes] = {};
    for (int index = 0; index < source.inputs / kGroup; ++index, panel += kLayout.tile_bytes) {
      for (int output = 0; output < kPanel; ++output) {
        const auto* row = static_cast<const uint8_t*>(source.rows[output]);
        const uint8_t* block = row ? row + index * sizeof kZeros : kZeros;
        bool has_nan = false;  // Widening would make it 480, so its scale carries it.
        for (int k = 0; k < kGroup; ++k) {
          panel[k * kPanel + output] = block[4 + k];
          has_nan |= (block[4 + k] & 0x7f) == 0x7f;
        }
        store(panel + kGroup * kPanel + 4 * output, has_nan ? __builtin_nanf("") : load<float>(block));
      }
    }
  }
};

}  // namespace elinvar::ELINVAR_ISA
