// Lanes are queries, throughout. So the softmax needs no work across lanes, a short text pads only its
// queries, and every sum runs over dimensions or keys in order.
#include "kernels/encoder_attention.h"

#include "kernels/math.h"
#include "kernels/rotation.h"
#include "kernels/rows.h"
#include "kernels/tiling.h"

namespace elinvar::ELINVAR_ISA {
namespace {

// A tile is three vectors of queries, by so many keys or dimensions.
constexpr int kTileVectors = 3;
constexpr int kTileRows = kFloatTileSums / kTileVectors;
static_assert(kSumLanes % kTileRows == 0 && kEncoderQueries % (kTileVectors * kWidth) == 0);

// Below every score, and finite, so that a query may meet keys of which it sees none.
constexpr float kNoPeak = -0x1p127f;

class EncoderAttention {
 public:
  EncoderAttention(const EncoderTask& task, float* scratch)
      : task_(task),
        dim_(round_up(task.head_dim, kSumLanes)),
        lanes_(round_up(task.query_count, kWidth)),
        queries_(scratch),
        mixed_(queries_ + dim_ * kEncoderQueries),
        scores_(mixed_ + dim_ * kEncoderQueries),
        peaks_(scores_ + kEncoderKeys * kEncoderQueries),
        totals_(peaks_ + kEncoderQueries),
        decays_(totals_ + kEncoderQueries),
        keys_(decays_ + kEncoderQueries),
        values_(keys_ + kEncoderKeys * dim_) {}

  void run() {
    const int begin = greater(0, task_.first_query - task_.reach);
    const int end = lesser(task_.length, task_.first_query + task_.query_count + task_.reach);
    prefetch(task_.queries, task_.first_query, task_.query_count);
    prefetch_keys(begin, end);
    gather_queries();
    for (int first = begin; first < end; first += kEncoderKeys) {
      const int count = lesser(kEncoderKeys, end - first);
      gather_keys_and_values(first, count);
      prefetch_keys(first + count, end);
      for (int lane = 0; lane < lanes_; lane += kTileVectors * kWidth) {
        with_rows<kTileVectors>((lanes_ - lane) / kWidth, [&]<int Vectors>() ELINVAR_LAMBDA {
          score<Vectors>(lane, count);
          adjust<Vectors>(lane, first, count);
          weigh<Vectors>(lane, count, first == begin);
          mix<Vectors>(lane, count, first == begin);
        });
      }
    }
    write_results();
  }

 private:
  // A head is a few lines of each row, which no hardware prefetcher foresees.
  ELINVAR_INLINE void prefetch(const float* heads, int first, int count) const {
    for (int token = first; token < first + count; ++token) {
      for (int d = 0; d < dim_; d += kLineFloats)
        __builtin_prefetch(heads + token * task_.qkv_stride + d, 0, 2);
    }
  }

  ELINVAR_INLINE void prefetch_keys(int first, int end) const {
    prefetch(task_.keys, first, lesser(kEncoderKeys, end - first));
    prefetch(task_.values, first, lesser(kEncoderKeys, end - first));
  }

  // Past `head_dim`, up to `dim_`, it leaves any values.
  ELINVAR_INLINE void prepare(const float* heads, int token, const float* weight, float scale,
                              float* out) const {
    const float* x = heads + token * task_.qkv_stride;
    if (weight) {
      rms_norm(x, weight, task_.head_dim, task_.epsilon, out);
      x = out;
    }
    if (task_.rotated) {
      rotate_head(x, task_.angles + token * task_.angle_stride, task_.rotated, task_.head_dim, scale, out);
    } else {
      for (int d = 0; d < dim_; d += kWidth) store(out + d, load(x + d) * scale);
    }
  }

  void gather_queries() {
    float* const rows = mixed_;  // [query][dim_], until the first values are mixed.
    for (int query = 0; query < task_.query_count; ++query)
      prepare(task_.queries, task_.first_query + query, task_.query_weight, task_.scale, rows + query * dim_);
    __builtin_memset(rows + task_.query_count * dim_, 0, (lanes_ - task_.query_count) * dim_ * sizeof(float));
    for (int lane = 0; lane < lanes_; lane += kWidth) {
      for (int d = 0; d < dim_; d += kWidth) {
        Floats square[kWidth];
        ELINVAR_UNROLL
        for (int i = 0; i < kWidth; ++i) square[i] = load(rows + (lane + i) * dim_ + d);
        transpose(square);
        ELINVAR_UNROLL
        for (int i = 0; i < kWidth; ++i) store(queries_ + (d + i) * kEncoderQueries + lane, square[i]);
      }
    }
  }

  // They are copied since, at the stride of whole rows, they would compete for a few sets of the cache.
  void gather_keys_and_values(int first, int count) {
    for (int key = 0; key < count; ++key) {
      prepare(task_.keys, first + key, task_.key_weight, 1.0f, keys_ + key * dim_);
      const float* value = task_.values + (first + key) * task_.qkv_stride;
      for (int d = 0; d < dim_; d += kWidth)
        store(values_ + key * dim_ + d, load_until(value, d, task_.head_dim, 0.0f));
    }
    __builtin_memset(keys_ + count * dim_, 0, (round_up(count, kTileRows) - count) * dim_ * sizeof(float));
  }

  template <int Vectors> __attribute__((noinline)) void score(int lane, int count) const {
    const float* const queries = queries_ + lane;
    const size_t dim = dim_;
    const int head_dim = task_.head_dim;
    for (int key = 0; key < count; key += kTileRows) {
      const float* keys = keys_ + key * dim;
      float* scores = scores_ + key * kEncoderQueries + lane;
      Floats sums[kTileRows][Vectors] = {};
      ELINVAR_NO_UNROLL
      for (int d = 0; d < head_dim; ++d) {
        add_outer_product(sums, keys + d, dim, [&](int v) ELINVAR_LAMBDA {
          return load(queries + d * kEncoderQueries + v * kWidth);
        });
      }
      each_vector<kTileRows, Vectors>(
          [&](int r, int v) ELINVAR_LAMBDA { store(scores + r * kEncoderQueries + v * kWidth, sums[r][v]); });
    }
  }

  // Adds the bias of each distance, and hides the keys that are out of reach.
  template <int Vectors> __attribute__((noinline)) void adjust(int lane, int first_key, int count) const {
    const int reach = task_.reach;
    const float* const bias = task_.bias;
    const bool has_window = reach < task_.length - 1;
    if (!bias && !has_window) return;
    const int bias_reach = task_.bias_reach;
    const int first_distance = task_.first_query + lane - first_key;
    float* const scores = scores_ + lane;
    for (int key = 0; key < count; ++key) {
      ELINVAR_UNROLL
      for (int v = 0; v < Vectors; ++v) {
        float* const at = scores + key * kEncoderQueries + v * kWidth;
        const int distance = first_distance - key + v * kWidth;
        Floats x = load(at);
        if (bias) x += load(bias + greater(-bias_reach - kWidth, lesser(distance, bias_reach)));
        if (has_window) {
          const Ints distances = lane_indices(distance);
          x = (distances < 0 ? -distances : distances) > reach ? splat(-kInfinity) : x;
        }
        store(at, x);
      }
    }
  }

  // Turns scores into weights, against the highest score so far. Earlier sums decay when that rises.
  template <int Vectors> __attribute__((noinline)) void weigh(int lane, int count, bool is_first) const {
    float* const scores = scores_ + lane;
    Floats peaks[Vectors], totals[Vectors];
    ELINVAR_UNROLL
    for (int v = 0; v < Vectors; ++v) peaks[v] = is_first ? splat(kNoPeak) : load(peaks_ + lane + v * kWidth);
    for (int key = 0; key < count; ++key) {
      ELINVAR_UNROLL
      for (int v = 0; v < Vectors; ++v)
        peaks[v] = larger(peaks[v], load(scores + key * kEncoderQueries + v * kWidth));
    }
    ELINVAR_UNROLL
    for (int v = 0; v < Vectors; ++v) {
      const int at = lane + v * kWidth;
      totals[v] = Floats{};
      if (!is_first) {
        const Floats decay = exp2_of_negative(load(peaks_ + at) - peaks[v]);
        store(decays_ + at, decay);
        totals[v] = load(totals_ + at) * decay;
      }
      store(peaks_ + at, peaks[v]);
    }
    for (int key = 0; key < count; ++key) {
      ELINVAR_UNROLL
      for (int v = 0; v < Vectors; ++v) {
        float* const at = scores + key * kEncoderQueries + v * kWidth;
        const Floats weights = exp2_of_negative(load(at) - peaks[v]);
        store(at, weights);
        totals[v] += weights;
      }
    }
    ELINVAR_UNROLL
    for (int v = 0; v < Vectors; ++v) store(totals_ + lane + v * kWidth, totals[v]);
  }

  template <int Vectors> __attribute__((noinline)) void mix(int lane, int count, bool is_first) const {
    const float* const weights = scores_ + lane;
    const size_t dim = dim_;
    for (int d = 0; d < dim_; d += kTileRows) {
      const float* values = values_ + d;
      float* mixed = mixed_ + d * kEncoderQueries + lane;
      Floats sums[kTileRows][Vectors] = {};
      if (!is_first) {
        each_vector<kTileRows, Vectors>([&](int r, int v) ELINVAR_LAMBDA {
          sums[r][v] = load(mixed + r * kEncoderQueries + v * kWidth) * load(decays_ + lane + v * kWidth);
        });
      }
      ELINVAR_NO_UNROLL
      for (int key = 0; key < count; ++key) {
        add_outer_product(sums, values + key * dim, 1, [&](int v) ELINVAR_LAMBDA {
          return load(weights + key * kEncoderQueries + v * kWidth);
        });
      }
      each_vector<kTileRows, Vectors>(
          [&](int r, int v) ELINVAR_LAMBDA { store(mixed + r * kEncoderQueries + v * kWidth, sums[r][v]); });
    }
  }

  void write_results() const {
    for (int lane = 0; lane < lanes_; lane += kWidth) {
      const Floats shares = 1.0f / load(totals_ + lane);
      for (int d = 0; d < task_.head_dim; d += kWidth) {
        Floats square[kWidth];
        ELINVAR_UNROLL
        for (int i = 0; i < kWidth; ++i) square[i] = load(mixed_ + (d + i) * kEncoderQueries + lane) * shares;
        transpose(square);
        ELINVAR_UNROLL
        for (int i = 0; i < kWidth; ++i) {
          if (lane + i < task_.query_count)
            store_until(task_.out + (lane + i) * task_.out_stride, d, task_.head_dim, square[i]);
        }
      }
    }
  }

  const EncoderTask task_;
  const int dim_, lanes_;
  float* const queries_;  // [dim_][kEncoderQueries]
  float* const mixed_;    // [dim_][kEncoderQueries]
  float* const scores_;   // [kEncoderKeys][kEncoderQueries]
  float* const peaks_;    // [kEncoderQueries], as the next two are.
  float* const totals_;
  float* const decays_;
  float* const keys_;    // [kEncoderKeys][dim_]
  float* const values_;  // [kEncoderKeys][dim_]
};

}  // namespace

void attend_both_ways(const EncoderTask& task, float* scratch) { EncoderAttention(task, scratch).run(); }

}  // namespace elinvar::ELINVAR_ISA
