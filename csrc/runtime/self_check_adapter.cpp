#include "runtime/self_check_adapter.h"

#include "kernels/low_rank.h"

namespace elinvar {

void check_adapter(Isa isa, Random& random, Digest& digest) {
  constexpr int kMostRows = 7;
  for (const char* type : {"f32", "bf16"}) {
    const SourceBlock& block = find_format(isa, type).source;
    for (int rows = 1; rows <= kMostRows; ++rows) {
      const int count = 1 + random.below(20);
      const std::vector<uint8_t> weights = random.weights(block, count * kOutputTile * block.bytes);
      const std::vector<float> inputs = random.floats(rows * count);
      std::vector<float> results(rows * kOutputTile);
      const float* x[kMostRows];
      float* out[kMostRows];
      for (int row = 0; row < rows; ++row) {
        x[row] = &inputs[row * count];
        out[row] = &results[row * kOutputTile];
      }
      for (const auto& kernel : {kernels::shrink, kernels::expand}) {
        kernel(isa, {x, out, rows, weights.data(), count, block.float_type == FloatType::bf16});
        for (const float value : results) digest.add_float(value);
      }
    }
  }
}

}  // namespace elinvar
