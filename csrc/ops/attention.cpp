// One layer's attention, divided among threads. `Attention` in backend/ops/ describes the attributes.
#include "kernels/attention.h"

#include "runtime/op.h"

namespace elinvar {
namespace {

// Query rows that share one pass over a head's keys and values: four of the tallest tiles. More
// would push their scores out of the L2 cache at long contexts.
constexpr int kTaskRows = 24;

struct Job {
  AttentionTask task;
  int row;      // Of its first token.
  bool stores;  // One of the jobs that share tokens and a KV head stores their keys and values.
};

int window_or_all(int window) { return window > 0 ? window : kMaxDimension; }

class Attention : public Op {
 public:
  explicit Attention(Arguments& node)
      : out_(node.output()),
        qkv_(node.input("qkv")),
        angles_(node.optional_input("angles")),
        group_(node.attribute<int>("group")),
        cache_(node.context.cache<KvCache>(group_)),
        layer_(node.attribute<int>("layer")),
        heads_(node.attribute<int>("heads")),
        window_(window_or_all(node.attribute<int>("window"))),
        scale_(node.attribute<float>("scale")),
        cap_(node.attribute<float>("cap")),
        epsilon_(node.attribute<float>("epsilon")),
        query_weight_(node.optional_row("query_weight", cache_.shape.head_dim)),
        key_weight_(node.optional_row("key_weight", cache_.shape.head_dim)) {
    const CacheShape& shape = cache_.shape;
    require(has_every_token(out_) && has_every_token(qkv_), "attention needs every row");
    if (angles_) {
      require(has_every_token(*angles_) && angles_->width % 2 == 0 && angles_->width <= shape.head_dim,
              "the angles do not fit the heads");
    }
    require(layer_ >= 0 && layer_ < shape.layers, "the cache has no such layer");
    require(heads_ > 0 && heads_ <= 4096 && heads_ % shape.kv_heads == 0,
            "the query heads must be a multiple of the KV heads");
    require(out_.width == heads_ * shape.head_dim &&
                qkv_.width == out_.width + 2 * shape.kv_heads * shape.head_dim,
            "the slots do not fit the attention heads");
    cache_.window = greater(cache_.window, window_);
  }

  void run(Context& context) const override {
    Device& device = context.device;
    Batch& batch = context.batch;
    const std::vector<Job> jobs = divide(batch.spans, device.pool.size());
    size_t scratch = 0;
    for (const Job& job : jobs) scratch = greater(scratch, attention_scratch_floats(job.task));
    device.reserve_scratch(scratch);

    const auto run_jobs = [&](bool store, bool attend) {
      device.pool.for_each(jobs.size(), [&](int index, int thread) {
        const Job& job = jobs[index];
        float* own = device.scratch[thread].data<float>();
        if (store && job.stores) kernels::store_kv(device.isa, job.task, own, &batch.faults[job.row]);
        if (attend) kernels::attend(device.isa, job.task, own);
      });
    };
    // When each head of each span is one job, as in decoding, no job reads what another stores.
    if (jobs.size() == batch.spans.size() * cache_.shape.kv_heads) return run_jobs(true, true);
    run_jobs(true, false);
    run_jobs(false, true);
  }

 private:
  std::vector<Job> divide(std::span<const Span> spans, int threads) const {
    const int kv_heads = cache_.shape.kv_heads;
    const int head_dim = cache_.shape.head_dim;
    const int sharing = heads_ / kv_heads;  // Query heads for each KV head.
    const PageLayout layout = page_layout(cache_.shape.format, head_dim);
    const size_t block_bytes = cache_.shape.block_bytes();
    // Heads that share keys go together, unless that would leave threads without work.
    const int splits = ceil_div<int64_t>(threads, int64_t{qkv_.count} * kv_heads);
    const int task_heads = ceil_div(sharing, splits);
    const int task_tokens = greater(1, kTaskRows / task_heads);

    std::vector<Job> jobs;
    int first_row = 0;
    for (const Span& span : spans) {
      const int count = span.tokens.size();
      for (int kv_head = 0; kv_head < kv_heads; ++kv_head) {
        for (int token = 0; token < count; token += task_tokens) {
          for (int head = 0; head < sharing; head += task_heads) {
            const int row = first_row + token;
            const int query_at = (kv_head * sharing + head) * head_dim;
            const AttentionTask task{
                .layout = layout,
                .pages = cache_.memory.data() + (layer_ * kv_heads + kv_head) * layout.bytes,
                .block_bytes = block_bytes,
                .table = span.tables[group_].data(),
                .position = span.position + token,
                .tokens = lesser(task_tokens, count - token),
                .heads = lesser(task_heads, sharing - head),
                .queries = qkv_.row(row) + query_at,
                .keys = qkv_.row(row) + (heads_ + kv_head) * head_dim,
                .values = qkv_.row(row) + (heads_ + kv_heads + kv_head) * head_dim,
                .qkv_stride = qkv_.stride(),
                .angles = angles_ ? angles_->row(row) : nullptr,
                .angle_stride = angles_ ? angles_->stride() : 0,
                .rotated = angles_ ? angles_->width : 0,
                .query_weight = data_or_null(query_weight_),
                .key_weight = data_or_null(key_weight_),
                .epsilon = epsilon_,
                .scale = scale_,
                .cap = cap_,
                .window = window_,
                .out = out_.row(row) + query_at,
                .out_stride = out_.stride(),
            };
            jobs.push_back({task, row, head == 0});
          }
        }
      }
      first_row += count;
    }
    return jobs;
  }

  Rows& out_;                 // [tokens][heads * head_dim]
  const Rows& qkv_;           // [tokens][(heads + 2 * kv_heads) * head_dim]: queries, keys, values.
  const Rows* const angles_;  // [tokens][rotated dimensions]
  const int group_;
  KvCache& cache_;
  const int layer_, heads_, window_;
  const float scale_, cap_, epsilon_;
  const std::vector<float> query_weight_, key_weight_;
};

const RegisterOp<Attention> registered("attention");

}  // namespace
}  // namespace elinvar
