// The two thin products of a LoRA adapter. A lane is one output, and its sum runs over the inputs in order.
#pragma once

#include <cstddef>
#include <cstdint>

#include "isa/dispatch.h"

namespace elinvar {

// Ranks that are stored together. Most adapters have a multiple of it, or half of it.
constexpr int kRankTile = 16;
// Outputs that are stored together: the gates, or the values, of one panel.
constexpr int kOutputTile = 32;

// out[r][o] = the sum over k < count of x[r][k] * weights[k][o]
struct LowRankTask {
  const float* const* x;
  float* const* out;
  int rows;
  const uint8_t* weights;
  int count;
  bool is_bf16;  // Otherwise the weights are f32.
};

// For `kRankTile` outputs.
ELINVAR_KERNEL(shrink, void(const LowRankTask& task));
// For `kOutputTile` outputs.
ELINVAR_KERNEL(expand, void(const LowRankTask& task));

}  // namespace elinvar
