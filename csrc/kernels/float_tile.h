// The arithmetic of float weights: one fused multiply-add for each input. See panel.h.
//
// It reads one trait: `Format::load_weights<Odd>(tile, k, output)` is the weights of input `k + Odd`,
// for an even k, and for the vector of outputs that starts at `output`.
#pragma once

#include "formats/weight_format.h"
#include "kernels/groups.h"
#include "kernels/tiling.h"

namespace elinvar::ELINVAR_ISA {

template <class Format> struct FloatTile {
  static constexpr bool kHasIntegers = false;
  static constexpr int kRows = kFloatTileRows;
  static constexpr int kSteps = kGroup / 2;

  static void pack_input(const float* x, const MatrixView& matrix, Range columns, const PackedRow* places,
                         int count) {
    const int width = matrix.inputs;
    for (int g = columns.begin / kGroup; g < ceil_div(columns.end, kGroup); ++g) {
      Group group;
      load_group(x, g * kGroup, width, group);
      for (int i = 0; i < count; ++i)
        store_group(static_cast<float*>(places[i].block->values) + slot_of(places[i], g) * kGroup, group);
    }
  }

  template <int Lines>
  static ELINVAR_INLINE void multiply(const uint8_t* tile, const PackedRows& input, size_t slot,
                                      const RowTiles<kRows>& row_tiles, PanelSums* sums, Prefetcher& ahead) {
    const float* inputs = static_cast<const float*>(input.values) + slot * kGroup;
    row_tiles.each([&]<int Rows>(int row) ELINVAR_LAMBDA {
      multiply_rows<Rows, Lines>(tile, inputs + row * kGroup, sums + row, ahead);
    });
  }

  static void read_column(const uint8_t* tile, int output, float* out) {
    const int lane = output % kWidth;
    for (int k = 0; k < kGroup; k += 2) {
      out[k] = lane_of(Format::template load_weights<0>(tile, k, output - lane), lane);
      out[k + 1] = lane_of(Format::template load_weights<1>(tile, k, output - lane), lane);
    }
  }

 private:
  // inputs: [Rows][64]
  template <int Rows, int Lines>
  static ELINVAR_INLINE void multiply_rows(const uint8_t* tile, const float* inputs, PanelSums* sums,
                                           Prefetcher& ahead) {
    constexpr int kVectors = tile_vectors(Rows, kFloatTileSums);
    for (int first = 0; first < kPanel; first += kVectors * kWidth) {
      Floats held[Rows][kVectors];
      each_vector<Rows, kVectors>([&](int r, int v)
                                      ELINVAR_LAMBDA { held[r][v] = load(&sums[r][first + v * kWidth]); });
      ELINVAR_NO_UNROLL
      for (int k = 0; k < kGroup; k += 2) {
        ahead.advance<Lines>();
        add_outer_product(held, inputs + k, kGroup, [&](int v) ELINVAR_LAMBDA {
          return Format::template load_weights<0>(tile, k, first + v * kWidth);
        });
        asm("" : "+r"(tile));  // Reloading a bf16 pair is cheaper than the registers that would hold it.
        add_outer_product(held, inputs + k + 1, kGroup, [&](int v) ELINVAR_LAMBDA {
          return Format::template load_weights<1>(tile, k, first + v * kWidth);
        });
      }
      each_vector<Rows, kVectors>([&](int r, int v)
                                      ELINVAR_LAMBDA { store(&sums[r][first + v * kWidth], held[r][v]); });
    }
  }
};

}  // namespace elinvar::ELINVAR_ISA
