// Causal attention over paged keys and values. One routine serves prefill and decode, and always
// reads what the cache stored.
#pragma once

#include "formats/kv_page.h"
#include "isa/dispatch.h"

namespace elinvar {

// Consecutive tokens of one sequence, for query heads that share a KV head.
struct AttentionTask {
  PageLayout layout;
  uint8_t* pages;  // This head's page in block 0.
  size_t block_bytes;
  const int32_t* table;  // Valid from the start of the chunk that holds the first visible position.
  int position, tokens, heads;
  const float *queries, *keys, *values;  // Of the first token, before rotation.
  size_t qkv_stride;                     // From a token to the next.
  size_t query_stride;                   // From a head to the next.
  const float* angles;                   // A token's cosines, then its sines.
  size_t angle_stride;
  int rotated;  // Leading dimensions of a head that are rotated.
  // Optional: each head is normalized, before any rotation.
  const float *query_weight, *key_weight, *value_weight;
  float epsilon;
  float scale;
  float position_beta;  // If not 0, queries grow by 1 + beta * log(1 + position / period).
  int position_period;
  const float* sinks;  // Optional, [heads]: a score that joins the softmax, and has no value.
  const float* gates;  // Optional, in the rows of the queries: their sigmoids multiply the results.
  size_t gate_stride;  // From a head to the next. If it is 1, a head has one gate for all its dimensions.
  float cap;           // 0 for none.
  int window;          // The most positions that a token sees, itself included.
  float* out;          // [tokens][heads * value_dim]
  size_t out_stride;
};

// Keys are scored two blocks at a time, which fills the widest tile.
constexpr int kKeyChunk = 2 * kBlock;

// One line of slack keeps the rows of a tile out of each other's cache sets.
static constexpr size_t score_stride(int context) { return round_up(context, kKeyChunk) + kSumLanes; }

static constexpr size_t attention_scratch_floats(const AttentionTask& task) {
  const size_t row = score_stride(task.position + task.tokens) + 2 * task.layout.padded_dim + 1;
  return row * task.tokens * task.heads + (kKeyChunk + 3) * task.layout.padded_dim;
}

// Sets `faults[token]` when that token's key or value is not finite as stored.
ELINVAR_KERNEL(store_kv, void(const AttentionTask& task, float* scratch, uint8_t* faults));

ELINVAR_KERNEL(attend, void(const AttentionTask& task, float* scratch));

// Integer attention (integer_attention.cpp) keeps the scores of only this many positions at a time. They are
// aligned, and the size is part of the arithmetic.
constexpr int kSegment = 4 * kKeyChunk;

static constexpr size_t integer_attention_scratch_floats(const AttentionTask& task) {
  const size_t row = 2 * kSegment + 2 * task.layout.padded_dim;
  return row * task.tokens * task.heads + task.layout.padded_dim;
}

ELINVAR_KERNEL(store_integer_kv, void(const AttentionTask& task, float* scratch, uint8_t* faults));

ELINVAR_KERNEL(attend_with_integers, void(const AttentionTask& task, float* scratch));

}  // namespace elinvar
