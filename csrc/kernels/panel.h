// A panel of a linear layer, in any weight format. A lane is one output, and its sum runs over the
// inputs in order.
//
// A panel is read once, a tile at a time. While a tile is in the L1 cache every row passes over
// it and a later tile is prefetched, so the same loop is bound by memory for few rows and by the
// multipliers for many.
//
// The arithmetic is the format's `Tile`, which provides:
//   kHasIntegers  whether it uses the set's int8 dot products
//   kRows         the most rows that one pass over a tile serves
//   kSteps        how often it advances the prefetcher in one pass over a tile
//   pack_input    turns a row of activations into what it multiplies
//   multiply      adds one tile's products to every row's sums
//   read_column   gives one output's weights in a tile as floats, before channel and input scales
//   finish_sums   optional: puts the sums into rows, if `multiply` keeps them in another order
#pragma once

#include "formats/weight_format.h"
#include "kernels/math.h"
#include "kernels/tiling.h"

namespace elinvar::ELINVAR_ISA {

// Covers the latency of memory at one core's share of the bandwidth. On Zen 5, half of it costs 8%
// at 16 rows, and twice as much gains nothing.
constexpr size_t kPrefetchDistance = 8192;

// Each row's results are a few lines, far from the next row's, so no hardware prefetcher foresees them.
// It must be inlined: GCC drops calls to a function that only prefetches.
ELINVAR_INLINE void prefetch_results(const PanelTask& task, int first_row, int end_row) {
  const int width = task.gated ? kPanel / 2 : kPanel;
  for (int row = first_row; row < lesser(end_row, task.input.rows); ++row) {
    const size_t start = task.out_rows[row] * task.stride + task.panel * width;
    for (int at = 0; at < width; at += kLineFloats) {
      __builtin_prefetch(task.out + start + at, 1, 2);
      if (task.residual) __builtin_prefetch(task.residual + start + at, 0, 2);
    }
  }
}

// `Lines` are prefetched at each step of a tile, until the next tile of weights has been asked for.
template <class Format, int Lines>
static __attribute__((noinline)) void sum_panel(const PanelTask& task, const uint8_t* tile, PanelSums* sums) {
  using Tile = typename Format::Tile;
  constexpr size_t kTileBytes = Format::kLayout.tile_bytes;
  const RowTiles<Tile::kRows> row_tiles(task.input.rows);
  const int tiles = ceil_div(task.matrix.inputs, Format::kLayout.tile_inputs);
  const int rows_per_tile = ceil_div(task.input.rows, tiles);
  for (int index = 0; index < tiles; ++index, tile += kTileBytes) {
    prefetch_results(task, index * rows_per_tile, (index + 1) * rows_per_tile);
    const size_t slot = static_cast<size_t>(index) * task.input.rows;
    Prefetcher ahead(tile + greater(kPrefetchDistance, kTileBytes), kTileBytes);
    Tile::template multiply<Lines>(tile, task.input, slot, row_tiles, sums, ahead);
  }
}

// The more tiles of rows share a tile of weights, the more thinly its prefetches are spread.
template <class Format>
ELINVAR_INLINE void sum_panel(const PanelTask& task, const uint8_t* panel, PanelSums* sums) {
  using Tile = typename Format::Tile;
  constexpr int kLines = lines_per_step(Format::kLayout.tile_bytes, Tile::kSteps);
  if constexpr (Tile::kRows < kRowBlock) {
    if (task.input.rows > 3 * Tile::kRows) return sum_panel<Format, ceil_div(kLines, 4)>(task, panel, sums);
    if (task.input.rows > Tile::kRows) return sum_panel<Format, ceil_div(kLines, 2)>(task, panel, sums);
  }
  sum_panel<Format, kLines>(task, panel, sums);
}

ELINVAR_INLINE Floats activated(Floats x, Activation activation) {
  if (activation == Activation::gelu_erf) return gelu_erf(x);
  if (activation == Activation::tanh) return capped(x, 1.0f);
  if (activation == Activation::relu) return larger(Floats{}, x) + poison(x);
  if (activation == Activation::relu2) return (x < 0.0f ? Floats{} : x * x) + poison(x);
  // (1 + tanh(u)) / 2 is sigmoid(2 u), and GELU's u is sqrt(2 / pi) (x + 0.044715 x^3).
  constexpr float kSlope = 1.5957691f, kCubic = 0.071354816f;
  return times_sigmoid(x, activation == Activation::gelu ? x * polynomial(x * x, kSlope, kCubic) : x);
}

// An infinite gate or value gives NaN, or the limit would hide an overflow.
ELINVAR_INLINE Floats clamped_swiglu(Floats gate, Floats value, Clamp clamp) {
  const Floats fault = poison(gate) + poison(value);
  const Floats limit = splat(clamp.limit);
  gate = gate > limit ? limit : gate;
  value = larger(value > limit ? limit : value, -limit);
  return times_sigmoid(gate, gate * clamp.alpha) * (value + 1.0f) + fault;
}

// Applies the channel scales, the bias, the deltas, the activation, the gate and the residual, in that order.
// The task is a copy, which the stores cannot alias.
template <int Width>
static __attribute__((noinline)) void finish_rows(const PanelTask task, const uint8_t* channel_scales,
                                                  const PanelSums* sums) {
  const float* bias = task.bias ? task.bias + task.panel * kPanel : nullptr;
  for (int row = 0; row < task.input.rows; ++row) {
    const auto output = [&](int at) ELINVAR_LAMBDA {
      Floats x = load(&sums[row][at]);
      if (channel_scales) x *= load(channel_scales + 4 * at);
      if (bias) x += load(bias + at);
      return task.deltas ? x + load(task.deltas + row * kPanel + at) : x;
    };
    const size_t start = task.out_rows[row] * task.stride + task.panel * Width;
    for (int at = 0; at < Width; at += kWidth) {
      Floats x = output(at);
      const auto value = [&]() ELINVAR_LAMBDA {
        return Width < kPanel ? output(Width + at) : load(task.values + start + at);
      };
      if (task.clamp) {
        x = clamped_swiglu(x, value(), *task.clamp);
      } else {
        if (task.activation != Activation::none) x = activated(x, task.activation);
        if (Width < kPanel || task.values) x *= value();
      }
      if (task.residual) x += load(task.residual + start + at);
      store(task.out + start + at, x);
    }
  }
}

template <class Format> void multiply_panel(const PanelTask& task) {
  const size_t size = panel_bytes(Format::kLayout, task.matrix.inputs);
  const uint8_t* panel = task.matrix.data + task.panel * size;
  alignas(64) PanelSums sums[kRowBlock];
  constexpr bool kReorders = requires { Format::Tile::finish_sums; };
  // In another order, the sums of an odd last row take up two.
  __builtin_memset(sums, 0, round_up(task.input.rows, kReorders ? 2 : 1) * sizeof(PanelSums));
  const uint8_t* channel_scales = nullptr;
  if constexpr (Format::kLayout.channel_scales) {
    channel_scales = panel + size - sizeof(PanelSums);
    // No tile's prefetch covers the bytes that lie this far past the scales.
    Prefetcher(channel_scales + kPrefetchDistance, sizeof(PanelSums)).advance<4>();
  }
  sum_panel<Format>(task, panel, sums);
  if constexpr (kReorders) Format::Tile::finish_sums(sums, task.input.rows);
  (task.gated ? finish_rows<kPanel / 2> : finish_rows<kPanel>)(task, channel_scales, sums);
}

template <class Format> void read_row(const MatrixView& matrix, int row, float* out) {
  constexpr FormatLayout kLayout = Format::kLayout;
  const int tiles = ceil_div(matrix.inputs, kLayout.tile_inputs);
  const int output = row % kPanel;
  const uint8_t* panel = matrix.data + row / kPanel * panel_bytes(kLayout, matrix.inputs);
  for (int index = 0; index < tiles; ++index)
    Format::Tile::read_column(panel + index * kLayout.tile_bytes, output, out + index * kLayout.tile_inputs);

  if constexpr (kLayout.channel_scales) {
    const float scale = load<float>(panel + tiles * kLayout.tile_bytes + 4 * output);
    for (int at = 0; at < matrix.inputs; at += kWidth) store(out + at, load(out + at) * scale);
  }
  if constexpr (kLayout.input_scales) {
    const float* scales = input_scales(matrix);
    for (int at = 0; at < matrix.inputs; at += kWidth) store(out + at, load(out + at) * load(scales + at));
  }
}

}  // namespace elinvar::ELINVAR_ISA
