// A lane holds one value dimension, and sums run over the keys in order. Value dimensions do not meet,
// so a tile of them stays in the L1 cache through a chunk of tokens.
#include "kernels/recurrence.h"

#include "kernels/math.h"

namespace elinvar::ELINVAR_ISA {
namespace {

// A tile has two vectors or more. Their four sums keep two FMA units busy, and more would not fit L1.
constexpr int kTileStrips = kWidth == kStrip ? 2 : 1;
constexpr float kNormEpsilon = 1e-6f;

struct Token {
  const float *query, *key;
  float decay, gain;
};

struct Chunk {
  Token tokens[kRecurrenceChunk];
  int first, count;
};

// Where vector `i` of a tile has its entry for a key.
ELINVAR_INLINE size_t place(int i, int key, int keys) {
  const int value = i * kWidth;
  return (static_cast<size_t>(value / kStrip) * keys + key) * kStrip + value % kStrip;
}

// The product is rounded and not the decayed entry, which could be a slow subnormal.
ELINVAR_INLINE Floats updated(Floats entry, Floats decay, Floats key, Floats change) {
  return fused(entry, decay, key * change);
}

void normalize(const float* x, int width, float scale, float* out) {
  const float squares = sum_row(width, [&](Floats sum, int at) ELINVAR_LAMBDA {
    const Floats part = load_until(x, at, width, 0.0f);
    return fused(part, part, sum);
  });
  const float factor = scale / __builtin_sqrtf(squares + kNormEpsilon) + poison(squares);
  for (int at = 0; at < width; at += kWidth) store(out + at, load(x + at) * factor);
}

// A lane holds one token here.
void prepare_gates(const HeadTask& task, Chunk& chunk) {
  float steps[kRecurrenceChunk] = {}, gains[kRecurrenceChunk] = {}, decays[kRecurrenceChunk];
  for (int i = 0; i < chunk.count; ++i) {
    const size_t at = (chunk.first + i) * task.gate_stride;
    steps[i] = task.steps[at];
    if (task.strengths) gains[i] = task.strengths[at];
  }
  for (int at = 0; at < chunk.count; at += kWidth) {
    Floats step = softplus(load(steps + at) + task.step_bias);
    if (task.rule == Recurrence::delta_rule) {
      store(gains + at, times_sigmoid(splat(1.0f), load(gains + at)));
    } else {
      step = step < task.min_step ? splat(task.min_step) : step;
      step = step > task.max_step ? splat(task.max_step) : step;
      store(gains + at, step);
    }
    store(decays + at, exp_of_negative(step * task.rate));
  }
  for (int i = 0; i < chunk.count; ++i) {
    chunk.tokens[i].decay = decays[i];
    chunk.tokens[i].gain = gains[i];
  }
}

void prepare_keys(const HeadTask& task, Chunk& chunk, float* scratch) {
  const int keys = task.shape.key_dim;
  const size_t padded = state_layout(task.shape).padded_keys;
  for (int i = 0; i < chunk.count; ++i) {
    Token& token = chunk.tokens[i];
    token.query = task.queries + (chunk.first + i) * task.stride;
    token.key = task.keys + (chunk.first + i) * task.stride;
    if (task.rule != Recurrence::delta_rule) continue;
    float* query = scratch + 2 * i * padded;
    float* key = query + padded;
    normalize(token.query, keys, 1.0f / __builtin_sqrtf(keys), query);
    normalize(token.key, keys, 1.0f, key);
    token.query = query;
    token.key = key;
  }
}

// What a pass over a tile does for the pass that follows.
enum class Ahead { nothing, recall_next_key, fetch_next_tile };

// One pass over a tile: updates it, and reads it with the query.
template <int Vectors, Ahead Next>
ELINVAR_INLINE void sweep(const Token& token, const float* next_key, int keys, const float* from, float* to,
                          const Floats (&change)[Vectors], Floats (&read)[Vectors],
                          Floats (&recalled)[Vectors]) {
  constexpr bool kRecalls = Next == Ahead::recall_next_key;
  const float* const next_tile = from + Vectors * kWidth * keys;
  const Floats decay = splat(token.decay);
  const float* const token_key = token.key;
  const float* const token_query = token.query;
  for (int key = 0; key < keys; ++key) {
    const Floats own = splat(token_key[key]);
    const Floats query = splat(token_query[key]);
    const Floats next = kRecalls ? splat(next_key[key]) : Floats{};
    ELINVAR_UNROLL
    for (int i = 0; i < Vectors; ++i) {
      const Floats entry = updated(load(from + place(i, key, keys)), decay, own, change[i]);
      store(to + place(i, key, keys), entry);
      read[i] = fused(entry, query, read[i]);
      if (kRecalls) recalled[i] = fused(entry, next, recalled[i]);
      if (Next == Ahead::fetch_next_tile && i * kWidth % kStrip == 0)
        __builtin_prefetch(next_tile + place(i, key, keys));
    }
  }
}

// `from` and `to` point to the tile, which begins at `first_value`. `changes` points into the log.
template <int Strips, Recurrence Rule>
void advance_tile(const HeadTask& task, const Chunk& chunk, int first_value, const float* from, float* to,
                  float* changes) {
  constexpr int kVectors = Strips * kStrip / kWidth;
  constexpr bool kIsDelta = Rule == Recurrence::delta_rule;
  const int keys = task.shape.key_dim;
  const int width = task.shape.value_dim;

  Floats recalled[kVectors] = {};  // What the matrix has for the token's key.
  if constexpr (kIsDelta) {
    for (int key = 0; key < keys; ++key) {
      const Floats own = splat(chunk.tokens[0].key[key]);
      ELINVAR_UNROLL
      for (int i = 0; i < kVectors; ++i)
        recalled[i] = fused(load(from + place(i, key, keys)), own, recalled[i]);
    }
  }

  for (int index = 0; index < chunk.count; ++index) {
    const Token& token = chunk.tokens[index];
    const int row = chunk.first + index;
    Floats values[kVectors], change[kVectors], read[kVectors] = {};
    ELINVAR_UNROLL
    for (int i = 0; i < kVectors; ++i) {
      const int at = first_value + i * kWidth;
      values[i] = load_until(task.values + row * task.stride, at, width, 0.0f);
      change[i] = (kIsDelta ? fused(recalled[i], splat(-token.decay), values[i]) : values[i]) * token.gain;
      recalled[i] = Floats{};
      if (changes) store(changes + index * state_layout(task.shape).update + at, change[i]);
    }
    if (index + 1 < chunk.count) {
      constexpr Ahead kNext = kIsDelta ? Ahead::recall_next_key : Ahead::nothing;
      sweep<kVectors, kNext>(token, chunk.tokens[index + 1].key, keys, from, to, change, read, recalled);
    } else {
      sweep<kVectors, Ahead::fetch_next_tile>(token, nullptr, keys, from, to, change, read, recalled);
    }
    from = to;

    Floats fault = {};
    ELINVAR_UNROLL
    for (int i = 0; i < kVectors; ++i) {
      const Floats result = kIsDelta ? read[i] : fused(values[i], splat(task.skip), read[i]);
      store_until(task.out + row * task.out_stride, first_value + i * kWidth, width, result);
      fault += poison(result);
    }
    if (add_lanes(fault) != 0) __atomic_store_n(task.faults + row, 1, __ATOMIC_RELAXED);
  }
}

template <Recurrence Rule>
void advance_chunk(const HeadTask& task, const Chunk& chunk, const float* from, float* to, float* changes) {
  for (int value = task.first_value; value < task.end_value; value += kTileStrips * kStrip) {
    const size_t at = static_cast<size_t>(value) * task.shape.key_dim;
    if (value + kTileStrips * kStrip <= task.end_value) {
      advance_tile<kTileStrips, Rule>(task, chunk, value, from + at, to + at, changes);
    } else {
      advance_tile<1, Rule>(task, chunk, value, from + at, to + at, changes);
    }
  }
}

}  // namespace

void advance_head(const HeadTask& task, int first, int last, const float* from, float* to, float* log,
                  float* scratch) {
  const StateLayout layout = state_layout(task.shape);
  for (int start = first; start < last; start += kRecurrenceChunk) {
    Chunk chunk;
    chunk.first = start;
    chunk.count = lesser(kRecurrenceChunk, last - start);
    prepare_gates(task, chunk);
    prepare_keys(task, chunk, scratch);

    float* changes = nullptr;
    if (log) {
      float* updates = log + (start - first) * layout.update;
      changes = updates + layout.change_at;
      for (int i = 0; i < chunk.count; ++i) {
        float* update = updates + i * layout.update;
        update[0] = chunk.tokens[i].decay;
        __builtin_memcpy(update + layout.key_at, chunk.tokens[i].key, task.shape.key_dim * sizeof(float));
      }
    }
    if (task.rule == Recurrence::delta_rule) {
      advance_chunk<Recurrence::delta_rule>(task, chunk, from, to, changes);
    } else {
      advance_chunk<Recurrence::selective_scan>(task, chunk, from, to, changes);
    }
    from = to;
  }
}

void replay_head(const HeadTask& task, const float* log, int count, const float* from, float* to) {
  constexpr int kVectors = kStrip / kWidth;
  const StateShape shape = task.shape;
  const StateLayout layout = state_layout(shape);
  for (size_t value = task.first_value, end = task.end_value; value < end; value += kStrip) {
    const float* source = from + value * shape.key_dim;
    float* target = to + value * shape.key_dim;
    for (int row = 0; row < count; ++row) {
      const float* update = log + row * layout.update;
      const Floats decay = splat(update[0]);
      Floats change[kVectors];
      for (int i = 0; i < kVectors; ++i) change[i] = load(update + layout.change_at + value + i * kWidth);
      for (int key = 0; key < shape.key_dim; ++key) {
        const Floats own = splat(update[layout.key_at + key]);
        ELINVAR_UNROLL
        for (int i = 0; i < kVectors; ++i) {
          const size_t at = place(i, key, shape.key_dim);
          store(target + at, updated(load(source + at), decay, own, change[i]));
        }
      }
      source = target;
    }
  }
}

}  // namespace elinvar::ELINVAR_ISA
