// An RMS norm of each run of columns, times the SiLU of a gate, which comes before the norm or after it.
#include "isa/dispatch.h"

namespace elinvar {
ELINVAR_KERNEL(gated_norm, void(const float* x, const float* gate, const float* weight, int size,
                                float epsilon, bool gate_first, float* out));
}

#ifdef ELINVAR_ISA
#include "kernels/math.h"

void elinvar::ELINVAR_ISA::gated_norm(const float* x, const float* gate, const float* weight, int size,
                                      float epsilon, bool gate_first, float* out) {
  const auto silu = [&](int at) ELINVAR_LAMBDA { return times_sigmoid(load(gate + at), load(gate + at)); };
  if (gate_first) {
    for (int at = 0; at < size; at += kWidth) store_until(out, at, size, load(x + at) * silu(at));
    x = out;
  }
  const float squares = sum_row(size, [&](Floats sum, int at) ELINVAR_LAMBDA {
    const Floats part = load_until(x, at, size, 0.0f);
    return fused(part, part, sum);
  });
  const float scale = 1.0f / __builtin_sqrtf(squares / size + epsilon) + poison(squares);
  for (int at = 0; at < size; at += kWidth) {
    const Floats normed = load(x + at) * scale * load(weight + at);
    store_until(out, at, size, gate_first ? normed : normed * silu(at));
  }
}

#else
#include "runtime/op.h"

namespace elinvar {
namespace {

class GatedNorm : public Op {
 public:
  explicit GatedNorm(Arguments& node)
      : out_(node.output()),
        x_(node.input("x")),
        gate_(node.input("gate")),
        gate_start_(node.attribute<int>("gate_start")),
        size_(node.attribute<int>("size")),
        epsilon_(node.attribute<float>("epsilon")),
        gate_first_(node.attribute<int>("gate_first")),
        weight_(node.row("weight", x_.width)) {
    require_same_shape(out_, x_);
    require_same_tokens(x_, gate_);
    require(gate_.fanout == x_.fanout && gate_start_ >= 0 && gate_start_ <= gate_.width - x_.width,
            "the gate does not cover the slot");
    require(size_ > 0 && x_.width % size_ == 0, "the slot is not a whole number of groups");
    weight_.resize(weight_.size() + kSumLanes);  // A group need not start on a vector.
  }

  void run(Context& context) const override {
    context.device.for_each_row(x_, [&](int row) {
      for (int at = 0; at < x_.width; at += size_) {
        kernels::gated_norm(context.device.isa, x_.row(row) + at, gate_.row(row) + gate_start_ + at,
                            &weight_[at], size_, epsilon_, gate_first_, out_.row(row) + at);
      }
    });
  }

 private:
  Rows& out_;
  const Rows& x_;
  const Rows& gate_;
  const int gate_start_, size_;
  const float epsilon_;
  const bool gate_first_;
  std::vector<float> weight_;
};

const RegisterOp<GatedNorm> registered("gated_norm");

}  // namespace
}  // namespace elinvar
#endif
