// Attention within a whole text, in both directions and without a cache.
#pragma once

#include "formats/sizes.h"
#include "isa/dispatch.h"

namespace elinvar {

// Both sizes are part of the arithmetic. A task has this many queries, except at a text's end: three vectors
// of the widest set.
constexpr int kEncoderQueries = 48;
// Keys are weighed this many at a time, so that their 24 KiB of scores stay in the L1 cache.
constexpr int kEncoderKeys = 128;

// Scores are in units of log(2), so that a weight is a power of 2.
constexpr float kLog2E = 0x1.715476p0f;

// Consecutive queries of one head of one text.
struct EncoderTask {
  int length;  // Of the text.
  int first_query, query_count;
  int head_dim;
  const float *queries, *keys, *values;  // Of the text's first token, before rotation.
  size_t qkv_stride;                     // From a token to the next.
  const float* angles;                   // A token's cosines, then its sines.
  size_t angle_stride;
  int rotated;                             // Leading dimensions of a head that are rotated.
  const float *query_weight, *key_weight;  // Optional: each head is normalized, before any rotation.
  float epsilon;
  float scale;  // Times `kLog2E`, as `bias` is.
  int reach;    // The greatest distance at which a query sees a key.
  // Optional. It is indexed by a query's position minus a key's, and is constant from `bias_reach` on, for
  // `kEncoderQueries` more entries on both sides.
  const float* bias;
  int bias_reach;
  float* out;  // Of the first query.
  size_t out_stride;
};

static constexpr size_t encoder_scratch_floats(int head_dim) {
  const size_t dim = round_up(head_dim, kSumLanes);
  return (2 * dim + kEncoderKeys + 3) * kEncoderQueries + 2 * kEncoderKeys * dim;
}

ELINVAR_KERNEL(attend_both_ways, void(const EncoderTask& task, float* scratch));

}  // namespace elinvar
