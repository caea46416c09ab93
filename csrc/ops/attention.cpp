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
  int row;       // Of its first token.
  bool stores;   // One of the jobs that share tokens and a KV head stores their keys and values.
  bool attends;  // Not for tokens whose result is not needed.
};

// Where the parts of a row of `qkv` begin, and how far apart their heads lie.
struct Columns {
  int query_stride;
  int keys, values;
  int gates = 0, gate_stride = 0;  // A stride of 0 means that there are none.
  bool stores;                     // Whether it has keys.
  int width;
};

Columns find_columns(const CacheShape& shape, int heads, const std::string& parts, const std::string& gate) {
  require(parts == "qkv" || parts == "qk" || parts == "q", "attention takes the parts qkv, qk or q");
  require(shape.latent_dim == 0 || (parts == "qk" && gate.empty()), "latent attention takes only qk");
  const int kv_width = shape.kv_heads * shape.head_dim;
  Columns columns{};
  columns.query_stride = (gate == "interleaved" ? 2 : 1) * shape.head_dim;
  columns.keys = heads * columns.query_stride;
  columns.values = columns.keys + (parts == "qkv" ? kv_width : 0);
  columns.stores = parts != "q";
  columns.width = columns.values + (columns.stores ? kv_width : 0);
  if (gate == "interleaved") {
    columns.gates = shape.head_dim;
    columns.gate_stride = columns.query_stride;
  } else if (!gate.empty()) {
    require(gate == "elements" || gate == "heads", "attention has no such gate");
    columns.gates = columns.width;
    columns.gate_stride = gate == "heads" ? 1 : shape.head_dim;
    columns.width += heads * columns.gate_stride;
  }
  return columns;
}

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
        is_integer_(node.attribute_or("integer", 0)),
        scale_(node.attribute<float>("scale")),
        cap_(node.attribute<float>("cap")),
        epsilon_(node.attribute<float>("epsilon")),
        position_beta_(node.attribute_or("position_beta", 0.0f)),
        position_period_(node.attribute_or("position_period", 1)),
        query_weight_(node.optional_row("query_weight", cache_.shape.head_dim)),
        key_weight_(node.optional_row("key_weight", cache_.shape.head_dim)),
        value_weight_(node.optional_row("value_weight", cache_.shape.head_dim)) {
    const CacheShape& shape = cache_.shape;
    if (angles_) {
      require(has_every_token(*angles_) && angles_->width % 2 == 0 && angles_->width <= shape.head_dim,
              "the angles do not fit the heads");
    }
    require(layer_ >= 0 && layer_ < shape.layers, "the cache has no such layer");
    require(heads_ > 0 && heads_ <= 4096 && heads_ % shape.kv_heads == 0,
            "the query heads must be a multiple of the KV heads");
    columns_ = find_columns(shape, heads_, node.attribute_or<std::string>("parts", "qkv"),
                            node.attribute_or<std::string>("gate", ""));
    sinks_ = node.optional_row("sinks", heads_);
    require(out_.outputs_only == (node.attribute_or("outputs_only", 0) != 0) && out_.fanout == 1 &&
                qkv_.fanout == 1,
            "attention needs every row");
    require(!qkv_.outputs_only || (out_.outputs_only && !columns_.stores), "attention needs every row");
    require(out_.width == heads_ * shape.page().value_dim && qkv_.width == columns_.width,
            "the slots do not fit the attention heads");
    require(!is_integer_ || shape.latent_dim == 0, "latent attention has no integer form");
    require(position_period_ > 0, "the period of the queries' scale must be positive");
    cache_.window = greater(cache_.window, window_);
  }

  void run(Context& context) const override {
    Device& device = context.device;
    Batch& batch = context.batch;
    const std::vector<Job> jobs = divide(batch.spans, device.pool.planned_size());
    size_t scratch = 0;
    const auto scratch_floats = is_integer_ ? integer_attention_scratch_floats : attention_scratch_floats;
    for (const Job& job : jobs) scratch = greater(scratch, scratch_floats(job.task));
    device.reserve_scratch(scratch);
    const auto& store_kv = is_integer_ ? kernels::store_integer_kv : kernels::store_kv;
    const auto& attend_to_kv = is_integer_ ? kernels::attend_with_integers : kernels::attend;

    const auto run_jobs = [&](bool store, bool attend) {
      for (const Span& span : batch.spans) {
        const size_t blocks = ceil_div<int>(lesser<int>(window_, span.position + span.tokens.size()), kBlock);
        if (attend) device.count_reads(blocks * cache_.shape.kv_heads * jobs[0].task.layout.bytes);
      }
      device.pool.for_each(jobs.size(), [&](int index, int thread) {
        const Job& job = jobs[index];
        float* own = device.scratch[thread].data<float>();
        if (store && job.stores) store_kv(device.isa, job.task, own, &batch.faults[job.row]);
        if (attend && job.attends) attend_to_kv(device.isa, job.task, own);
      });
    };
    if (!columns_.stores) return run_jobs(false, true);
    // When each head of each span is one job, as in decoding, no job reads what another stores.
    if (jobs.size() == batch.spans.size() * cache_.shape.kv_heads) return run_jobs(true, true);
    run_jobs(true, false);
    run_jobs(false, true);
  }

 private:
  std::vector<Job> divide(std::span<const Span> spans, int threads) const {
    const int kv_heads = cache_.shape.kv_heads;
    const int sharing = heads_ / kv_heads;  // Query heads for each KV head.
    // Heads that share keys go together, unless that would leave threads without work.
    const int splits = ceil_div<int64_t>(threads, int64_t{greater(1, out_.count)} * kv_heads);
    const int task_heads = ceil_div(sharing, splits);
    const int task_tokens = greater(1, kTaskRows / task_heads);

    std::vector<Job> jobs;
    int first_row = 0, first_output = 0;
    for (const Span& span : spans) {
      const int count = span.tokens.size();
      const int skipped = out_.outputs_only ? count - span.outputs : 0;
      for (int kv_head = 0; kv_head < kv_heads; ++kv_head) {
        for (int token = 0; columns_.stores && token < skipped; token += kBlock) {
          const int row = first_row + token;
          AttentionTask task = make_task(span, token, row, row, kv_head, kv_head * sharing);
          task.tokens = lesser(kBlock, skipped - token);
          jobs.push_back({task, row, true, false});
        }
        for (int token = skipped; token < count; token += task_tokens) {
          const int row = first_row + token;
          const int output = first_output + token - skipped;
          for (int head = 0; head < sharing; head += task_heads) {
            AttentionTask task = make_task(span, token, row, qkv_.outputs_only ? output : row, kv_head,
                                           kv_head * sharing + head);
            task.tokens = lesser(task_tokens, count - token);
            task.heads = lesser(task_heads, sharing - head);
            task.out = out_.row(output) + (kv_head * sharing + head) * task.layout.value_dim;
            jobs.push_back({task, row, head == 0, true});
          }
        }
      }
      first_row += count;
      first_output += count - skipped;
    }
    return jobs;
  }

  // A task that starts at a token and a query head. It has no tokens, heads or output yet.
  AttentionTask make_task(const Span& span, int token, int row, int qkv_row, int kv_head, int head) const {
    const CacheShape& shape = cache_.shape;
    const PageLayout layout = shape.page();
    const float* qkv = qkv_.row(qkv_row);
    return {
        .layout = is_integer_ ? page_layout(KvFormat::int8, shape.head_dim, 0) : layout,
        .pages = cache_.memory.data() + (layer_ * shape.kv_heads + kv_head) * layout.bytes,
        .block_bytes = shape.block_bytes(),
        .table = span.tables[group_].data(),
        .position = span.position + token,
        .tokens = 0,
        .heads = 0,
        .queries = qkv + head * columns_.query_stride,
        .keys = columns_.stores ? qkv + columns_.keys + kv_head * shape.head_dim : nullptr,
        .values = columns_.stores ? qkv + columns_.values + kv_head * shape.head_dim : nullptr,
        .qkv_stride = qkv_.stride(),
        .query_stride = static_cast<size_t>(columns_.query_stride),
        .angles = angles_ ? angles_->row(row) : nullptr,
        .angle_stride = angles_ ? angles_->stride() : 0,
        .rotated = angles_ ? angles_->width : 0,
        .query_weight = data_or_null(query_weight_),
        .key_weight = data_or_null(key_weight_),
        .value_weight = data_or_null(value_weight_),
        .epsilon = epsilon_,
        .scale = scale_,
        .position_beta = position_beta_,
        .position_period = position_period_,
        .sinks = sinks_.empty() ? nullptr : &sinks_[head],
        .gates = columns_.gate_stride ? qkv + columns_.gates + head * columns_.gate_stride : nullptr,
        .gate_stride = static_cast<size_t>(columns_.gate_stride),
        .cap = cap_,
        .window = window_,
        .out = nullptr,
        .out_stride = out_.stride(),
    };
  }

  Rows& out_;                 // [tokens][heads * value_dim]
  const Rows& qkv_;           // [tokens][columns_.width]
  const Rows* const angles_;  // [tokens][rotated dimensions]
  const int group_;
  KvCache& cache_;
  const int layer_, heads_, window_;
  const bool is_integer_;
  const float scale_, cap_, epsilon_;
  const float position_beta_;
  const int position_period_;
  const std::vector<float> query_weight_, key_weight_, value_weight_;
  std::vector<float> sinks_;
  Columns columns_;
};

const RegisterOp<Attention> registered("attention");

}  // namespace
}  // namespace elinvar
