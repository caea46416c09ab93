#include "experts.h"

#include <algorithm>
#include <cmath>

namespace elinvar {

void route_tokens(Device& device, const Rows& logits, bool normalized, Rows& routes) {
  const int experts = logits.width, chosen = routes.width / 2;
  device.reserve_scratch(2 * logits.stride());
  device.pool.for_each(logits.count, [&](int row, int thread) {
    float *const left = device.scratch[thread].data<float>(), *const shares = left + logits.stride();
    float *const indices = routes.row(row), *const weights = indices + chosen;
    // A peak of NaN makes every weight NaN.
    const float peak = device.kernels.checked_max(logits.row(row), experts, false);
    std::copy_n(logits.row(row), experts, left);
    device.kernels.temper(left, experts, peak, 1.0f, shares);
    std::copy_n(logits.row(row), experts, left);
    for (int i = 0; i < chosen; ++i) {
      float* best = std::isnan(peak) ? left + i : std::max_element(left, left + experts);
      indices[i] = best - left;
      *best = -INFINITY;
    }
    std::sort(indices, indices + chosen);

    float total = 0;
    for (int i = 0; i < (normalized ? chosen : experts); ++i)
      total += shares[normalized ? static_cast<int>(indices[i]) : i];
    for (int i = 0; i < chosen; ++i) weights[i] = shares[static_cast<int>(indices[i])] / total;
  });
}

int routed_expert(const Rows& routes, int row, int experts) {
  const int chosen = routes.width / 2;
  const float index = routes.row(row / chosen)[row % chosen];
  require(index >= 0 && index < experts, "a route names no expert");
  return static_cast<int>(index);
}

void mix_experts(Device& device, const Rows& results, const Rows& routes, const Rows* residual, Rows& out) {
  const int chosen = results.fanout;
  device.for_each_row(out.count, [&](int row) {
    const float* sum = residual ? residual->row(row) : nullptr;
    for (int i = 0; i < chosen; ++i, sum = out.row(row))
      device.kernels.scale_and_add(results.row(row * chosen + i), routes.row(row)[chosen + i], sum, out.width,
                                   out.row(row));
  });
}

}  // namespace elinvar
