// The arithmetic of integer weights. Inputs are rounded to int8 in runs that share a scale. Each run's
// int32 sum is exact, and runs are joined in order by fused multiply-adds. See panel.h.
//
// A tile is its values, then scales as [run][output] unless the format has channel scales:
//   8 bits   [input / 4][output][4], plus 128
//   4 bits   [input / 8][output][4], with inputs 4 to 7 in the high nibbles
//
// It reads these traits of the format:
//   kBits           8 or 4
//   kScaleRun       inputs that share a scale: 64 or 32
//   kRotated        whether weights and inputs go through the Hadamard transform (groups.h)
//   level(nibble)   with 4 bits, the integer that a nibble stands for
//   Scale           the type of the tile's scales
//   load_scales     widens a vector of those, if it has any
#pragma once

#include "formats/weight_format.h"
#include "kernels/groups.h"
#include "kernels/tiling.h"

namespace elinvar::ELINVAR_ISA {

constexpr int kInputBytes = kInputPlanes * kGroup;  // Of one row's group of rounded inputs.
constexpr bool kSumsStartAtOffset = kDotKeepsOffset || kInputPlanes == 2;

// Rounds a run of inputs to int8, in the planes that `dot_quads` takes.
template <int Vectors> ELINVAR_INLINE InputScale round_inputs(const Floats* parts, int8_t* out) {
  Int8Range range;
  ELINVAR_UNROLL
  for (int i = 0; i < Vectors; ++i) range.include(parts[i]);
  const float scale = range.scale();
  const float inverse = 1.0f / scale;
  Floats total = {};
  ELINVAR_UNROLL
  for (int i = 0; i < Vectors; ++i) {
    const Floats rounded = round_scaled(parts[i], inverse);
    const Floats value = rounded - kRounder;
    if constexpr (kInputPlanes == 1) {
      store_low_bytes(out + i * kWidth, bits_of(rounded));
      total += value;
    } else {
      // The mask takes out a weight's offset, and for a negative input also turns w into -w - 1.
      // That product is short by the input's magnitude, which the run's offset gives back.
      const auto negative = value < 0;
      store_low_bytes(out + i * kWidth, bits_of(magnitude(value) + kRounder));
      store_low_bytes(out + kGroup + i * kWidth, negative ? splat(0x7fu) : splat(0x80u));
      total += negative ? value : Floats{};
    }
  }
  if (!kSumsStartAtOffset || scale != scale) return {scale, 0};
  return {scale, (kDotKeepsOffset ? -128 : -1) * static_cast<int32_t>(add_lanes(total))};
}

template <class Format> struct IntegerTile {
  using Scale = typename Format::Scale;
  static constexpr bool kHasIntegers = true;
  static constexpr int kRows = kIntTileRows;
  static constexpr int kSteps = kGroup / 4;
  static constexpr size_t kScalesAt = kPanel * kGroup * Format::kBits / 8;

  static void pack_input(const float* x, const MatrixView& matrix, Range columns, const PackedRow* places,
                         int count) {
    const int width = matrix.inputs;
    [[maybe_unused]] const float* factors = input_scales(matrix);
    const PackedRows first = *places[0].block;
    for (int g = columns.begin / kGroup; g < ceil_div(columns.end, kGroup); ++g) {
      const size_t slot = slot_of({&first, places[0].row}, g);
      int8_t* bytes = static_cast<int8_t*>(first.values) + slot * kInputBytes;
      InputScale scales[kRuns];
      Group group;
      load_group(x, g * kGroup, width, group);
      if constexpr (Format::kLayout.input_scales) scale_group(group, factors + g * kGroup);
      if constexpr (Format::kRotated) hadamard(group);
      ELINVAR_UNROLL
      for (int run = 0; run < kRuns; ++run) {
        scales[run] = round_inputs<kRunVectors>(group + run * kRunVectors, bytes + run * kRun);
        first.scales[slot * kRuns + run] = scales[run];
      }
      for (int i = 1; i < count; ++i) {
        const PackedRows& block = *places[i].block;
        const size_t copy = slot_of(places[i], g);
        __builtin_memcpy(static_cast<int8_t*>(block.values) + copy * kInputBytes, bytes, kInputBytes);
        for (int run = 0; run < kRuns; ++run) block.scales[copy * kRuns + run] = scales[run];
      }
    }
  }

  template <int Lines>
  static ELINVAR_INLINE void multiply(const uint8_t* tile, const PackedRows& input, size_t slot,
                                      const RowTiles<kRows>& row_tiles, PanelSums* sums, Prefetcher& ahead) {
    const auto* weight_scales = reinterpret_cast<const Scale*>(tile + kScalesAt);
    const int8_t* inputs = static_cast<const int8_t*>(input.values) + slot * kInputBytes;
    const InputScale* scales = input.scales + slot * kRuns;
    const auto multiply_rows = [&]<int Rows, int Bits>(const uint8_t* values, int row) ELINVAR_LAMBDA {
      ELINVAR_NO_UNROLL
      for (int run = 0; run < kRuns; ++run) {
        multiply_run<Rows, Bits, Lines>(values + run * kRun * kPanel * Bits / 8, weight_scales + run * kPanel,
                                        inputs + row * kInputBytes + run * kRun, scales + row * kRuns + run,
                                        sums + row, ahead);
      }
    };
    // Few rows use each nibble once, so storing it as a byte first would only cost time.
    if (kNibbles && Lines == lines_per_step(Format::kLayout.tile_bytes, kSteps) &&
        input.rows <= kNibbleRows) {
      return with_rows<kNibbleRows>(input.rows, [&]<int Rows>() ELINVAR_LAMBDA {
        multiply_rows.template operator()<Rows, Format::kBits>(tile, 0);
      });
    }
    alignas(64) uint8_t widened[kPanel * kGroup];
    if constexpr (kNibbles) widen_nibbles(tile, widened);
    row_tiles.each([&]<int Rows>(int row) ELINVAR_LAMBDA {
      multiply_rows.template operator()<Rows, 8>(kNibbles ? widened : tile, row);
    });
  }

  static void read_column(const uint8_t* tile, int output, float* out) {
    for (int k = 0; k < kGroup; ++k) {
      if constexpr (kNibbles) {
        out[k] = Format::level(tile[(k / 8 * kPanel + output) * 4 + k % 4] >> (k & 4) & 15);
      } else {
        out[k] = tile[(k / 4 * kPanel + output) * 4 + k % 4] - 128;
      }
    }
    Group group;
    load_group(out, 0, kGroup, group);
    if constexpr (Format::kRotated) hadamard(group);
    if constexpr (kTileScales) {
      const int lane = output % kWidth;
      const auto* scales = reinterpret_cast<const Scale*>(tile + kScalesAt) + output - lane;
      for (int i = 0; i < kGroupVectors; ++i)
        group[i] *= lane_of(Format::load_scales(scales + i / kRunVectors * kPanel), lane);
    }
    store_group(out, group);
  }

 protected:
  static constexpr bool kNibbles = Format::kBits == 4;
  static constexpr bool kTileScales = !Format::kLayout.channel_scales;
  static constexpr int kRun = Format::kScaleRun;
  static constexpr int kRuns = kGroup / kRun;
  static constexpr int kRunVectors = kRun / kWidth;
  static_assert(kRun >= kMinScaleRun && Format::kLayout.tile_inputs == kGroup);
  static_assert(Format::kLayout.tile_bytes == kScalesAt + (kTileScales ? kRuns * kPanel * sizeof(Scale) : 0));

  // So many rows leave enough registers to look up nibbles.
  static constexpr int kNibbleRows = kInputPlanes == 2 ? 1 : lesser(kRegisters / 8, kRows);

  // The weights of inputs `4 * quad` on, plus 128.
  template <int Bits> static ELINVAR_INLINE Words load_quads(const uint8_t* values, int quad, int output) {
    const Words stored = load<Words>(values + (quad * Bits / 8 * kPanel + output) * 4);
    if constexpr (Bits == 8) {
      return stored;
    } else {
      struct Table {
        uint8_t levels[16];
        constexpr Table() {
          for (int i = 0; i < 16; ++i) levels[i] = static_cast<uint8_t>(Format::level(i) + 128);
        }
      };
      static constexpr Table kTable;
      return look_up_bytes(kTable.levels, stored >> quad % 2 * 4 & 0x0f0f0f0f);
    }
  }

  // Turns a tile of nibbles into a tile of bytes, once for all rows.
  static ELINVAR_INLINE void widen_nibbles(const uint8_t* tile, uint8_t* widened) {
    for (int word = 0; word < kGroup / 8; ++word, tile += kPanel * 4, widened += kPanel * 8) {
      each_vector<2, kPanel / kWidth>([&](int quad, int v) ELINVAR_LAMBDA {
        store(widened + (quad * kPanel + v * kWidth) * 4, load_quads<4>(tile, quad, v * kWidth));
      });
    }
  }

  // values: [kRun * Bits / 32][output][4], inputs: [Rows][plane][64], scales: [Rows][kRuns]
  template <int Rows, int Bits, int Lines>
  static ELINVAR_INLINE void multiply_run(const uint8_t* values, const Scale* weight_scales,
                                          const int8_t* inputs, const InputScale* scales, PanelSums* sums,
                                          Prefetcher& ahead) {
    constexpr int kVectors = tile_vectors(Rows, kIntTileSums);
    constexpr int kQuadsInWord = 8 / Bits;
    // Where 16 registers leave none to hold the weights, each row loads them again. Nibbles take twice
    // the room, so each quad loads its words again.
    constexpr bool kIsFull = kRegisters == 16 && (Rows + kQuadsInWord) * kVectors >= kRegisters;
    for (int first = 0; first < kPanel; first += kVectors * kWidth) {
      Ints dots[Rows][kVectors];
      each_vector<Rows, kVectors>([&](int r, int v) ELINVAR_LAMBDA {
        dots[r][v] = splat(kSumsStartAtOffset ? scales[r * kRuns].offset : 0);
      });
      ELINVAR_NO_UNROLL
      for (int k = 0; k < kRun; k += 4 * kQuadsInWord) {
        ahead.advance<Lines * kQuadsInWord, prefetch_stride(Rows)>();
        ELINVAR_UNROLL
        for (int quad = 0; quad < kQuadsInWord; ++quad) {
          each_vector<Rows, kVectors>([&](int r, int v) ELINVAR_LAMBDA {
            const bool reloads = kInputPlanes == 2 || (kIsFull && (Bits == 8 || r == 0));
            if (reloads && v == 0) asm("" : "+r"(values));
            const Quads weights =
                to_quads(load_quads<Bits>(values + k * (kPanel / kQuadsInWord), quad, first + v * kWidth));
            Words planes[kInputPlanes];
            ELINVAR_UNROLL
            for (int p = 0; p < kInputPlanes; ++p)
              planes[p] = splat(load<uint32_t>(inputs + r * kInputBytes + p * kGroup + k + 4 * quad));
            dots[r][v] = dot_quads(dots[r][v], weights, planes);
          });
        }
      }
      Floats tile_scales[kVectors] = {};
      if constexpr (kTileScales) {
        ELINVAR_UNROLL
        for (int v = 0; v < kVectors; ++v)
          tile_scales[v] = Format::load_scales(weight_scales + first + v * kWidth);
      }
      Floats row_scales[Rows];
      each_vector<Rows, kVectors>([&](int r, int v) ELINVAR_LAMBDA {
        if (v == 0) row_scales[r] = splat(scales[r * kRuns].scale);
        float* sum = &sums[r][first + v * kWidth];
        const Floats scale = kTileScales ? row_scales[r] * tile_scales[v] : row_scales[r];
        store(sum, fused(to_floats(dots[r][v]), scale, load(sum)));
      });
    }
  }
};

}  // namespace elinvar::ELINVAR_ISA
