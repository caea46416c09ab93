// The arithmetic of block-quantized weights, whose integers have a scale, and maybe an offset, for every
// 16 or 32 inputs. See panel.h, and formats/blocks.h for the layout.
//
// Inputs are rounded to int8 in steps of 32, with a power of two as their scale. Each run's int32 sum is
// exact, and so is its product with that scale. Runs are joined in order by fused multiply-adds.
//
// A step's weights are decoded into registers once, and all rows pass over them. So one loop serves a
// single row, which is bound by memory, and a block of rows, over which the decoding is spread.
#pragma once

#include "formats/blocks.h"
#include "kernels/groups.h"
#include "kernels/tiling.h"

namespace elinvar::ELINVAR_ISA {

// One row's rounded inputs of one step.
template <int Runs> struct StepInputs {
  int8_t values[kStep];
  // `kRounder` times the scale. Integer sums are added to its bits, so subtracting it again both converts
  // and scales them, without the multipliers.
  float origin;
  uint32_t starts[Runs];  // Its bits, plus what takes a constant zero point out of each run's sum.
  float totals[Runs];     // Each run's sum of the rounded inputs, times the scale.
};

// The least power of two that is not below a positive, normal x. NaN passes through.
ELINVAR_INLINE float power_of_two_above(float x) {
  return __builtin_bit_cast(float, (__builtin_bit_cast(uint32_t, x) + 0x7fffff) & 0x7f800000) + poison(x);
}

// A level that counts as `shift` more than the dot product takes it for is made up for in `starts`.
template <int Runs>
void round_steps(const float* x, Range columns, int shift, const PackedRow* places, int count) {
  constexpr int kVectors = kStep / kWidth;
  x += columns.begin;
  for (int step = columns.begin / kStep; step < columns.end / kStep; ++step, x += kStep) {
    const auto place = [&](int index) ELINVAR_LAMBDA {
      return static_cast<StepInputs<Runs>*>(places[index].block->values) + slot_of(places[index], step);
    };
    Int8Range range;
    ELINVAR_UNROLL
    for (int i = 0; i < kVectors; ++i) range.include(load(x + i * kWidth));
    const float scale = power_of_two_above(range.scale());
    const float inverse = 1.0f / scale;
    StepInputs<Runs>& rounded = *place(0);
    Floats totals[Runs] = {};
    ELINVAR_UNROLL
    for (int i = 0; i < kVectors; ++i) {
      const Floats integers = round_scaled(load(x + i * kWidth), inverse);
      store_low_bytes(rounded.values + i * kWidth, bits_of(integers));
      totals[i * Runs / kVectors] += integers - kRounder;
    }
    rounded.origin = kRounder * scale;
    for (int run = 0; run < Runs; ++run) {
      const float total = add_lanes(totals[run]);
      const int32_t correction = total == total ? shift * static_cast<int32_t>(total) : 0;
      rounded.starts[run] = __builtin_bit_cast(uint32_t, rounded.origin) + correction;
      rounded.totals[run] = total * scale;
    }
    for (int i = 1; i < count; ++i) *place(i) = rounded;
  }
}

template <class Format> struct BlockTile {
  static constexpr bool kHasIntegers = true;
  static constexpr int kRows = kRowBlock;
  static constexpr int kSteps = Format::kLayout.tile_inputs / kStep * kPanel / (kBlockTileVectors * kWidth);

  static void pack_input(const float* x, const MatrixView&, Range columns, const PackedRow* places,
                         int count) {
    round_steps<kRuns>(x, columns, Dot::kOffset - Format::kZero, places, count);
  }

  template <int Lines>
  static ELINVAR_INLINE void multiply(const uint8_t* tile, const PackedRows& input, size_t slot,
                                      const RowTiles<kRows>&, PanelSums* sums, Prefetcher& ahead) {
    const int rows = input.rows;
    const Inputs* inputs = static_cast<const Inputs*>(input.values) + slot * kStepsInTile;
    ELINVAR_NO_UNROLL
    for (int step = 0; step < kStepsInTile; ++step, inputs += rows) {
      ELINVAR_NO_UNROLL
      for (int first = 0; first < kPanel; first += kBlockTileVectors * kWidth) {
        ahead.advance<Lines>();
        Decoded weights[kBlockTileVectors];
        ELINVAR_UNROLL
        for (int v = 0; v < kBlockTileVectors; ++v) decode(tile, step, first + v * kWidth, weights[v]);
        int row = 0;
        ELINVAR_NO_UNROLL
        for (; row + kTileRows <= rows; row += kTileRows)
          multiply_rows<kTileRows>(weights, inputs + row, &sums[row][first]);
        ELINVAR_NO_UNROLL
        for (; row < rows; ++row) multiply_rows<1>(weights, inputs + row, &sums[row][first]);
      }
    }
  }

  static void read_column(const uint8_t* tile, int output, float* out) {
    const int lane = output % kWidth;
    for (int step = 0; step < kStepsInTile; ++step) {
      Decoded weights;
      decode(tile, step, output - lane, weights);
      for (int k = 0; k < kStep; ++k) {
        const RunScales& scales = weights.scales[k / Format::kRun];
        float value =
            reinterpret_cast<const uint8_t*>(weights.levels + k / 4)[4 * lane + k % 4] - Format::kZero;
        if (Format::kOffset == Offset::zero_point) value += lane_of(scales.offset, lane);
        value *= lane_of(scales.scale, lane);
        if (Format::kOffset == Offset::minimum) value += lane_of(scales.offset, lane);
        out[step * kStep + k] = value;
      }
    }
  }

 protected:
  static constexpr int kStepsInTile = Format::kLayout.tile_inputs / kStep;
  static constexpr int kRuns = kStep / Format::kRun;
  static constexpr int kRunQuads = Format::kRun / 4;
  static constexpr int kTileRows = ceil_div(kBlockTileRows, kRuns);
  using Inputs = StepInputs<kRuns>;
  using Dot = LevelDot<Format::kLargest, kRunQuads>;

  // One step of a vector of outputs.
  struct Decoded {
    Words levels[kStep / 4];
    RunScales scales[kRuns];
  };

  static ELINVAR_INLINE void decode(const uint8_t* tile, int step, int output, Decoded& weights) {
    const TileReader reader{tile, output};
    const int at = Format::kHeaderBytes + step * Format::kBits * 4;
    ELINVAR_UNROLL
    for (int quad = 0; quad < kStep / 4; ++quad)
      weights.levels[quad] = Format::levels(reader.quad<Format::kBits>(at, quad));
    ELINVAR_UNROLL
    for (int run = 0; run < kRuns; ++run) weights.scales[run] = Format::scales(reader, step * kRuns + run);
  }

  // Adds one run's products to `sum`. `origin` and `total` are those of `StepInputs`.
  static ELINVAR_INLINE Floats add_run(Floats sum, Ints dots, Floats origin, Floats total,
                                       const RunScales& scales) {
    Floats dot = __builtin_bit_cast(Floats, dots) - origin;
    if (Format::kOffset == Offset::zero_point) dot = fused(total, scales.offset, dot);  // It is exact.
    sum = fused(dot, scales.scale, sum);
    return Format::kOffset == Offset::minimum ? fused(total, scales.offset, sum) : sum;
  }

  // sums: [Rows][kPanel]
  template <int Rows>
  static ELINVAR_INLINE void multiply_rows(const Decoded (&weights)[kBlockTileVectors], const Inputs* inputs,
                                           float* sums) {
    Dot dots[kRuns][Rows][kBlockTileVectors];
    each_vector<Rows, kBlockTileVectors>([&](int r, int v) ELINVAR_LAMBDA {
      ELINVAR_UNROLL
      for (int run = 0; run < kRuns; ++run) dots[run][r][v].total = as_signed(splat(inputs[r].starts[run]));
    });
    each_vector<kRunQuads, kRuns>([&](int i, int run) ELINVAR_LAMBDA {
      const int quad = run * kRunQuads + i;
      each_vector<Rows, kBlockTileVectors>([&](int r, int v) ELINVAR_LAMBDA {
        dots[run][r][v].add(weights[v].levels[quad], splat(load<uint32_t>(inputs[r].values + 4 * quad)), i);
      });
    });
    ELINVAR_UNROLL
    for (int r = 0; r < Rows; ++r, sums += kPanel) {
      // Loads bound this loop, so a row's sums are stored together: a store makes the inputs be read again.
      Floats row_sums[kBlockTileVectors];
      each_vector<kRuns, kBlockTileVectors>([&](int run, int v) ELINVAR_LAMBDA {
        const Floats total = splat(inputs[r].totals[run]);
        Floats& sum = row_sums[v];
        if (run == 0) sum = load(sums + v * kWidth);
        sum = add_run(sum, dots[run][r][v].total, splat(inputs[r].origin), total, weights[v].scales[run]);
      });
      ELINVAR_UNROLL
      for (int v = 0; v < kBlockTileVectors; ++v) store(sums + v * kWidth, row_sums[v]);
    }
  }
};

}  // namespace elinvar::ELINVAR_ISA
