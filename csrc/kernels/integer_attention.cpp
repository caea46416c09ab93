// Attention whose two products are exact int32 sums of int8s.
//
// Queries and keys go through the Hadamard transform (groups.h), and each has one scale. A value's scale
// moves into its weight, and a row's weights in an aligned chunk of 64 positions are rounded to 0..127
// together. The softmax runs over aligned segments in order, with a running peak.
//
// So every scale belongs to one token, or to one row and fixed positions. A position that a row cannot see
// gets the weight 0, and a segment of those changes nothing, so neighbouring rows have no effect.
#include "formats/weight_format.h"
#include "kernels/attention_heads.h"
#include "kernels/tiling.h"

namespace elinvar::ELINVAR_ISA {
namespace {

constexpr float kLog2E = 0x1.715476p0f;
constexpr int kLargestWeight = 127;  // AVX2's products of larger ones could saturate.
using KeyDot = LevelDot<255, 1>;
using ValueDot = LevelDot<kLargestWeight, 1>;

// 2^(x * factor), within 1e-4, which is far below the weights' rounding. It is 0 below 2^-60, and 1 at 0.
ELINVAR_INLINE Floats power_of_two(Floats x, float factor) {
  const Floats shifted = fused(x, splat(factor), splat(kRounder));
  const Floats negated_twos = kRounder - shifted;
  const Floats rest = fused(x, splat(factor), negated_twos);
  const Floats series = polynomial(rest, 1.0f, 0.6932829f, 0.2422110f, 0.0550089f);
  return negated_twos > 60.0f ? Floats{} : series * from_bits((bits_of(shifted) << 23) + 0x3f800000);
}

// Spreads outliers over each whole group of dimensions. Every dimension grows 8 times.
void rotate_head(float* head, int padded_dim) {
  int at = 0;
  for (; at + kGroup <= padded_dim; at += kGroup) {
    Group group;
    load_group(head, at, padded_dim, group);
    hadamard(group);
    store_group(head + at, group);
  }
  for (; at < padded_dim; at += kWidth) store(head + at, load(head + at) * 8.0f);
}

// Rounds a head to int8, plus `offset`. Its scale is NaN if an element is not finite.
InputScale round_head(const float* head, int padded_dim, uint32_t offset, int8_t* out) {
  Int8Range range;
  for (int at = 0; at < padded_dim; at += kWidth) range.include(load(head + at));
  const float scale = range.scale();
  Floats total = {};
  for (int at = 0; at < padded_dim; at += kWidth) {
    const Floats rounded = round_scaled(load(head + at), 1.0f / scale);
    store_low_bytes(out + at, bits_of(rounded) + offset);
    total += rounded - kRounder;
  }
  return {scale, scale == scale ? (KeyDot::kOffset - 128) * static_cast<int32_t>(add_lanes(total)) : 0};
}

// What a row carries from each segment to the next.
struct Running {
  float totals[kSumLanes];
  InputScale query;
  float peak;  // Of the scores so far.
};

// One row's work on one segment.
struct alignas(kCacheLine) RowState {
  float scores[kSegment];
  int8_t weights[kSegment];
  Running running;
  float weight_peaks[kSegment / kKeyChunk];  // What `kLargestWeight` stands for in each chunk.
  float decay;                               // Of the values that earlier segments have mixed.
};
static_assert(sizeof(RowState) <= 2 * kSegment * sizeof(float));

class IntegerAttention {
 public:
  IntegerAttention(const AttentionTask& task, const AttentionPart& part, float* scratch)
      : task_(task),
        part_(part),
        dim_(task.layout.padded_dim),
        rows_(task.tokens * task.heads),
        last_block_((task.position + task.tokens - 1) / kBlock),
        own_states_(reinterpret_cast<RowState*>(scratch)),
        mixed_(reinterpret_cast<float*>(own_states_ + rows_)),
        queries_(reinterpret_cast<int8_t*>(mixed_ + rows_ * dim_)) {}

  // Takes each segment through all phases, with one state for each row.
  void run_whole() {
    is_whole_ = true;
    for (int row = 0; row < rows_; ++row) prefetch_result(task_, row);
    for (int row = 0; row < rows_; ++row) begin(row);
    each_segment([&](int start, int stop) {
      score_segment(start, stop);
      for (int row = 0; row < rows_; ++row) weigh(row, start, stop);
      mix_segment(start, stop);
    });
    for (int row = 0; row < rows_; ++row) finish(row);
  }

  // Takes segments through one phase, with a state for each segment and row.
  void run_part() {
    if (part_.phase == Phase::score) return score_part();
    if (part_.phase == Phase::weigh) return weigh_part();
    __builtin_memset(mixed_, 0, rows_ * dim_ * sizeof(float));
    each_segment([&](int start, int stop) { mix_segment(start, stop); });
    for (int row = part_.rows.begin; row < part_.rows.end; ++row) finish(row);
  }

 private:
  // Calls `visit(start, stop)` with whole chunks, and with `states_` at that segment's.
  template <class Visit> ELINVAR_INLINE void each_segment(Visit visit) {
    const int first_segment = scored_positions(task_).begin / kSegment;
    for (int start = part_.positions.begin; start < part_.positions.end;) {
      const int stop = lesser(round_up(start + 1, kSegment), round_up(part_.positions.end, kKeyChunk));
      const size_t segment = start / kSegment - first_segment;
      states_ = is_whole_ ? own_states_ : reinterpret_cast<RowState*>(part_.shared) + segment * rows_;
      visit(start, stop);
      start = stop;
    }
  }

  void score_part() {
    for (int row = 0; row < rows_; ++row) begin(row);
    each_segment([&](int start, int stop) {
      for (int row = 0; row < rows_; ++row) states_[row].running = own_states_[row].running;
      score_segment(start, stop);
    });
  }

  void weigh_part() {
    for (int row = part_.rows.begin; row < part_.rows.end; ++row) {
      const RowState* before = nullptr;
      each_segment([&](int start, int stop) {
        if (before) states_[row].running = before->running;
        weigh(row, start, stop);
        before = &states_[row];
      });
    }
  }

  void score_segment(int start, int stop) {
    for (int chunk = start; chunk < stop; chunk += kKeyChunk) score(chunk);
  }

  void mix_segment(int start, int stop) {
    for (int row = part_.rows.begin; row < part_.rows.end; ++row) {
      const float decay = states_[row].decay;
      if (decay == 1.0f) continue;
      float* mixed = mixed_ + row * dim_;
      for (int d = part_.dims.begin; d < part_.dims.end; d += kWidth)
        store(mixed + d, load(mixed + d) * decay);
    }
    for (int chunk = start; chunk < stop; chunk += kKeyChunk) mix(chunk);
  }

  int end_seen(int row) const { return task_.position + row / task_.heads + 1; }
  int first_seen(int row) const { return greater(0, end_seen(row) - task_.window); }

  // The page of a position. Past the last one, any page serves.
  const uint8_t* page_at(int position) const {
    return page_of(task_, lesser(position / kBlock, last_block_));
  }

  // Turns a row's scores into powers of two.
  float exponent_factor(const RowState& state) const {
    return task_.cap > 0 ? kLog2E : state.running.query.scale * kLog2E;
  }

  void begin(int row) {
    RowState& state = own_states_[row];
    float* head = mixed_ + row * dim_;
    prepare_query(task_, row, head);
    rotate_head(head, dim_);
    state.running.query = round_head(head, dim_, 0, queries_ + row * dim_);
    state.running.query.scale *= 1.0f / kGroup;
    state.running.peak = -__FLT_MAX__;
    __builtin_memset(state.running.totals, 0, sizeof state.running.totals);
    __builtin_memset(head, 0, dim_ * sizeof(float));
  }

  // Lanes are positions. The scores lack the query's scale.
  // Meanwhile a whole task prefetches the chunk's values, and a part the next chunk's keys.
  __attribute__((noinline)) void score(int chunk) {
    const PageLayout& layout = task_.layout;
    const uint8_t* const pages[2] = {page_at(chunk), page_at(chunk + kBlock)};
    Prefetcher ahead[2] = {{pages[0] + layout.values_at, layout.bytes - layout.values_at},
                           {pages[1] + layout.values_at, layout.bytes - layout.values_at}};
    for (int half = 0; half < 2 && !is_whole_; ++half) {
      const uint8_t* next = page_at(chunk + kKeyChunk + half * kBlock);
      ahead[half] = {next, layout.part_bytes};
      Prefetcher(next + layout.scales_at, 1).advance<4>();
    }
    const size_t dim = dim_, scales_at = layout.scales_at;
    RowTiles<kIntTileRows>(rows_).each([&]<int Rows>(int row) ELINVAR_LAMBDA {
      constexpr int kVectors = tile_vectors(Rows, kLevelTileSums);
      RowState* const states = states_ + row;
      const int8_t* const queries = queries_ + row * dim;
      ELINVAR_NO_UNROLL
      for (int first = 0; first < kKeyChunk; first += kVectors * kWidth) {
        const auto page = [&](int v, size_t offset) ELINVAR_LAMBDA {
          const unsigned at = first + v * kWidth;
          return pages[at / kBlock] + offset + at % kBlock * 4;
        };
        KeyDot dots[Rows][kVectors];
        each_vector<Rows, kVectors>(
            [&](int r, int v) ELINVAR_LAMBDA { dots[r][v].total = splat(states[r].running.query.offset); });
        ELINVAR_NO_UNROLL
        for (size_t d = 0; d < dim; d += 4) {
          ahead[0].advance<2>();
          ahead[1].advance<2>();
          each_vector<Rows, kVectors>([&](int r, int v) ELINVAR_LAMBDA {
            dots[r][v].add(load<Words>(page(v, d * kBlock)), splat(load<uint32_t>(queries + r * dim + d)), 0);
          });
        }
        each_vector<Rows, kVectors>([&](int r, int v) ELINVAR_LAMBDA {
          float* scores = states[r].scores + chunk % kSegment + first + v * kWidth;
          store(scores, to_floats(dots[r][v].total) * load(page(v, scales_at)));
        });
      }
    });
  }

  // Turns one row's scores of a segment into rounded weights.
  __attribute__((noinline)) void weigh(int row, int start, int stop) {
    RowState& state = states_[row];
    float* const scores = state.scores + start % kSegment;
    const int count = stop - start;
    if (const float cap = task_.cap; cap > 0) {
      for (int at = 0; at < count; at += kWidth)
        store(scores + at, capped(load(scores + at) * state.running.query.scale, cap));
    }
    const int hidden = lesser(count, first_seen(row) - start);
    const int seen = greater(0, end_seen(row) - start);
    for (int at = 0; at < hidden; ++at) scores[at] = -kInfinity;
    for (int at = seen / kWidth * kWidth; at < count; at += kWidth)
      store(scores + at, load_until(scores, at, seen, -kInfinity));
    raise_peak(row, largest_of(scores, count));

    constexpr int kParts = kSumLanes / kWidth;
    const float peak = state.running.peak;
    const float factor = exponent_factor(state);
    Floats totals[kParts];
    __builtin_memcpy(totals, state.running.totals, sizeof totals);
    for (int chunk = start; chunk < stop; chunk += kKeyChunk) {
      float* const weights = state.scores + chunk % kSegment;
      Floats largest = splat(0x1p-100f);
      for (int half = 0; half < kKeyChunk; half += kBlock) {
        const float* scales =
            reinterpret_cast<const float*>(page_at(chunk + half) + task_.layout.scales_at) + kBlock;
        ELINVAR_UNROLL
        for (int at = 0; at < kBlock; at += kWidth) {
          const Floats weight = power_of_two(load(weights + half + at) - peak, factor);
          totals[at / kWidth % kParts] += weight;
          // The scale of a hidden position may be anything.
          const Floats scaled = weight > 0.0f ? weight * load(scales + at) : Floats{};
          store(weights + half + at, scaled);
          largest = larger(largest, scaled);
        }
      }
      state.weight_peaks[chunk % kSegment / kKeyChunk] = largest_lane(largest);
    }
    __builtin_memcpy(state.running.totals, totals, sizeof totals);

    for (int first = start % kSegment; first < start % kSegment + count; first += kKeyChunk) {
      const float inverse = kLargestWeight / state.weight_peaks[first / kKeyChunk];
      ELINVAR_UNROLL
      for (int at = 0; at < kKeyChunk; at += kWidth)
        store_low_bytes(state.weights + first + at,
                        bits_of(round_scaled(load(state.scores + first + at), inverse)));
    }
  }

  // Makes what has been summed so far relative to a new peak, if it is higher.
  ELINVAR_INLINE void raise_peak(int row, float peak) {
    RowState& state = states_[row];
    state.decay = 1.0f;
    if (!(peak > state.running.peak)) return;
    const Floats decay = power_of_two(splat(state.running.peak - peak), exponent_factor(state));
    state.running.peak = peak;
    for (int at = 0; at < kSumLanes; at += kWidth)
      store(state.running.totals + at, load(state.running.totals + at) * decay);
    state.decay = lane_of(decay, 0);
  }

  // Lanes are dimensions.
  // Meanwhile a whole task prefetches the keys of the next segment, and a part its dimensions of later
  // values.
  __attribute__((noinline)) void mix(int chunk) {
    const PageLayout& layout = task_.layout;
    const uint8_t* const values[2] = {page_at(chunk) + layout.values_at,
                                      page_at(chunk + kBlock) + layout.values_at};
    Prefetcher ahead[2] = {{page_at(chunk + kSegment), layout.part_bytes},
                           {page_at(chunk + kSegment + kBlock), layout.part_bytes}};
    const Range dims = part_.dims;
    for (int half = 0; half < 2 && !is_whole_; ++half) {
      ahead[half] = {};
      const uint8_t* later = page_at(chunk + 2 * kKeyChunk + half * kBlock) + layout.values_at;
      prefetch_columns(later + 4 * dims.begin, 4 * (dims.end - dims.begin), 4 * dim_, kBlock / 4);
    }
    RowTiles<kIntTileRows>(part_.rows.end - part_.rows.begin).each([&]<int Rows>(int index) ELINVAR_LAMBDA {
      constexpr int kVectors = tile_vectors(Rows, kLevelTileSums);
      const int row = part_.rows.begin + index;
      int d = dims.begin;
      for (; d + kVectors * kWidth <= dims.end; d += kVectors * kWidth)
        mix_tile<Rows, kVectors>(row, chunk % kSegment, values, d, ahead);
      for (; d < dims.end; d += kWidth) mix_tile<Rows, 1>(row, chunk % kSegment, values, d, ahead);
    });
  }

  template <int Rows, int Vectors>
  ELINVAR_INLINE void mix_tile(int row, int first, const uint8_t* const (&values)[2], int d,
                               Prefetcher (&ahead)[2]) const {
    const RowState* const states = states_ + row;
    const size_t dim = dim_;
    ValueDot dots[Rows][Vectors];
    each_vector<Rows, Vectors>([&](int r, int v) ELINVAR_LAMBDA { dots[r][v].total = Ints{}; });
    ELINVAR_NO_UNROLL
    for (unsigned at = 0; at < kKeyChunk; at += 4) {
      ahead[0].advance<2>();
      ahead[1].advance<2>();
      const uint8_t* quads = values[at / kBlock] + at % kBlock * dim + 4 * d;
      each_vector<Rows, Vectors>([&](int r, int v) ELINVAR_LAMBDA {
        const Words weights = splat(load<uint32_t>(states[r].weights + first + at));
        dots[r][v].add(weights, load<Words>(quads + v * sizeof(Words)), 0);
      });
    }
    float* const mixed = mixed_ + row * dim + d;
    each_vector<Rows, Vectors>([&](int r, int v) ELINVAR_LAMBDA {
      float* sum = mixed + r * dim + v * kWidth;
      store(sum,
            fused(to_floats(dots[r][v].total), splat(states[r].weight_peaks[first / kKeyChunk]), load(sum)));
    });
  }

  void finish(int row) {
    const RowState& state = states_[row];
    float total = sum_row(
        kSumLanes, [&](Floats sum, int at) ELINVAR_LAMBDA { return sum + load(state.running.totals + at); });
    if (task_.sinks) {
      const float exponent =
          task_.sinks[row % task_.heads] * kLog2E - state.running.peak * exponent_factor(state);
      total += lane_of(power_of_two(splat(lesser(exponent, 100.0f)), 1.0f), 0);
    }
    // A hidden chunk turns -0 into 0, so every row does.
    float* mixed = mixed_ + row * dim_;
    for (int d = 0; d < dim_; d += kWidth) store(mixed + d, load(mixed + d) + 0.0f);
    finish_row(task_, row, part_.dims, mixed, total * kLargestWeight);
  }

  const AttentionTask task_;
  const AttentionPart part_;
  bool is_whole_ = false;
  const int dim_, rows_, last_block_;
  RowState* states_ = nullptr;  // [rows], of the present segment.
  RowState* const own_states_;  // [rows]
  float* const mixed_;          // [rows][dim_]
  int8_t* const queries_;       // [rows][dim_]
};

}  // namespace

void store_integer_kv(const AttentionTask& task, float* scratch, uint8_t* faults) {
  const int dim = task.layout.padded_dim;
  float* head = scratch;
  int8_t* rounded = reinterpret_cast<int8_t*>(scratch + dim);
  for (int token = 0; token < task.tokens; ++token) {
    const int block = (task.position + token) / kBlock;
    const int slot = (task.position + token) % kBlock;
    uint8_t* keys = page_of(task, block);
    uint8_t* values = keys + task.layout.values_at + slot / 4 * 4 * dim + slot % 4;

    prepare_head(task, token, task.keys + token * task.qkv_stride, task.key_weight, 1.0f, head);
    rotate_head(head, dim);
    const float key_scale = round_head(head, dim, 128, rounded).scale;
    for (int d = 0; d < dim; d += 4) store(keys + d * kBlock + 4 * slot, load<uint32_t>(rounded + d));

    prepare_value(task, token, head);
    const float value_scale = round_head(head, dim, 0, rounded).scale;
    for (int d = 0; d < dim; ++d) values[4 * d] = rounded[d];

    // Rounding the weights would swallow a value's fault, so the key carries it.
    key_scales(task, block)[slot] = key_scale + poison(value_scale);
    value_scales(task, block)[slot] = value_scale;
    if (poison(key_scale + value_scale) != 0.0f) __atomic_store_n(faults + token, 1, __ATOMIC_RELAXED);
  }
}

void attend_with_integers(const AttentionTask& task, float* scratch) {
  IntegerAttention(task, whole_of(task, nullptr), scratch).run_whole();
}

void attend_with_integers_in_part(const AttentionTask& task, const AttentionPart& part, float* scratch) {
  IntegerAttention(task, part, scratch).run_part();
}

}  // namespace elinvar::ELINVAR_ISA
