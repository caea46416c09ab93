#include "kernels/attention.h"

#include "kernels/attention_heads.h"
#include "kernels/tiling.h"

namespace elinvar::ELINVAR_ISA {
namespace {

// The scores of a long context outgrow the L2 cache, so each pass asks for them this many positions ahead.
constexpr int kScoresAhead = 2 * kKeyChunk;
// More widened keys or values than this would not stay in the L1 cache.
constexpr int kMostWidened = 4096;
// A part that mixes only some dimensions asks for them this many blocks ahead.
constexpr int kColumnsAhead = 2;

// Calls `step(index)` `count` times, and prefetches two lines a step. If several `passes` share the present
// pages, the next ones are spread over them, since a burst would stall the first. No range outlasts the
// first.
template <int Ranges, class Step>
ELINVAR_INLINE void paced_steps(int count, int passes, Prefetcher (&ahead)[Ranges], Step step) {
  const int skipped = passes >= 4 ? 3 : passes >= 2 ? 1 : 0;
  int index = 0;
  ELINVAR_NO_UNROLL
  for (; index < count; ++index) {
    if (ahead[0].next >= ahead[0].end) break;
    if ((index & skipped) == 0) {
      ELINVAR_UNROLL
      for (Prefetcher& range : ahead) range.template advance<2 / Ranges>();
    }
    step(index);
  }
  ELINVAR_NO_UNROLL
  for (; index < count; ++index) step(index);
}

// Rounds one head and returns its scale (1 for f16), which is NaN if the format cannot hold it.
template <class Item> float round_head(const float* x, int padded_dim, Item* out) {
  Int8Range range;
  for (int at = 0; at < padded_dim; at += kWidth) range.include(load(x + at));
  const float scale = range.scale();
  if constexpr (sizeof(Item) == 1) {
    for (int at = 0; at < padded_dim; at += kWidth)
      store_low_bytes(out + at, bits_of(round_scaled(load(x + at), 1.0f / scale)));
    return scale;
  } else {
    // An infinite key could score -inf and vanish, so overflow is stored as NaN.
    const float fault = scale <= 65504.0f / 127.0f ? 0.0f : __builtin_nanf("");
    for (int at = 0; at < padded_dim; at += kWidth) store_f16(out + at, load(x + at) + fault);
    return 1.0f + fault;
  }
}

ELINVAR_INLINE Floats load_items(const uint16_t* from) { return load_f16(from); }
ELINVAR_INLINE Floats load_items(const float* from) { return load(from); }
ELINVAR_INLINE Floats load_items(const int8_t* from) { return load_int8(from); }

template <class Item>
void finish_token(const AttentionTask& task, int token, float key_scale, float value_scale, uint8_t* faults) {
  if constexpr (sizeof(Item) == 1) {
    const int position = task.position + token;
    key_scales(task, position / kBlock)[position % kBlock] = key_scale;
    value_scales(task, position / kBlock)[position % kBlock] = value_scale;
  }
  if (poison(key_scale + value_scale) != 0.0f) __atomic_store_n(faults + token, 1, __ATOMIC_RELAXED);
}

template <class Item> void store_tokens(const AttentionTask& task, float* scratch, uint8_t* faults) {
  const PageLayout& layout = task.layout;
  float* head = scratch;
  Item* rounded_key = reinterpret_cast<Item*>(scratch + layout.padded_dim);
  for (int token = 0; token < task.tokens; ++token) {
    const int block = (task.position + token) / kBlock;
    const int slot = (task.position + token) % kBlock;
    Item* keys = reinterpret_cast<Item*>(page_of(task, block));
    Item* values = reinterpret_cast<Item*>(page_of(task, block) + layout.values_at);

    prepare_head(task, token, task.keys + token * task.qkv_stride, task.key_weight, 1.0f, head);
    const float key_scale = round_head(head, layout.padded_dim, rounded_key);
    for (int d = 0; d < layout.head_dim; ++d) keys[d * kBlock + slot] = rounded_key[d];

    prepare_value(task, token, head);
    const float value_scale = round_head(head, layout.padded_dim, values + slot * layout.padded_dim);

    finish_token<Item>(task, token, key_scale, value_scale, faults);
  }
}

// A latent key's rotated part and its value differ in size, so each has a scale of its own.
template <class Item> void store_latents(const AttentionTask& task, float* scratch, uint8_t* faults) {
  const PageLayout& layout = task.layout;
  float* head = scratch;
  float* part = head + layout.padded_dim;
  Item* rounded = reinterpret_cast<Item*>(part + layout.padded_dim);
  for (int token = 0; token < task.tokens; ++token) {
    const int position = task.position + token;
    Item* key =
        reinterpret_cast<Item*>(page_of(task, position / kBlock)) + position % kBlock * layout.padded_dim;
    const auto store_part = [&](int begin, int end) {
      const int padded = round_up(end - begin, kSumLanes);
      for (int d = 0; d < padded; ++d) part[d] = begin + d < end ? head[begin + d] : 0.0f;
      const float scale = round_head(part, padded, rounded);
      __builtin_memcpy(key + begin, rounded, padded * sizeof(Item));
      return scale;
    };
    prepare_head(task, token, task.keys + token * task.qkv_stride, task.key_weight, 1.0f, head);
    const float key_scale = store_part(0, layout.head_dim - layout.value_dim);
    const float value_scale = store_part(layout.head_dim - layout.value_dim, layout.head_dim);
    finish_token<Item>(task, token, key_scale, value_scale, faults);
  }
}

// A row is one query head of one token.
template <class Item> class Attention {
 public:
  Attention(const AttentionTask& task, const AttentionPart& part, float* scratch)
      : task_(task),
        part_(part),
        dim_(task.layout.padded_dim),
        rows_(task.tokens * task.heads),
        first_block_(part.positions.begin / kBlock),
        blocks_(ceil_div(part.positions.end, kBlock)),
        stride_(score_stride(task.position + task.tokens)),
        scores_(part.shared),
        totals_(scores_ + rows_ * stride_),
        queries_(scratch),
        mixed_(queries_ + rows_ * dim_),
        widened_(mixed_ + rows_ * dim_) {}

  void run_whole() {
    is_whole_ = true;
    for (int row = 0; row < rows_; ++row) prefetch_result(task_, row);
    score();
    weigh();
    mix();
  }

  void run_part() {
    if (part_.phase == Phase::score) return score();
    if (part_.phase == Phase::weigh) return weigh();
    mix();
  }

 private:
  static constexpr bool kScaled = sizeof(Item) == 1;

  void score() {
    for (int row = 0; row < rows_; ++row) prepare_query(task_, row, queries_ + row * dim_);
    if (task_.layout.latent) {
      score_latents();
    } else {
      score_keys();
    }
  }

  void weigh() {
    for (int row = part_.rows.begin; row < part_.rows.end; ++row) {
      const float* sink = task_.sinks ? task_.sinks + row % task_.heads : nullptr;
      totals_[row] = weigh_row(scores_ + row * stride_, first_seen(row), end_seen(row), sink);
    }
  }

  void mix() {
    mix_values();
    for (int row = part_.rows.begin; row < part_.rows.end; ++row)
      finish_row(task_, row, part_.dims, mixed_ + row * dim_, totals_[row]);
  }

  // A row sees the positions from `first_seen` up to, and without, `end_seen`.
  int end_seen(int row) const { return task_.position + row / task_.heads + 1; }
  int first_seen(int row) const { return greater(0, end_seen(row) - task_.window); }

  const Item* values_of(int block) const {
    return reinterpret_cast<Item*>(page_of(task_, block) + task_.layout.values_at);
  }

  // Whether to turn keys or values into floats once, and not in each pass over them.
  bool pays_to_widen(int passes, int positions) const {
    return passes > 2 && positions * dim_ <= kMostWidened;
  }

  // A whole task reads the keys of every block, then their values. This is number `index` of those.
  Prefetcher prefetch_part(int index) const {
    const PageLayout& layout = task_.layout;
    if (index < blocks_) return {page_of(task_, index), layout.part_bytes};
    const int block = index - blocks_ + first_block_;
    if (is_whole_ && block < blocks_) return {page_of(task_, block) + layout.values_at, layout.part_bytes};
    return {};
  }

  // Lanes are positions. Those that a row may not see are scored too, and never read, so whatever
  // lies there has no effect.
  __attribute__((noinline)) void score_keys() {
    const RowTiles<kFloatTileRows> row_tiles(rows_);
    for (int block = first_block_; block < blocks_; block += 2) {
      const int pair[2] = {block, lesser(block + 1, blocks_ - 1)};
      const Item* keys[2] = {reinterpret_cast<Item*>(page_of(task_, pair[0])),
                             reinterpret_cast<Item*>(page_of(task_, pair[1]))};
      Prefetcher ahead[2] = {prefetch_part(pair[1] + 1), prefetch_part(pair[1] + 2)};
      if (kScaled && block + 3 < blocks_) {
        for (int next = block + 2; next < block + 4; ++next)
          Prefetcher(key_scales(task_, next), 1).advance<4>();
      }
      const auto stored = [&](int d, int at) ELINVAR_LAMBDA {
        return load_items(keys[at / kBlock] + d * kBlock + at % kBlock);
      };
      const auto scaled = [&](Floats sums, int at) ELINVAR_LAMBDA {
        return kScaled ? sums * load(key_scales(task_, pair[at / kBlock]) + at % kBlock) : sums;
      };
      if (!pays_to_widen(row_tiles.count, kKeyChunk)) {
        score_chunk(row_tiles, block, ahead, stored, scaled);
        continue;
      }
      float* const widened = widened_;
      for (int d = 0, head_dim = task_.layout.head_dim; d < head_dim; ++d) {
        ELINVAR_UNROLL
        for (int at = 0; at < kKeyChunk; at += kWidth) store(widened + d * kKeyChunk + at, stored(d, at));
      }
      score_widened(row_tiles, block, ahead, scaled);
    }
  }

  // Latent keys are stored by position, as values are, so each chunk is first turned over.
  __attribute__((noinline)) void score_latents() {
    const RowTiles<kFloatTileRows> row_tiles(rows_);
    for (int block = first_block_; block < blocks_; block += 2) {
      const int second = lesser(block + 1, blocks_ - 1);
      widen_latents(block, widened_);
      widen_latents(second, widened_ + kBlock);
      Prefetcher ahead[2] = {prefetch_part(second + 1), prefetch_part(second + 2)};
      score_widened(row_tiles, block, ahead, [](Floats sums, int) ELINVAR_LAMBDA { return sums; });
    }
  }

  // Writes a block's keys as floats, [dimension][kKeyChunk].
  void widen_latents(int block, float* out) const {
    const Item* keys = reinterpret_cast<Item*>(page_of(task_, block));
    const int value_start = task_.layout.head_dim - task_.layout.value_dim;
    for (int first = 0; first < kBlock; first += kWidth) {
      for (int d = 0; d < task_.layout.head_dim; d += kWidth) {
        Floats square[kWidth];
        ELINVAR_UNROLL
        for (int i = 0; i < kWidth; ++i) square[i] = load_items(keys + (first + i) * dim_ + d);
        transpose(square);
        ELINVAR_UNROLL
        for (int i = 0; i < kWidth; ++i) {
          if constexpr (kScaled)
            square[i] *=
                load((d + i < value_start ? key_scales(task_, block) : value_scales(task_, block)) + first);
          store(out + (d + i) * kKeyChunk + first, square[i]);
        }
      }
    }
  }

  template <class Scaled>
  ELINVAR_INLINE void score_widened(const RowTiles<kFloatTileRows>& row_tiles, int block,
                                    Prefetcher (&ahead)[2], Scaled scaled) const {
    const float* const widened = widened_;
    const auto keys = [&](int d, int at) ELINVAR_LAMBDA { return load(widened + d * kKeyChunk + at); };
    score_chunk(row_tiles, block, ahead, keys, scaled);
  }

  // Scores two blocks. `keys(d, at)` gives a dimension of the positions from `at` in the chunk, and
  // `scaled(sums, at)` turns their sums into scores.
  template <class Keys, class Scaled>
  ELINVAR_INLINE void score_chunk(const RowTiles<kFloatTileRows>& row_tiles, int block,
                                  Prefetcher (&ahead)[2], Keys keys, Scaled scaled) const {
    row_tiles.each([&]<int Rows>(int row) ELINVAR_LAMBDA {
      constexpr int kVectors = tile_vectors(Rows, kFloatTileSums);
      ELINVAR_UNROLL
      for (int first = 0; first < kKeyChunk; first += kVectors * kWidth) {
        Floats sums[Rows][kVectors] = {};
        const float* queries = queries_ + row * dim_;
        paced_steps(task_.layout.head_dim, row_tiles.count, ahead, [&](int d) ELINVAR_LAMBDA {
          add_outer_product(sums, queries + d, dim_,
                            [&](int v) ELINVAR_LAMBDA { return keys(d, first + v * kWidth); });
        });
        float* scores = scores_ + row * stride_ + block * kBlock;
        const size_t stride = stride_;
        each_vector<Rows, kVectors>([&](int r, int v) ELINVAR_LAMBDA {
          const int at = first + v * kWidth;
          store(scores + r * stride + at, scaled(sums[r][v], at));
          if (v * kWidth % kLineFloats == 0)
            __builtin_prefetch(scores + r * stride + at + kScoresAhead, 1, 1);
        });
      }
    });
  }

  // Turns scores into the values' weights, and returns what the mixed values are divided by.
  __attribute__((noinline)) float weigh_row(float* all_scores, int begin, int end, const float* sink) const {
    const int skipped = begin / kKeyChunk * kKeyChunk;
    const int count = end - skipped;
    float* scores = all_scores + skipped;
    if (const float cap = task_.cap; cap > 0) {
      for (int at = 0; at < count; at += kWidth) store(scores + at, capped(load(scores + at), cap));
    }
    for (int at = skipped; at < begin; ++at) all_scores[at] = -kInfinity;
    for (int at = count / kWidth * kWidth; at < round_up(count, kKeyChunk); at += kWidth) {
      store(scores + at, load_until(scores, at, count, -kInfinity));
    }
    float peak = largest_of(scores, count);
    if (sink) peak = greater(peak, *sink);
    const size_t stride = stride_;
    const float total = sum_row(count, [&](Floats sum, int at) ELINVAR_LAMBDA {
      __builtin_prefetch(scores + stride + at, 1, 1);  // The next row's.
      const Floats weights = exp_of_negative(load(scores + at) - peak);
      store(scores + at,
            kScaled ? weights * load(value_scales(task_, (skipped + at) / kBlock) + at % kBlock) : weights);
      return sum + weights;
    });
    return sink ? total + lane_of(exp_of_negative(splat(*sink - peak)), 0) : total;
  }

  // Lanes are dimensions. All rows go together over the positions that all see; before and after
  // them each token adds its own few, so a masked position is never multiplied.
  void mix_values() {
    __builtin_memset(mixed_, 0, rows_ * dim_ * sizeof(float));
    const int begin = first_seen(rows_ - 1);
    const int end = greater(begin, end_seen(0));
    for (int row = 0; row < rows_ && first_seen(row) < begin; row += task_.heads)
      mix_range(row, task_.heads, first_seen(row), lesser(begin, end_seen(row)));
    mix_range(0, rows_, begin, end);
    for (int row = task_.heads; row < rows_; row += task_.heads)
      mix_range(row, task_.heads, end, end_seen(row));
  }

  // Of the given rows, it takes those that are the part's.
  __attribute__((noinline)) void mix_range(int first_row, int rows, int begin, int end) {
    const int end_row = lesser(first_row + rows, part_.rows.end);
    first_row = greater(first_row, part_.rows.begin);
    if (first_row >= end_row) return;
    const RowTiles<kFloatTileRows> row_tiles(end_row - first_row);
    const Range dims = part_.dims;
    while (begin < end) {
      const int block = begin / kBlock;
      const int count = lesser(end - begin, kBlock - begin % kBlock);
      const Item* values = values_of(block) + begin % kBlock * dim_;
      Prefetcher ahead[1] = {prefetch_part(blocks_ + block - first_block_ + 2)};
      if (!is_whole_ && block + kColumnsAhead < blocks_) {
        prefetch_columns(values_of(block + kColumnsAhead) + dims.begin,
                         (dims.end - dims.begin) * sizeof(Item), dim_ * sizeof(Item), kBlock);
      }
      if (pays_to_widen(row_tiles.count, kBlock)) {
        float* const widened = widened_;
        for (int start = 0, items = count * dim_; start < items; start += dim_) {
          for (int at = start + dims.begin; at < start + dims.end; at += kWidth)
            store(widened + at, load_items(values + at));
        }
        mix_block(row_tiles, first_row, begin, count, widened, ahead);
      } else {
        mix_block(row_tiles, first_row, begin, count, values, ahead);
      }
      begin += count;
    }
  }

  template <class Value>
  ELINVAR_INLINE void mix_block(const RowTiles<kFloatTileRows>& row_tiles, int first_row, int begin,
                                int count, const Value* values, Prefetcher (&ahead)[1]) const {
    const int end_dim = part_.dims.end;
    row_tiles.each([&]<int Rows>(int row) ELINVAR_LAMBDA {
      constexpr int kVectors = tile_vectors(Rows, kFloatTileSums);
      const float* weights = scores_ + (first_row + row) * stride_ + begin;
      float* mixed = mixed_ + (first_row + row) * dim_;
      each_vector<Rows, kBlock / kLineFloats>([&](int r, int line) ELINVAR_LAMBDA {
        __builtin_prefetch(weights + r * stride_ + line * kLineFloats + kScoresAhead, 0, 1);
      });
      int d = part_.dims.begin;
      for (; d + kVectors * kWidth <= end_dim; d += kVectors * kWidth)
        mix_tile<Rows, kVectors>(weights, values + d, count, mixed + d, ahead, row_tiles.count);
      for (; d < end_dim; d += kWidth)
        mix_tile<Rows, 1>(weights, values + d, count, mixed + d, ahead, row_tiles.count);
    });
  }

  template <int Rows, int Vectors, class Value>
  ELINVAR_INLINE void mix_tile(const float* weights, const Value* values, int count, float* mixed,
                               Prefetcher (&ahead)[1], int passes) const {
    const size_t dim = dim_, stride = stride_;
    Floats sums[Rows][Vectors];
    each_vector<Rows, Vectors>([&](int r, int v)
                                   ELINVAR_LAMBDA { sums[r][v] = load(mixed + r * dim + v * kWidth); });
    paced_steps(count, passes, ahead, [&](int at) ELINVAR_LAMBDA {
      add_outer_product(sums, weights + at, stride,
                        [&](int v) ELINVAR_LAMBDA { return load_items(values + at * dim + v * kWidth); });
    });
    each_vector<Rows, Vectors>([&](int r, int v)
                                   ELINVAR_LAMBDA { store(mixed + r * dim + v * kWidth, sums[r][v]); });
  }

  const AttentionTask task_;
  const AttentionPart part_;
  bool is_whole_ = false;
  const int dim_, rows_;
  const int first_block_, blocks_;  // The range of blocks that are read.
  const size_t stride_;
  float* const scores_;   // [rows][stride_]
  float* const totals_;   // [rows]
  float* const queries_;  // [rows][dim_]
  float* const mixed_;    // [rows][dim_]
  float* const widened_;  // Keys as [dim_][kKeyChunk], or values as [kBlock][dim_].
};

}  // namespace

void store_kv(const AttentionTask& task, float* scratch, uint8_t* faults) {
  const bool is_f16 = task.layout.format == KvFormat::f16;
  if (task.layout.latent)
    return (is_f16 ? store_latents<uint16_t> : store_latents<int8_t>)(task, scratch, faults);
  (is_f16 ? store_tokens<uint16_t> : store_tokens<int8_t>)(task, scratch, faults);
}

void attend(const AttentionTask& task, float* scratch) {
  const AttentionPart all = whole_of(task, scratch + attention_part_floats(task));
  if (task.layout.format == KvFormat::f16) return Attention<uint16_t>(task, all, scratch).run_whole();
  Attention<int8_t>(task, all, scratch).run_whole();
}

void attend_in_part(const AttentionTask& task, const AttentionPart& part, float* scratch) {
  if (task.layout.format == KvFormat::f16) return Attention<uint16_t>(task, part, scratch).run_part();
  Attention<int8_t>(task, part, scratch).run_part();
}

}  // namespace elinvar::ELINVAR_ISA
