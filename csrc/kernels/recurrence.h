// One head of the gated delta rule or of Mamba-2. For each token, both decay a matrix, add the outer
// product of a key and a change, and read the matrix with a query. They differ in the change.
#pragma once

#include "formats/state_block.h"
#include "isa/dispatch.h"

namespace elinvar {

enum class Recurrence { delta_rule, selective_scan };

// Pointers are to the head's columns in the first row of a span.
struct HeadTask {
  Recurrence rule;
  StateShape shape;
  int first_value, end_value;  // The value dimensions to run, in whole strips.
  const float *queries, *keys, *values;
  size_t stride;
  const float *steps, *strengths;  // Only the delta rule has strengths.
  size_t gate_stride;
  float* out;
  size_t out_stride;
  uint8_t* faults;
  float rate, step_bias;
  float skip, min_step, max_step;  // Mamba-2's.
};

// Tokens whose keys and queries are prepared at once. With 128 keys they take half of a 32 KiB L1
// cache, and a tile of the matrix takes the other half.
constexpr int kRecurrenceChunk = 16;

static constexpr size_t recurrence_scratch_floats(const StateShape& shape) {
  return 2 * kRecurrenceChunk * state_layout(shape).padded_keys;
}

// Runs the rows from `first` to `last` on the matrix `from`, and leaves the result in `to`, which may be
// the same. `log`, if given, gets each row's update.
ELINVAR_KERNEL(advance_head, void(const HeadTask& task, int first, int last, const float* from, float* to,
                                  float* log, float* scratch));

// Applies the first `count` updates of a log, at least one, with the bits that `advance_head` gave.
ELINVAR_KERNEL(replay_head,
               void(const HeadTask& task, const float* log, int count, const float* from, float* to));

}  // namespace elinvar
