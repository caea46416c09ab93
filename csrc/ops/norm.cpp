// An RMS norm, or with a bias a layer norm; then the residual is added.
#include "kernels/rows.h"

namespace elinvar {
ELINVAR_KERNEL(subtract_mean, void(const float* x, int width, float* out));
}

#ifdef ELINVAR_ISA
#include "kernels/lanes.h"

void elinvar::ELINVAR_ISA::subtract_mean(const float* x, int width, float* out) {
  const float total =
      sum_row(width, [&](Floats sum, int at) ELINVAR_LAMBDA { return sum + load_until(x, at, width, 0.0f); });
  for (int at = 0; at < width; at += kWidth) store(out + at, load(x + at) - total / width);
}

#else
#include "runtime/op.h"

namespace elinvar {
namespace {

class Norm : public Op {
 public:
  explicit Norm(Arguments& node)
      : out_(node.output()),
        x_(node.input("x")),
        residual_(node.optional_input("residual")),
        weight_(node.row("weight", x_.width)),
        bias_(node.optional_row("bias", x_.width)),
        epsilon_(node.attribute<float>("epsilon")) {
    require_same_shape(out_, x_);
    if (residual_) require_same_shape(out_, *residual_);
  }

  void run(Context& context) const override {
    const Isa isa = context.device.isa;
    const int width = x_.width;
    context.device.for_each_row(x_, [&](int row) {
      float* out = out_.row(row);
      if (bias_.empty()) {
        kernels::rms_norm(isa, x_.row(row), weight_.data(), width, epsilon_, out);
      } else {
        kernels::subtract_mean(isa, x_.row(row), width, out);
        kernels::rms_norm(isa, out, weight_.data(), width, epsilon_, out);
        kernels::scale_and_add(isa, out, 1, bias_.data(), width, out);
      }
      if (residual_) kernels::scale_and_add(isa, out, 1, residual_->row(row), width, out);
    });
  }

 private:
  Rows& out_;
  const Rows& x_;
  const Rows* const residual_;
  const std::vector<float> weight_;
  const std::vector<float> bias_;
  const float epsilon_;
};

const RegisterOp<Norm> registered("norm");

}  // namespace
}  // namespace elinvar
#endif
