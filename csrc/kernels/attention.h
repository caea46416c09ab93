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

// A task that is too long for one thread runs in three phases, each divided so that no sum is: a score sums
// over dimensions, a softmax over its row, and a mixed value over positions. So the bits are the whole
// task's.
enum class Phase { score, weigh, mix };

// A row is one query head of one token.
struct AttentionPart {
  Phase phase;
  Range positions;  // Those to score, cut only between segments.
  Range rows;       // Those to weigh or mix.
  Range dims;       // Those to mix, in whole multiples of kSumLanes.
  float* shared;    // What the parts of a task hand on. It is aligned to a cache line.
};

// The positions from which a task's rows see any, in whole chunks.
static constexpr Range scored_positions(const AttentionTask& task) {
  return {greater(0, task.position + 1 - task.window) / kKeyChunk * kKeyChunk, task.position + task.tokens};
}

// A part whose ranges cover the task, in its first phase.
static constexpr AttentionPart whole_of(const AttentionTask& task, float* shared) {
  const Range dims{0, round_up(task.layout.value_dim, kSumLanes)};
  return {Phase::score, scored_positions(task), {0, task.tokens * task.heads}, dims, shared};
}

// Each row's scores, and then each row's total.
static constexpr size_t attention_shared_floats(const AttentionTask& task) {
  const size_t rows = task.tokens * task.heads;
  return rows * score_stride(task.position + task.tokens) + round_up<size_t>(rows, kSumLanes);
}

// A thread's own memory, for a part of a task.
static constexpr size_t attention_part_floats(const AttentionTask& task) {
  return static_cast<size_t>(2 * task.tokens * task.heads + kKeyChunk + 3) * task.layout.padded_dim;
}

static constexpr size_t attention_scratch_floats(const AttentionTask& task) {
  return attention_shared_floats(task) + attention_part_floats(task);
}

// Sets `faults[token]` when that token's key or value is not finite as stored.
ELINVAR_KERNEL(store_kv, void(const AttentionTask& task, float* scratch, uint8_t* faults));

ELINVAR_KERNEL(attend, void(const AttentionTask& task, float* scratch));

ELINVAR_KERNEL(attend_in_part, void(const AttentionTask& task, const AttentionPart& part, float* scratch));

// Integer attention (integer_attention.cpp) keeps the scores of only this many positions at a time. They are
// aligned, and the size is part of the arithmetic.
constexpr int kSegment = 4 * kKeyChunk;

static constexpr size_t integer_attention_scratch_floats(const AttentionTask& task) {
  const size_t row = 2 * kSegment + 2 * task.layout.padded_dim;
  return row * task.tokens * task.heads + 2 * task.layout.padded_dim;
}

// In parts, it keeps the scores of every segment.
static constexpr size_t integer_attention_shared_floats(const AttentionTask& task) {
  const Range positions = scored_positions(task);
  const size_t segments = ceil_div(positions.end, kSegment) - positions.begin / kSegment;
  return segments * task.tokens * task.heads * 2 * kSegment;
}

ELINVAR_DOT_KERNEL(store_integer_kv, void(const AttentionTask& task, float* scratch, uint8_t* faults));

ELINVAR_DOT_KERNEL(attend_with_integers, void(const AttentionTask& task, float* scratch));

ELINVAR_DOT_KERNEL(attend_with_integers_in_part,
                   void(const AttentionTask& task, const AttentionPart& part, float* scratch));

}  // namespace elinvar
