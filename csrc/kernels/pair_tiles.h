// The integer tile and the block tile, for a set that multiplies two rows by two outputs at once (i8mm.h).
// The integer sums are exact and the float operations are the same, so the bits are too.
//
// `dot_pairs` takes 8 inputs at a time, in an order that is not the stored one:
//   weights   [2 outputs][8]       interleaved into registers once, and all pairs of rows pass over them
//   inputs    [2 rows][8]          interleaved once for the 64 outputs of a tile
//   sums      [2 outputs][2 rows]  kept so until the panel ends
//
// An odd last row is paired with itself. A single row is bound by memory, and keeps to plain dot products.
#pragma once

#include "kernels/block_tile.h"
#include "kernels/integer_tile.h"

namespace elinvar::ELINVAR_ISA {

static_assert(kWidth == 4 && kRowBlock % 2 == 0);

constexpr int kOctet = 8;
// The registers that hold weights. The other half serves the sums, the scales and the inputs.
constexpr int kHeldWeights = kRegisters / 2;

// {a[0], b[0], a[1], b[1]} for half 0, and the same of lanes 2 and 3 for half 1.
template <class Vector> ELINVAR_INLINE Vector interleave(Vector a, Vector b, int half) {
  return half == 0 ? __builtin_shufflevector(a, b, 0, 4, 1, 5) : __builtin_shufflevector(a, b, 2, 6, 3, 7);
}

// One value of each of two rows, in the order of the sums.
template <class T> ELINVAR_INLINE auto pair_of(T upper, T lower) {
  return interleave(splat(upper), splat(lower), 0);
}

template <int Octets>
ELINVAR_INLINE void pair_inputs(const int8_t* upper, const int8_t* lower, Words (&octets)[Octets]) {
  ELINVAR_UNROLL
  for (int i = 0; i < Octets; i += 2) {
    const Words a = load<Words>(upper + i * kOctet);
    const Words b = load<Words>(lower + i * kOctet);
    octets[i] = __builtin_shufflevector(a, b, 0, 1, 4, 5);
    octets[i + 1] = __builtin_shufflevector(a, b, 2, 3, 6, 7);
  }
}

// Where two rows keep the sums of the two outputs from `output` on.
ELINVAR_INLINE float* paired_sums(PanelSums* sums, int pair, int output) {
  return reinterpret_cast<float*>(sums) + 2 * (pair * kPanel + output);
}

// `Tile` gives the packed inputs, and the arithmetic of a single row.
template <class Tile> struct PairTileBase : Tile {
  static constexpr int kRows = kRowBlock;

  static void finish_sums(PanelSums* sums, int rows) {
    if (rows == 1) return;
    for (int pair = 0; pair < ceil_div(rows, 2); ++pair) {
      Floats paired[2 * kPanel / kWidth];
      __builtin_memcpy(paired, paired_sums(sums, pair, 0), sizeof paired);
      for (int v = 0; v < kPanel / kWidth; ++v) {
        const Floats a = paired[2 * v], b = paired[2 * v + 1];
        store(&sums[2 * pair][v * kWidth], __builtin_shufflevector(a, b, 0, 2, 4, 6));
        store(&sums[2 * pair + 1][v * kWidth], __builtin_shufflevector(a, b, 1, 3, 5, 7));
      }
    }
  }
};

template <class Tile> struct PairTile;

template <class Format> struct PairTile<IntegerTile<Format>> : PairTileBase<IntegerTile<Format>> {
  template <int Lines>
  static ELINVAR_INLINE void multiply(const uint8_t* tile, const PackedRows& input, size_t slot,
                                      const RowTiles<kRowBlock>&, PanelSums* sums, Prefetcher& ahead) {
    const int rows = input.rows;
    ELINVAR_NO_UNROLL
    for (int run = 0; run < kRuns; ++run) {
      const uint8_t* values = tile + run * kRun * kPanel * Format::kBits / 8;
      const Scale* weight_scales = reinterpret_cast<const Scale*>(tile + Plain::kScalesAt) + run * kPanel;
      const int8_t* inputs = static_cast<const int8_t*>(input.values) + slot * kInputBytes + run * kRun;
      const InputScale* scales = input.scales + slot * kRuns + run;
      if (rows == 1) {
        Plain::template multiply_run<1, Format::kBits, Lines>(values, weight_scales, inputs, scales, sums,
                                                              ahead);
        continue;
      }
      Pair pairs[kRowBlock / 2];
      ELINVAR_NO_UNROLL
      for (int upper = 0; upper < rows; upper += 2) {
        const int lower = lesser(upper + 1, rows - 1);
        Pair& pair = pairs[upper / 2];
        pair_inputs(inputs + upper * kInputBytes, inputs + lower * kInputBytes, pair.octets);
        pair.offsets = pair_of(scales[upper * kRuns].offset, scales[lower * kRuns].offset);
        pair.scales = pair_of(scales[upper * kRuns].scale, scales[lower * kRuns].scale);
      }
      ELINVAR_NO_UNROLL
      for (int first = 0; first < kPanel; first += kVectors * kWidth) {
        ahead.advance<Lines>();
        multiply_pairs(values, weight_scales, first, pairs, ceil_div(rows, 2), sums);
      }
    }
  }

 private:
  using Plain = IntegerTile<Format>;
  using Scale = typename Format::Scale;
  using Plain::kRun, Plain::kRuns, Plain::kTileScales;
  static constexpr int kOctets = kRun / kOctet;
  static constexpr int kVectors = kHeldWeights / (2 * kOctets);
  static_assert(kRuns * kPanel / (kVectors * kWidth) == Plain::kSteps);

  // Two rows' inputs of one run.
  struct Pair {
    Words octets[kOctets];
    Ints offsets;
    Floats scales;
  };

  // Multiplies one run of `kVectors` vectors of outputs, from output `first` on.
  static ELINVAR_INLINE void multiply_pairs(const uint8_t* values, const Scale* weight_scales, int first,
                                            const Pair* pairs, int count, PanelSums* sums) {
    Words weights[kVectors][2][kOctets];
    Floats tile_scales[kVectors][2] = {};
    each_vector<kVectors, kOctets>([&](int v, int i) ELINVAR_LAMBDA {
      const uint8_t* outputs = values + 4 * first;
      const Words early = Plain::template load_quads<Format::kBits>(outputs, 2 * i, v * kWidth);
      const Words late = Plain::template load_quads<Format::kBits>(outputs, 2 * i + 1, v * kWidth);
      weights[v][0][i] = interleave(early, late, 0);
      weights[v][1][i] = interleave(early, late, 1);
    });
    if constexpr (kTileScales) {
      each_vector<kVectors, 2>([&](int v, int half) ELINVAR_LAMBDA {
        const Floats scales = Format::load_scales(weight_scales + first + v * kWidth);
        tile_scales[v][half] = interleave(scales, scales, half);
      });
    }
    ELINVAR_NO_UNROLL
    for (int index = 0; index < count; ++index) {
      const Pair& pair = pairs[index];
      Ints dots[kVectors][2];
      ELINVAR_UNROLL
      for (int i = 0; i < kOctets; ++i) {
        each_vector<kVectors, 2>([&](int v, int half) ELINVAR_LAMBDA {
          dots[v][half] =
              dot_pairs(i == 0 ? pair.offsets : dots[v][half], weights[v][half][i], pair.octets[i]);
        });
      }
      const Floats row_scales = pair.scales;
      float* const first_sum = paired_sums(sums, index, first);
      each_vector<kVectors, 2>([&](int v, int half) ELINVAR_LAMBDA {
        float* sum = first_sum + (2 * v + half) * kWidth;
        const Floats scale = kTileScales ? row_scales * tile_scales[v][half] : row_scales;
        store(sum, fused(to_floats(dots[v][half]), scale, load(sum)));
      });
    }
  }
};

template <class Format> struct PairTile<BlockTile<Format>> : PairTileBase<BlockTile<Format>> {
  template <int Lines>
  static ELINVAR_INLINE void multiply(const uint8_t* tile, const PackedRows& input, size_t slot,
                                      const RowTiles<kRowBlock>& row_tiles, PanelSums* sums,
                                      Prefetcher& ahead) {
    const int rows = input.rows;
    if (rows == 1) return Plain::template multiply<Lines>(tile, input, slot, row_tiles, sums, ahead);
    const Inputs* inputs = static_cast<const Inputs*>(input.values) + slot * kStepsInTile;
    ELINVAR_NO_UNROLL
    for (int step = 0; step < kStepsInTile; ++step, inputs += rows) {
      Pair pairs[kRowBlock / 2];
      ELINVAR_NO_UNROLL
      for (int upper = 0; upper < rows; upper += 2)
        pair_rows(inputs[upper], inputs[lesser(upper + 1, rows - 1)], pairs[upper / 2]);
      ELINVAR_NO_UNROLL
      for (int first = 0; first < kPanel; first += kVectors * kWidth) {
        ahead.advance<ceil_div(Lines * kVectors, kBlockTileVectors)>();
        multiply_pairs(tile, step, first, pairs, ceil_div(rows, 2), sums);
      }
    }
  }

 private:
  using Plain = BlockTile<Format>;
  using Inputs = typename Plain::Inputs;
  using Plain::kRuns, Plain::kStepsInTile;
  static constexpr int kOctets = kStep / kOctet;
  static constexpr int kRunOctets = kOctets / kRuns;
  // Each scale or offset takes two registers, so with more than one there is room for only half the weights.
  static constexpr int kVectors =
      kRuns == 1 && Format::kOffset == Offset::none ? kHeldWeights / (2 * kOctets) : 1;

  // Two rows' `StepInputs`.
  struct Pair {
    Words octets[kOctets];
    Floats origins;
    Words starts[kRuns];
    Floats totals[kRuns];
  };

  // One step of two outputs.
  struct Weights {
    Words octets[kOctets];
    RunScales scales[kRuns];
  };

  static ELINVAR_INLINE void pair_rows(const Inputs& upper, const Inputs& lower, Pair& pair) {
    pair_inputs(upper.values, lower.values, pair.octets);
    pair.origins = pair_of(upper.origin, lower.origin);
    ELINVAR_UNROLL
    for (int run = 0; run < kRuns; ++run) {
      pair.starts[run] = pair_of(upper.starts[run], lower.starts[run]);
      if (Format::kOffset != Offset::none) pair.totals[run] = pair_of(upper.totals[run], lower.totals[run]);
    }
  }

  static ELINVAR_INLINE void pair_outputs(const typename Plain::Decoded& decoded, int half,
                                          Weights& weights) {
    ELINVAR_UNROLL
    for (int i = 0; i < kOctets; ++i)
      weights.octets[i] = interleave(decoded.levels[2 * i], decoded.levels[2 * i + 1], half);
    ELINVAR_UNROLL
    for (int run = 0; run < kRuns; ++run) {
      const RunScales& scales = decoded.scales[run];
      weights.scales[run].scale = interleave(scales.scale, scales.scale, half);
      weights.scales[run].offset = interleave(scales.offset, scales.offset, half);
    }
  }

  // Multiplies one step of `kVectors` vectors of outputs, from output `first` on.
  static ELINVAR_INLINE void multiply_pairs(const uint8_t* tile, int step, int first, const Pair* pairs,
                                            int count, PanelSums* sums) {
    constexpr int kHalves = 2 * kVectors;
    Weights weights[kHalves];
    ELINVAR_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      typename Plain::Decoded decoded;
      Plain::decode(tile, step, first + v * kWidth, decoded);
      pair_outputs(decoded, 0, weights[2 * v]);
      pair_outputs(decoded, 1, weights[2 * v + 1]);
    }
    ELINVAR_NO_UNROLL
    for (int index = 0; index < count; ++index) {
      const Pair& pair = pairs[index];
      Ints dots[kRuns][kHalves];
      each_vector<kOctets, kHalves>([&](int i, int half) ELINVAR_LAMBDA {
        const int run = i / kRunOctets;
        const Ints start = i % kRunOctets == 0 ? as_signed(pair.starts[run]) : dots[run][half];
        dots[run][half] = dot_pairs(start, weights[half].octets[i], pair.octets[i]);
      });
      float* const first_sum = paired_sums(sums, index, first);
      Floats held[kHalves];
      each_vector<kRuns, kHalves>([&](int run, int half) ELINVAR_LAMBDA {
        if (run == 0) held[half] = load(first_sum + half * kWidth);
        const Floats totals = Format::kOffset == Offset::none ? Floats{} : pair.totals[run];
        held[half] =
            Plain::add_run(held[half], dots[run][half], pair.origins, totals, weights[half].scales[run]);
      });
      ELINVAR_UNROLL
      for (int half = 0; half < kHalves; ++half) store(first_sum + half * kWidth, held[half]);
    }
  }
};

// A format whose rows are multiplied in pairs.
template <class Format> struct InPairs : Format {
  using Tile = PairTile<typename Format::Tile>;
};

}  // namespace elinvar::ELINVAR_ISA
