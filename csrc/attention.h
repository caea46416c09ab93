// Divides a batch's attention among threads.
#pragma once

#include "batch.h"

namespace elinvar {

// backend/base.py describes these fields.
struct AttentionLayer {
  int group, layer, heads;
  float scale;
  int window = 0;
  float cap = 0;
  std::vector<float> query_weight = {}, key_weight = {};
  float epsilon = 0;
};

// `qkv` holds every query head, then the keys, then the values. Sets `faults[row]` for a token
// whose key or value could not be stored.
void run_attention(Device& device, const KvCache& cache, const AttentionLayer& layer,
                   std::span<const Span> spans, const Rows& qkv, const Rows* angles, Rows& out,
                   uint8_t* faults);

// A position's cosines, then its sines, times `scale`.
void rotary_angles(int position, std::span<const float> frequencies, float scale, float* out);

}  // namespace elinvar
