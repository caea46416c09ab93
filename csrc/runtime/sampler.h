// Chooses and scores tokens. It holds no generator: noise is a hash of seed, position and token id.
#pragma once

#include <span>

#include "kernels/logits.h"
#include "runtime/device.h"
#include "runtime/rows.h"

namespace elinvar {

// backend/sampling.py describes these fields.
struct SampleRequest {
  int row = 0;
  int token = -1;
  float temperature = 0;
  int top_k = 0;
  float top_p = 1, min_p = 0, typical_p = 1;
  uint64_t seed = 0;
  int position = 0;
  int top_logprobs = -1;
  bool processed_logprobs = false;
  float repetition_penalty = 1;
  std::vector<int32_t> repeated = {}, biased = {};
  std::vector<float> biases = {};
  std::vector<uint8_t> allowed = {};
};

constexpr int kNotFinite = -1, kAllMasked = -2;

struct SampleResult {
  int token = kNotFinite;
  float logprob = 0;
  std::vector<std::pair<int, float>> top_logprobs = {};
  int rank = 0;
};

std::vector<SampleResult> sample_rows(Device& device, const Rows& logits,
                                      std::span<const SampleRequest> requests);

}  // namespace elinvar
