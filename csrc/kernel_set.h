// The arithmetic, as a table of single-threaded functions. Each instruction set fills one table
// from the same source, and all tables give the same bits. Callers have checked every size.
#pragma once

#include "formats.h"

namespace elinvar {

// Rows that pass over a tile of weights together. Their 24 KiB of sums stay in the L1 cache.
constexpr int kRowBlock = 96;

// `gelu` is the tanh form.
enum class Activation { none, silu, gelu };

// One panel of a linear layer, for at most `kRowBlock` rows.
struct PanelTask {
  MatrixView matrix;
  PackedRows input;
  int panel, first_row, rows;
  bool gated;             // The panel holds 32 gates, then the 32 values that they gate.
  Activation activation;  // Of the gates, or else of every output.
  const int* out_rows;    // Optional: where each input row's results go.
  const float* bias;      // Optional, in the matrix's order.
  const float* residual;  // Optional, laid out as `out`.
  float* out;
  size_t stride;
};

// Consecutive tokens of one sequence, for query heads that share a KV head.
struct AttentionTask {
  PageLayout layout;
  uint8_t* pages;  // This head's page in block 0.
  size_t block_bytes;
  const int32_t* blocks;
  int position, tokens, heads;
  const float *queries, *keys, *values;  // Of the first token, before rotation.
  size_t qkv_stride;
  const float* angles;  // A token's cosines, then its sines.
  size_t angle_stride;
  int rotated;                             // Leading dimensions of a head that the angles turn.
  const float *query_weight, *key_weight;  // Optional: each head is normalized before it is turned.
  float epsilon;
  float scale, cap;  // A cap of 0 is none.
  int window;        // The most positions that a token sees, itself included.
  float* out;
  size_t out_stride;
};

// Keys are scored two blocks at a time, which fills the widest tile.
constexpr int kKeyChunk = 2 * kBlock;

// One line of slack keeps the rows of a tile out of each other's cache sets.
static constexpr size_t score_stride(int context) { return round_up(context, kKeyChunk) + kSumLanes; }

static constexpr size_t attention_scratch_floats(const AttentionTask& task) {
  const size_t row = score_stride(task.position + task.tokens) + 2 * task.layout.padded_dim + 1;
  return row * task.tokens * task.heads + 2 * task.layout.padded_dim;
}

struct NoiseKey {
  uint32_t first, second;
};

// Float rows are readable and writable up to the next multiple of 64.
struct KernelSet {
  const char* name;

  // The root mean square of each input in one group, over `count` rows.
  void (*measure_inputs)(const SourceRows& source, int count, int group, float* scales);
  // Packs the first 64 source rows. The matrix's input scales must be in place.
  void (*pack_panel)(const SourceRows& source, const MatrixView& matrix, uint8_t* panel);
  void (*read_row)(const MatrixView& matrix, int row, float* out);
  void (*pack_input)(const float* x, const MatrixView& matrix, const PackedRows& packed, int row);
  void (*multiply_panel)(const PanelTask& task);

  void (*rms_norm)(const float* x, const float* gain, int width, float epsilon, float* out);
  void (*subtract_mean)(const float* x, int width, float* out);
  // out = x * scale + addend, which is optional.
  void (*scale_and_add)(const float* x, float scale, const float* addend, int width, float* out);
  void (*soft_cap)(const float* x, float cap, int width, float* out);

  // Sets `faults[token]` when that token's key or value is not finite as stored.
  void (*store_kv)(const AttentionTask& task, float* scratch, uint8_t* faults);
  void (*attend)(const AttentionTask& task, float* scratch);

  // The largest value, or NaN if one is NaN or +inf, or is -inf while `masks_allowed` is false.
  float (*checked_max)(const float* x, int count, bool masks_allowed);
  int (*find_first)(const float* x, int count, float value);
  // log(sum(exp(x - peak)))
  float (*log_sum_exp)(const float* x, int count, float peak);
  // x = (x - peak) / temperature, and weights = exp(x) if they are wanted.
  void (*temper)(float* x, int count, float peak, float temperature, float* weights);
  void (*add_gumbel_noise)(const float* x, int count, NoiseKey key, float* out);
};

}  // namespace elinvar
