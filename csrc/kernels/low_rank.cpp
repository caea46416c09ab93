#include "kernels/low_rank.h"

#include "kernels/tiling.h"

namespace elinvar::ELINVAR_ISA {
namespace {

// A tile is short, so this asks for the tiles that the thread's next items read. Spreading such
// prefetches over the layer's own product was measured to gain nothing.
constexpr int kTilesAhead = 4;

ELINVAR_INLINE Floats load_weights(const float* from) { return load(from); }
ELINVAR_INLINE Floats load_weights(const uint16_t* from) { return load_bf16(from); }

template <int Outputs, int Rows, class Weight>
ELINVAR_INLINE void multiply_rows(const LowRankTask& task, int first_row) {
  constexpr int kVectors = lesser(Outputs / kWidth, kFloatTileSums);
  constexpr int kStepBytes = Outputs * sizeof(Weight);
  constexpr int kAheadBytes = kTilesAhead * kRankTile * kOutputTile * sizeof(Weight);
  const float* x[Rows];
  for (int r = 0; r < Rows; ++r) x[r] = task.x[first_row + r];
  for (int first = 0; first < Outputs; first += kVectors * kWidth) {
    const Weight* weights = reinterpret_cast<const Weight*>(task.weights) + first;
    Floats sums[Rows][kVectors] = {};
    ELINVAR_NO_UNROLL
    for (int k = 0; k < task.count; ++k, weights += Outputs) {
      for (int line = 0; line < kStepBytes; line += kCacheLine)
        __builtin_prefetch(
            reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(weights) + kAheadBytes + line));
      float inputs[Rows];
      ELINVAR_UNROLL
      for (int r = 0; r < Rows; ++r) inputs[r] = x[r][k];
      add_outer_product(sums, inputs, 1,
                        [&](int v) ELINVAR_LAMBDA { return load_weights(weights + v * kWidth); });
    }
    each_vector<Rows, kVectors>([&](int r, int v) ELINVAR_LAMBDA {
      store(task.out[first_row + r] + first + v * kWidth, sums[r][v]);
    });
  }
}

template <int Outputs, class Weight> void multiply(const LowRankTask& task) {
  constexpr int kRows = greater(1, lesser(kFloatTileRows, kFloatTileSums * kWidth / Outputs));
  for (int row = 0; row < task.rows; row += kRows) {
    with_rows<kRows>(task.rows - row,
                     [&]<int Rows>() ELINVAR_LAMBDA { multiply_rows<Outputs, Rows, Weight>(task, row); });
  }
}

}  // namespace

void shrink(const LowRankTask& task) {
  (task.is_bf16 ? multiply<kRankTile, uint16_t> : multiply<kRankTile, float>)(task);
}

void expand(const LowRankTask& task) {
  (task.is_bf16 ? multiply<kOutputTile, uint16_t> : multiply<kOutputTile, float>)(task);
}

}  // namespace elinvar::ELINVAR_ISA
