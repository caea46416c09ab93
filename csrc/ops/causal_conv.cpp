// A depthwise convolution over a sequence's last tokens. A lane holds a channel, and the sum runs from
// the oldest tap to the newest.
//
// The state is a ring of inputs, indexed by position. It is longer than the taps by the most drafts, so
// that a rejected draft has overwritten nothing that is still needed.
#include "formats/state_block.h"
#include "isa/dispatch.h"

namespace elinvar {

// A run of channels of one span. Pointers are to the first of them, in the span's first row.
struct ConvTask {
  StateShape shape;
  int width, position;
  const float* x;
  const float *input_gates, *output_gates;  // Both or neither. Without them, the activation is SiLU.
  size_t stride;
  const float *weights, *bias;  // [tap][padded channel], and [padded channel].
  float* ring;
  float* out;
  size_t out_stride;
  uint8_t* faults;
};

ELINVAR_KERNEL(convolve, void(const ConvTask& task, int first, int last));

}  // namespace elinvar

#ifdef ELINVAR_ISA
#include "kernels/math.h"

void elinvar::ELINVAR_ISA::convolve(const ConvTask& shared, int first, int last) {
  const ConvTask task = shared;  // Stores could change the original, as far as the compiler knows.
  const StateLayout layout = state_layout(task.shape);
  const size_t pitch = layout.padded_channels;
  const int earlier = task.shape.taps - 1;
  for (int row = first; row < last; ++row) {
    const int position = task.position + row;
    const float* history[kMaxTaps];
    for (int tap = 0; tap < earlier; ++tap)
      history[tap] = task.ring + (position - earlier + tap + layout.ring_rows) % layout.ring_rows * pitch;
    float* newest = task.ring + position % layout.ring_rows * pitch;
    const size_t start = row * task.stride;
    float* out = task.out + row * task.out_stride;

    Floats fault = {};
    for (int at = 0; at < task.width; at += kWidth) {
      Floats input = load_until(task.x + start, at, task.width, 0.0f);
      if (task.input_gates) input *= load_until(task.input_gates + start, at, task.width, 0.0f);
      Floats sum = load(task.bias + at);
      for (int tap = 0; tap < earlier; ++tap)
        sum = fused(load(history[tap] + at), load(task.weights + tap * pitch + at), sum);
      sum = fused(input, load(task.weights + earlier * pitch + at), sum);
      store(newest + at, input);
      store(out + at,
            task.output_gates ? sum * load(task.output_gates + start + at) : times_sigmoid(sum, sum));
      fault += poison(input);
    }
    if (add_lanes(fault) != 0) __atomic_store_n(task.faults + row, 1, __ATOMIC_RELAXED);
  }
}

#else
#include <algorithm>
#include <cstring>

#include "runtime/state_slot.h"

namespace elinvar {
namespace {

// With four taps, their weights and the ring take 14 KiB, and stay in the L1 cache through a span.
constexpr int kTaskChannels = 512;

class CausalConv : public Op {
 public:
  explicit CausalConv(Arguments& node)
      : out_(node.output()),
        x_(node.input("x")),
        state_(node),
        shape_(state_.shape()),
        layout_(state_layout(shape_)),
        bias_(node.optional_row("bias", shape_.channels)) {
    const auto kind = node.attribute<std::string>("kind");
    require(kind == "silu" || kind == "gated", "a convolution's kind is silu or gated");
    gated_ = kind == "gated";
    require(has_every_token(out_) && has_every_token(x_), "a convolution needs every row");
    require(out_.width == shape_.channels && x_.width >= (gated_ ? 3 : 1) * shape_.channels,
            "the slots do not fit the convolution");

    const size_t channels = shape_.channels;
    const auto weights = node.attribute<std::vector<float> >("weight");
    require(weights.size() == shape_.taps * channels, "the weights do not fit the convolution");
    weights_.resize(shape_.taps * layout_.padded_channels);
    for (int tap = 0; tap < shape_.taps; ++tap)
      std::copy_n(&weights[tap * channels], channels, &weights_[tap * layout_.padded_channels]);
    bias_.resize(layout_.padded_channels);
  }

  void run(Context& context) const override {
    Batch& batch = context.batch;
    const std::vector<int> rows = first_rows(batch);
    const int runs = ceil_div(shape_.channels, kTaskChannels);
    context.device.pool.for_each(batch.spans.size() * runs, [&](int item, int) {
      const int span = item / runs;
      run_channels(context.device.isa, batch, batch.spans[span], rows[span], item % runs * kTaskChannels);
    });
  }

 private:
  void run_channels(Isa isa, Batch& batch, const Span& span, int row, int channel) const {
    const float* x = x_.row(row) + channel;
    const ConvTask task{.shape = shape_,
                        .width = lesser(kTaskChannels, shape_.channels - channel),
                        .position = span.position,
                        .x = gated_ ? x + 2 * shape_.channels : x,
                        .input_gates = gated_ ? x : nullptr,
                        .output_gates = gated_ ? x + shape_.channels : nullptr,
                        .stride = x_.stride(),
                        .weights = &weights_[channel],
                        .bias = &bias_[channel],
                        .ring = state_.target(span) + channel,
                        .out = out_.row(row) + channel,
                        .out_stride = out_.stride(),
                        .faults = &batch.faults[row]};
    copy_ring(span.position == 0 ? nullptr : state_.source(span) + channel, task.ring, task.width);
    int done = 0;
    for (size_t i = 0; i < span.checkpoints.size(); ++i) {
      const int stop = span.checkpoints[i] - span.position;
      kernels::convolve(isa, task, done, stop);
      copy_ring(task.ring, state_.snapshot(span, i) + channel, task.width);
      done = stop;
    }
    kernels::convolve(isa, task, done, span.tokens.size());
  }

  // Without `from`, it writes the zeros that come before a sequence.
  void copy_ring(const float* from, float* to, int width) const {
    if (from == to) return;
    const size_t bytes = round_up(width, kStrip) * sizeof(float);
    for (int row = 0; row < layout_.ring_rows; ++row) {
      const size_t at = row * layout_.padded_channels;
      from ? std::memcpy(to + at, from + at, bytes) : std::memset(to + at, 0, bytes);
    }
  }

  Rows& out_;
  const Rows& x_;
  const StateSlot state_;
  const StateShape shape_;
  const StateLayout layout_;
  std::vector<float> weights_, bias_;
  bool gated_;
};

const RegisterOp<CausalConv> registered("causal_conv");

}  // namespace
}  // namespace elinvar
#endif
