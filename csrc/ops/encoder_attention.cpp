// One encoder layer's attention, divided among threads. backend/ops/encoder.py describes the attributes.
#include "kernels/encoder_attention.h"

#include <algorithm>

#include "runtime/op.h"

namespace elinvar {
namespace {

// A task's queries, for every head.
struct Queries {
  int row;  // Of the text's first token.
  int length, first, count;
  int out_row;
};

class EncoderAttention : public Op {
 public:
  explicit EncoderAttention(Arguments& node)
      : out_(node.output()),
        qkv_(node.input("qkv")),
        angles_(node.optional_input("angles")),
        heads_(node.attribute<int>("heads")),
        kv_heads_(node.attribute<int>("kv_heads")),
        head_dim_(node.attribute<int>("head_dim")),
        reach_(lesser(node.attribute_or("reach", kMaxDimension), kMaxDimension)),
        scale_(node.attribute<float>("scale")),
        epsilon_(node.attribute<float>("epsilon")) {
    require(heads_ > 0 && heads_ <= 4096 && kv_heads_ > 0 && heads_ % kv_heads_ == 0,
            "the query heads must be a multiple of the KV heads");
    require(head_dim_ > 0 && head_dim_ <= 4096, "the head size must be from 1 to 4096");
    require(reach_ >= 0, "the reach of attention cannot be negative");
    require(has_every_token(qkv_) && out_.fanout == 1 &&
                out_.outputs_only == (node.attribute_or("first_only", 0) != 0),
            "attention needs every row");
    require(out_.width == heads_ * head_dim_ && qkv_.width == (heads_ + 2 * kv_heads_) * head_dim_,
            "the slots do not fit the attention heads");
    if (angles_) {
      require(has_every_token(*angles_) && angles_->width % 2 == 0 && angles_->width <= head_dim_,
              "the angles do not fit the heads");
    }
    query_weight_ = node.optional_row("query_weight", head_dim_);
    key_weight_ = node.optional_row("key_weight", head_dim_);
    if (node.has("relative_bias")) read_bias(node.attribute<std::vector<float>>("relative_bias"));
    node.context.takes_whole_texts = true;
  }

  void run(Context& context) const override {
    Device& device = context.device;
    const std::vector<Queries> runs = divide(context.batch.spans);
    device.reserve_scratch(encoder_scratch_floats(head_dim_));
    device.pool.for_each(runs.size() * heads_, [&](int item, int thread) {
      const EncoderTask task = task_for(runs[item / heads_], item % heads_);
      kernels::attend_both_ways(device.isa, task, device.scratch[thread].data<float>());
    });
  }

 private:
  // Lays each head's entries out as `EncoderTask::bias` needs them.
  void read_bias(const std::vector<float>& bias) {
    const size_t entries = bias.size() / heads_;
    require(bias.size() % heads_ == 0 && entries % 2 == 1 && is_dimension(entries),
            "a relative bias needs an odd number of entries for each head");
    bias_reach_ = entries / 2;
    const int padded = bias_reach_ + kEncoderQueries;
    for (int head = 0; head < heads_; ++head) {
      for (int distance = -padded; distance <= padded; ++distance) {
        const int entry = bias_reach_ - std::clamp(distance, -bias_reach_, bias_reach_);
        bias_.push_back(bias[head * entries + entry] * kLog2E);
      }
    }
  }

  std::vector<Queries> divide(const std::vector<Span>& spans) const {
    std::vector<Queries> runs;
    int row = 0;
    for (const Span& span : spans) {
      const int length = span.tokens.size();
      if (out_.outputs_only) {
        runs.push_back({row, length, 0, 1, static_cast<int>(runs.size())});
      } else {
        for (int first = 0; first < length; first += kEncoderQueries)
          runs.push_back({row, length, first, lesser(kEncoderQueries, length - first), row + first});
      }
      row += length;
    }
    return runs;
  }

  EncoderTask task_for(const Queries& queries, int head) const {
    const float* qkv = qkv_.row(queries.row);
    const int kv_head = head / (heads_ / kv_heads_);
    const size_t bias_stride = bias_.size() / heads_;
    return {
        .length = queries.length,
        .first_query = queries.first,
        .query_count = queries.count,
        .head_dim = head_dim_,
        .queries = qkv + head * head_dim_,
        .keys = qkv + (heads_ + kv_head) * head_dim_,
        .values = qkv + (heads_ + kv_heads_ + kv_head) * head_dim_,
        .qkv_stride = qkv_.stride(),
        .angles = angles_ ? angles_->row(queries.row) : nullptr,
        .angle_stride = angles_ ? angles_->stride() : 0,
        .rotated = angles_ ? angles_->width : 0,
        .query_weight = data_or_null(query_weight_),
        .key_weight = data_or_null(key_weight_),
        .epsilon = epsilon_,
        .scale = scale_ * kLog2E,
        .reach = reach_,
        .bias = bias_.empty() ? nullptr : &bias_[head * bias_stride + bias_stride / 2],
        .bias_reach = bias_reach_,
        .out = out_.row(queries.out_row) + head * head_dim_,
        .out_stride = out_.stride(),
    };
  }

  Rows& out_;
  const Rows& qkv_;
  const Rows* const angles_;
  const int heads_, kv_heads_, head_dim_, reach_;
  const float scale_, epsilon_;
  std::vector<float> query_weight_, key_weight_;
  std::vector<float> bias_;  // [heads][2 * (bias_reach_ + kEncoderQueries) + 1], or empty.
  int bias_reach_ = 0;
};

const RegisterOp<EncoderAttention> registered("encoder_attention");

}  // namespace
}  // namespace elinvar
