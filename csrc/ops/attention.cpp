// One layer's attention, divided among threads. `Attention` in backend/ops/ describes the attributes.
#include "runtime/attention_jobs.h"
#include "runtime/op.h"

namespace elinvar {
namespace {

// Query rows that share one pass over a head's keys and values: four of the tallest tiles. More
// would push their scores out of the L2 cache at long contexts.
constexpr int kTaskRows = 24;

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
    const std::vector<Span>& spans = context.batch.spans;
    const std::vector<AttentionJob> jobs = divide(context.batch);
    // When each head of each span is one job, as in decoding, no job reads what another stores.
    const bool read_each_other = columns_.stores && jobs.size() != spans.size() * cache_.shape.kv_heads;
    uint64_t pages = 0;
    for (const Span& span : spans)
      pages +=
          ceil_div(lesser<int>(window_, span.position + span.tokens.size()), kBlock) * cache_.shape.kv_heads;
    const PageLayout layout = page();
    run_attention(context.device, context.workspace[0],
                  {.jobs = jobs,
                   .is_integer = is_integer_,
                   .read_each_other = read_each_other,
                   .key_bytes = pages * layout.part_bytes,
                   .value_bytes = pages * (layout.bytes - layout.part_bytes)});
  }

 private:
  PageLayout page() const {
    return is_integer_ ? page_layout(KvFormat::int8, cache_.shape.head_dim, 0) : cache_.shape.page();
  }

  // All the query heads that share keys go together, so that those are read once.
  std::vector<AttentionJob> divide(Batch& batch) const {
    const int kv_heads = cache_.shape.kv_heads;
    const int sharing = heads_ / kv_heads;
    const int task_tokens = greater(1, kTaskRows / sharing);

    std::vector<AttentionJob> jobs;
    int first_row = 0, first_output = 0;
    for (const Span& span : batch.spans) {
      const int count = span.tokens.size();
      const int skipped = out_.outputs_only ? count - span.outputs : 0;
      for (int kv_head = 0; kv_head < kv_heads; ++kv_head) {
        for (int token = 0; columns_.stores && token < skipped; token += kBlock) {
          const int row = first_row + token;
          AttentionTask task = make_task(span, token, row, row, kv_head);
          task.tokens = lesser(kBlock, skipped - token);
          jobs.push_back({task, &batch.faults[row], true, false});
        }
        for (int token = skipped; token < count; token += task_tokens) {
          const int row = first_row + token;
          const int output = first_output + token - skipped;
          AttentionTask task = make_task(span, token, row, qkv_.outputs_only ? output : row, kv_head);
          task.tokens = lesser(task_tokens, count - token);
          task.heads = sharing;
          task.out = out_.row(output) + kv_head * sharing * task.layout.value_dim;
          jobs.push_back({task, &batch.faults[row], columns_.stores, true});
        }
      }
      first_row += count;
      first_output += count - skipped;
    }
    return jobs;
  }

  // A task that starts at a token. It has no tokens, heads or output yet.
  AttentionTask make_task(const Span& span, int token, int row, int qkv_row, int kv_head) const {
    const int head = kv_head * (heads_ / cache_.shape.kv_heads);
    const CacheShape& shape = cache_.shape;
    const PageLayout layout = shape.page();
    const float* qkv = qkv_.row(qkv_row);
    return {
        .layout = page(),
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
