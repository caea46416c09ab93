// What float and integer attention do alike: to a head before it is rounded, and to a row's result.
// A row is one query head of one token.
#pragma once

#include "kernels/attention.h"
#include "kernels/groups.h"
#include "kernels/rotation.h"
#include "kernels/rows.h"

namespace elinvar::ELINVAR_ISA {

ELINVAR_INLINE uint8_t* page_of(const AttentionTask& task, int block) {
  return task.pages + task.table[block] * task.block_bytes;
}

ELINVAR_INLINE float* key_scales(const AttentionTask& task, int block) {
  return reinterpret_cast<float*>(page_of(task, block) + task.layout.scales_at);
}

ELINVAR_INLINE float* value_scales(const AttentionTask& task, int block) {
  return key_scales(task, block) + kBlock;
}

// Normalizes a query or key if it has a weight, then rotates it. Padding is zeroed.
inline void prepare_head(const AttentionTask& task, int token, const float* x, const float* weight,
                         float scale, float* out) {
  const PageLayout& layout = task.layout;
  if (weight) {
    rms_norm(x, weight, layout.head_dim, task.epsilon, out);
    x = out;
  }
  rotate_head(x, task.angles + token * task.angle_stride, task.rotated, layout.head_dim, scale, out);
  for (int i = layout.head_dim; i < layout.padded_dim; ++i) out[i] = 0.0f;
}

// A row's result is far from the next row's.
ELINVAR_INLINE void prefetch_result(const AttentionTask& task, int row) {
  const float* result =
      task.out + row / task.heads * task.out_stride + row % task.heads * task.layout.value_dim;
  for (int d = 0; d < task.layout.value_dim; d += kLineFloats) __builtin_prefetch(result + d, 1, 2);
}

inline void prepare_query(const AttentionTask& task, int row, float* out) {
  const int token = row / task.heads;
  float scale = task.scale;
  if (task.position_beta != 0) {
    const float periods = (task.position + token) / task.position_period;
    scale *= 1.0f + task.position_beta * lane_of(logarithm(splat(1.0f + periods)), 0);
  }
  const float* query = task.queries + token * task.qkv_stride + row % task.heads * task.query_stride;
  prepare_head(task, token, query, task.query_weight, scale, out);
}

inline void prepare_value(const AttentionTask& task, int token, float* out) {
  const PageLayout& layout = task.layout;
  const float* value = task.values + token * task.qkv_stride;
  if (task.value_weight) {
    rms_norm(value, task.value_weight, layout.head_dim, task.epsilon, out);
  } else {
    __builtin_memcpy(out, value, layout.head_dim * sizeof(float));
  }
  for (int d = layout.head_dim; d < layout.padded_dim; ++d) out[d] = 0.0f;
}

// The largest of whole chunks of scores, NaNs aside.
ELINVAR_INLINE float largest_of(const float* scores, int count) {
  constexpr int kChains = kKeyChunk / kSumLanes;
  Floats peaks[kChains];
  for (Floats& peak : peaks) peak = splat(-kInfinity);
  for (int at = 0; at < count; at += kChains * kWidth) {
    for (int i = 0; i < kChains; ++i) peaks[i] = larger(peaks[i], load(scores + at + i * kWidth));
  }
  return largest_lane(larger(larger(peaks[0], peaks[1]), larger(peaks[2], peaks[3])));
}

// Asks for `bytes` from each of `count` places, `stride` apart: some dimensions of a block's values.
ELINVAR_INLINE void prefetch_columns(const void* first, size_t bytes, size_t stride, int count) {
  for (int index = 0; index < count; ++index) {
    for (size_t at = 0; at < bytes; at += kCacheLine)
      __builtin_prefetch(static_cast<const uint8_t*>(first) + index * stride + at, 0, 2);
  }
}

// Divides these of a row's mixed values by its total, gates them, and writes them out.
inline void finish_row(const AttentionTask& task, int row, Range dims, float* mixed, float total) {
  const int token = row / task.heads;
  const int head = row % task.heads;
  const int value_dim = task.layout.value_dim;
  const int end = lesser(dims.end, value_dim);
  for (int d = dims.begin; d < end; d += kWidth) store(mixed + d, load(mixed + d) / total);
  if (task.gates) {
    const float* gates = task.gates + token * task.qkv_stride + head * task.gate_stride;
    for (int d = dims.begin; d < end; d += kWidth)
      store(mixed + d,
            times_sigmoid(load(mixed + d), task.gate_stride == 1 ? splat(*gates) : load(gates + d)));
  }
  float* out = task.out + token * task.out_stride + head * value_dim;
  __builtin_memcpy(out + dims.begin, mixed + dims.begin, (end - dims.begin) * sizeof(float));
}

}  // namespace elinvar::ELINVAR_ISA
