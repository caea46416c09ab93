// Floats quantized to 8 bits: rotated weights, with one f32 scale for each output.
#pragma once

#include "formats/packing.h"
#include "kernels/integer_tile.h"

namespace elinvar::ELINVAR_ISA {

struct Int8 {
  static constexpr FormatLayout kLayout{
      .name = "int8",
      .tile_bytes = kPanel * kGroup,
      .channel_scales = true,
  };
  using Tile = IntegerTile<Int8>;
  using Scale = float;
  static constexpr int kBits = 8;
  static constexpr int kScaleRun = kGroup;
  static constexpr bool kRotated = true;

  static void pack_panel(const SourceRows& source, const MatrixView&, uint8_t* panel) {
    const int groups = ceil_div(source.inputs, kGroup);
    float scales[kPanel];
    Group group;
    for (int output = 0; output < kPanel; ++output) {
      Int8Range range;
      for (int g = 0; g < groups; ++g) {
        read_rotated_group(source, output, g, nullptr, group);
        for (Floats x : group) range.include(x);
      }
      scales[output] = range.scale();
    }
    for (int g = 0; g < groups; ++g) {
      uint8_t* tile = panel + g * kLayout.tile_bytes;
      for (int output = 0; output < kPanel; ++output) {
        read_rotated_group(source, output, g, nullptr, group);
        int8_t bytes[kGroup];
        for (int i = 0; i < kGroupVectors; ++i)
          store_low_bytes(bytes + i * kWidth, bits_of(round_scaled(group[i], 1.0f / scales[output])) + 128);
        for (int quad = 0; quad < kGroup / 4; ++quad)
          __builtin_memcpy(tile + (quad * kPanel + output) * 4, bytes + quad * 4, 4);
      }
    }
    __builtin_memcpy(panel + groups * kLayout.tile_bytes, scales, sizeof scales);
  }
};

}  // namespace elinvar::ELINVAR_ISA
