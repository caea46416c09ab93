// Floats quantized to 4 bits: rotated weights, with a bf16 scale for each 64 inputs of each output.
// Each input's own scale is divided out before the rotation.
#pragma once

#include "formats/packing.h"
#include "kernels/integer_tile.h"

namespace elinvar::ELINVAR_ISA {

struct Int4 {
  static constexpr FormatLayout kLayout{
      .name = "int4",
      .tile_bytes = kPanel * (kGroup / 2 + 2),
      .input_scales = true,
  };
  using Tile = IntegerTile<Int4>;
  using Scale = uint16_t;
  static constexpr int kBits = 4;
  static constexpr int kScaleRun = kGroup;
  static constexpr bool kRotated = true;

  // Rotated weights are close to normal, so the levels crowd around zero.
  alignas(16) static constexpr int8_t kLevels[16] = {-127, -98, -77, -60, -45, -31, -18, -6,
                                                     6,    18,  31,  45,  60,  77,  98,  127};

  static constexpr int level(int nibble) { return kLevels[nibble]; }

  static ELINVAR_INLINE Floats load_scales(const uint16_t* from) { return load_bf16(from); }

  // An input's scale is the root mean square of its weights. Training shrinks the weights of inputs
  // that are usually large, and those are the weights whose errors cost most. Dividing the scale out
  // gives them a fair share of 4 bits.
  static void measure_inputs(const SourceRows& source, int count, int index, float* scales) {
    Group squares = {};
    for (int row = 0; row < count; ++row) {
      Group group;
      read_source_group(source, row, index, group);
      for (int i = 0; i < kGroupVectors; ++i) squares[i] = fused(group[i], group[i], squares[i]);
    }
    __builtin_memcpy(scales, squares, sizeof squares);
    for (int k = 0; k < kGroup; ++k) scales[k] = __builtin_sqrtf(scales[k] / count) + 0x1p-40f;
  }

  static void pack_panel(const SourceRows& source, const MatrixView& matrix, uint8_t* panel) {
    const float* divisors = input_scales(matrix);
    for (int g = 0; g < ceil_div(source.inputs, kGroup); ++g) {
      alignas(64) float weights[kGroup][kPanel];
      for (int output = 0; output < kPanel; ++output) {
        Group group;
        read_rotated_group(source, output, g, divisors, group);
        for (int k = 0; k < kGroup; ++k)
          weights[k][output] = load<float>(reinterpret_cast<uint8_t*>(group) + 4 * k);
      }
      pack_tile(weights, panel + g * kLayout.tile_bytes);
    }
  }

 private:
  static ELINVAR_INLINE void pack_tile(const float (&weights)[kGroup][kPanel], uint8_t* tile) {
    uint32_t scale_bits[kPanel];
    for (int output = 0; output < kPanel; output += kWidth) {
      const Floats scale = fit_scale(&weights[0][output]);
      const Floats inverse = 1.0f / scale;
      store(scale_bits + output, scale);
      for (int word = 0; word < kGroup / 8; ++word) {
        Words nibbles = {};
        for (int i = 0; i < 8; ++i) {
          const Floats x = load(&weights[word * 8 + i][output]);
          const Words index = nearest_level(
              magnitude(x) * inverse, [](int nibble) ELINVAR_LAMBDA { return splat(uint32_t(nibble)); });
          nibbles |= (x < 0.0f ? 15 - index : index) << (i % 4 * 8 + i / 4 * 4);
        }
        store(tile + (word * kPanel + output) * 4, nibbles);
      }
    }
    for (int output = 0; output < kPanel; ++output)
      store(tile + Tile::kScalesAt + 2 * output, static_cast<uint16_t>(scale_bits[output] >> 16));
  }

  // `value_of(nibble)` for the positive level that is nearest to a magnitude.
  template <class ValueOf>
  static ELINVAR_INLINE auto nearest_level(Floats size, ValueOf value_of) -> decltype(value_of(0)) {
    auto nearest = value_of(8);
    ELINVAR_UNROLL
    for (int i = 9; i < 16; ++i)
      nearest = size > 0.5f * (kLevels[i - 1] + kLevels[i]) ? value_of(i) : nearest;
    return nearest;
  }

  // The bf16 scale with the least squared error, for each lane's 64 weights. Each trial rounds them
  // with one scale, then fits the best scale for those levels.
  static Floats fit_scale(const float* weights) {
    constexpr float kTrials[] = {0.88f, 0.96f, 1.04f, 1.14f, 1.26f};
    Floats peak = splat(0x1p-100f);
    Floats fault = {};
    for (int k = 0; k < kGroup; ++k) {
      peak = larger(peak, magnitude(load(weights + k * kPanel)));
      fault += poison(load(weights + k * kPanel));
    }
    Floats best_scale = peak / 127.0f;
    Floats best_fit = {};
    for (const float trial : kTrials) {
      const Floats inverse = 127.0f / (peak * trial);
      Floats product = {}, squares = {};
      for (int k = 0; k < kGroup; ++k) {
        const Floats size = magnitude(load(weights + k * kPanel));
        const Floats nearest = nearest_level(
            size * inverse, [](int i) ELINVAR_LAMBDA { return splat(static_cast<float>(kLevels[i])); });
        product = fused(nearest, size, product);
        squares = fused(nearest, nearest, squares);
      }
      const Floats scale = product / squares;
      const Floats fit = scale * product;
      best_scale = fit > best_fit ? scale : best_scale;
      best_fit = larger(best_fit, fit);
    }
    return from_bits((bits_of(best_scale) + 0x8000) & 0xffff0000) + fault;
  }
};

}  // namespace elinvar::ELINVAR_ISA
