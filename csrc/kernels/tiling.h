// Tiles of sums that stay in registers, and the prefetching between their products.
#pragma once

#include "isa/dispatch.h"
#include "kernels/lanes.h"

namespace elinvar::ELINVAR_ISA {

// One row's sums, for the outputs of one panel.
using PanelSums = float[kPanel];

// The most vectors, a power of two, that a tile of this many rows can span.
constexpr int tile_vectors(int rows, int sums) {
  int vectors = kPanel / kWidth;
  while (vectors * rows > sums) vectors /= 2;
  return vectors;
}

// Calls `tile<rows>()`, for a count of rows from 1 to Most.
template <int Most, class Tile> ELINVAR_INLINE void with_rows(int rows, Tile tile) {
  if constexpr (Most > 1) {
    if (rows < Most) return with_rows<Most - 1>(rows, tile);
  }
  tile.template operator()<Most>();
}

// Covers rows with tiles of nearly equal height: 16 rows are 6 + 5 + 5, since low tiles are slow.
template <int Most> struct RowTiles {
  int count, height, taller;

  explicit RowTiles(int rows) : count(ceil_div(rows, Most)), height(rows / count), taller(rows % count) {}

  // Calls `tile<rows>(first row)` for each.
  template <class Tile> ELINVAR_INLINE void each(Tile tile) const {
    for (int index = 0, row = 0; index < count; ++index) {
      const int rows = index < taller ? height + 1 : height;
      with_rows<Most>(rows, [&]<int Rows>() ELINVAR_LAMBDA { tile.template operator()<Rows>(row); });
      row += rows;
    }
  }
};

// sums[r][v] += inputs[r * stride] * weights[v]: the step of every float tile, in attention too.
template <int Rows, int Vectors, class Weights>
ELINVAR_INLINE void add_outer_product(Floats (&sums)[Rows][Vectors], const float* inputs, size_t stride,
                                      Weights weights) {
  Floats loaded[Vectors];
  ELINVAR_UNROLL
  for (int v = 0; v < Vectors; ++v) loaded[v] = weights(v);
  ELINVAR_UNROLL
  for (int r = 0; r < Rows; ++r) {
    const Floats input = splat(inputs[r * stride]);
    ELINVAR_UNROLL
    for (int v = 0; v < Vectors; ++v) sums[r][v] = fused(input, loaded[v], sums[r][v]);
  }
}

// Calls `visit(r, v)` for each vector of a tile.
template <int Rows, int Vectors, class Visit> ELINVAR_INLINE void each_vector(Visit visit) {
  ELINVAR_UNROLL
  for (int r = 0; r < Rows; ++r) {
    ELINVAR_UNROLL
    for (int v = 0; v < Vectors; ++v) visit(r, v);
  }
}

// A single row reads weights so steadily that the L2 cache's own prefetcher is faster, if it is only led.
constexpr int prefetch_stride(int rows) { return rows == 1 ? 2 : 1; }

// The lines to prefetch at each step, if a single pass over a tile must ask for all of the next.
constexpr int lines_per_step(size_t tile_bytes, int steps) {
  return ceil_div<int>(tile_bytes / kCacheLine, steps);
}

// Asks for a range of memory a few lines at a time, between products, so that the memory system
// and the multipliers are busy together. A prefetch past the end of an allocation is harmless.
struct Prefetcher {
  uintptr_t next = 0, end = 0;

  Prefetcher() = default;
  Prefetcher(const void* from, size_t bytes) : next(reinterpret_cast<uintptr_t>(from)), end(next + bytes) {}

  template <int Lines, int Stride = 1> ELINVAR_INLINE void advance() {
    if (next >= end) return;
    const auto* from = reinterpret_cast<const uint8_t*>(next);
    if (kPrefetchesIntoL2) {
      ELINVAR_UNROLL
      for (int i = 0; i < Lines; i += Stride) __builtin_prefetch(from + i * kCacheLine, 0, 1);
    } else {
      ELINVAR_UNROLL
      for (int i = 0; i < Lines; ++i) __builtin_prefetch(from + i * kCacheLine, 0, 3);
    }
    next += Lines * kCacheLine;
  }
};

}  // namespace elinvar::ELINVAR_ISA
