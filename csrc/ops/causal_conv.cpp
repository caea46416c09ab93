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
  int taps, ring_rows, width, position;
  const float* x;
  const float *input_gates, *output_gates;  // Both or neither. Without them, the activation is SiLU.
  size_t stride;
  const float *weights, *bias;  // [tap][width], and [width].
  float* ring;                  // [row][width]
  size_t pitch;                 // From a row to the next, here and in the weights.
  float* out;
  size_t out_stride;
  uint8_t* faults;
};

ELINVAR_KERNEL(convolve, void(const ConvTask& task, int first, int last));

}  // namespace elinvar

#ifdef ELINVAR_ISA
#include "kernels/math.h"

namespace elinvar::ELINVAR_ISA {

// `Taps` is 0 for a count that is known only at run time. The task is a copy, which no store can change.
template <int Taps> static void convolve_rows(const ConvTask task, int first, int last) {
  const size_t pitch = task.pitch;
  const int earlier = (Taps ? Taps : task.taps) - 1;
  for (int row = first; row < last; ++row) {
    const int position = task.position + row;
    const float* history[Taps ? Taps : kMaxTaps];
    for (int tap = 0; tap < earlier; ++tap)
      history[tap] = task.ring + (position - earlier + tap + task.ring_rows) % task.ring_rows * pitch;
    float* newest = task.ring + position % task.ring_rows * pitch;
    const size_t start = row * task.stride;
    float* out = task.out + row * task.out_stride;

    Floats fault = {};
    for (int at = 0; at < task.width; at += kWidth) {
      // Rows lie too far apart for the processor to see the pattern.
      if (row + 1 < last) {
        __builtin_prefetch(task.x + start + task.stride + at);
        __builtin_prefetch(out + task.out_stride + at, 1);
      }
      Floats input = load_until(task.x + start, at, task.width, 0.0f);
      if (task.input_gates) input *= load_until(task.input_gates + start, at, task.width, 0.0f);
      Floats sum = load(task.bias + at);
      ELINVAR_UNROLL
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

void convolve(const ConvTask& task, int first, int last) {
  if (task.taps == 3) return convolve_rows<3>(task, first, last);
  if (task.taps == 4) return convolve_rows<4>(task, first, last);
  convolve_rows<0>(task, first, last);
}

}  // namespace elinvar::ELINVAR_ISA

#else
#include <algorithm>
#include <cstring>

#include "runtime/state_slot.h"

namespace elinvar {
namespace {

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
    for (int first = 0; first < shape_.channels; first += kConvRun) {
      const int width = run_width(first);
      float* run = &weights_[first * shape_.taps];
      for (int tap = 0; tap < shape_.taps; ++tap)
        std::copy_n(&weights[tap * channels + first], width, run + tap * round_up(width, kStrip));
    }
    bias_.resize(layout_.padded_channels);
  }

  void run(Context& context) const override {
    Batch& batch = context.batch;
    const std::vector<int> rows = first_rows(batch);
    const int width = item_width(batch, context.device.pool.planned_size());
    const int items = ceil_div(shape_.channels, width);
    context.device.pool.for_each(batch.spans.size() * items, [&](int item, int) {
      const int span = item / items;
      const int first = item % items * width;
      run_channels(context.device.isa, batch, batch.spans[span], rows[span], first,
                   lesser(width, shape_.channels - first));
    });
  }

 private:
  int run_width(int first) const { return lesser(kConvRun, shape_.channels - first); }

  // Channels to an item: a run, unless a prompt would then leave threads with fewer than two.
  int item_width(const Batch& batch, int threads) const {
    constexpr int kLeastWidth = 64;
    const int64_t channels = std::ssize(batch.spans) * shape_.channels;
    const int64_t tokens = batch.tokens.size() / batch.spans.size();
    int width = kConvRun;
    while (width > kLeastWidth && channels / width < 2 * threads && tokens * width > kConvRun) width /= 2;
    return width;
  }

  // The channels lie within one run.
  void run_channels(Isa isa, Batch& batch, const Span& span, int row, int channel, int width) const {
    const int run = channel / kConvRun * kConvRun;
    const float* x = x_.row(row) + channel;
    const size_t ring_at = static_cast<size_t>(run) * layout_.ring_rows + channel - run;
    const ConvTask task{.taps = shape_.taps,
                        .ring_rows = layout_.ring_rows,
                        .width = width,
                        .position = span.position,
                        .x = gated_ ? x + 2 * shape_.channels : x,
                        .input_gates = gated_ ? x : nullptr,
                        .output_gates = gated_ ? x + shape_.channels : nullptr,
                        .stride = x_.stride(),
                        .weights = &weights_[run * shape_.taps + channel - run],
                        .bias = &bias_[channel],
                        .ring = state_.target(span) + ring_at,
                        .pitch = round_up<size_t>(run_width(run), kStrip),
                        .out = out_.row(row) + channel,
                        .out_stride = out_.stride(),
                        .faults = &batch.faults[row]};
    const size_t row_bytes = round_up(width, kStrip) * sizeof(float);
    const size_t ring_end = layout_.ring_rows * task.pitch;
    const auto copy_ring = [&](const float* from, float* to) {
      for (size_t at = 0; at < ring_end; at += task.pitch) std::memmove(to + at, from + at, row_bytes);
    };
    if (span.position == 0) {
      for (size_t at = 0; at < ring_end; at += task.pitch) std::memset(task.ring + at, 0, row_bytes);
    } else if (state_.source(span) != state_.target(span)) {
      copy_ring(state_.source(span) + ring_at, task.ring);
    }
    int done = 0;
    for (size_t i = 0; i < span.checkpoints.size(); ++i) {
      const int stop = span.checkpoints[i] - span.position;
      kernels::convolve(isa, task, done, stop);
      copy_ring(task.ring, state_.snapshot(span, i) + ring_at);
      done = stop;
    }
    kernels::convolve(isa, task, done, span.tokens.size());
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
