// out = x * factor + residual, which is optional.
#include "kernels/rows.h"
#include "runtime/op.h"

namespace elinvar {
namespace {

class Scale : public Op {
 public:
  explicit Scale(Arguments& node)
      : out_(node.output()),
        x_(node.input("x")),
        residual_(node.optional_input("residual")),
        factor_(node.attribute<float>("factor")) {
    require_same_shape(out_, x_);
    if (residual_) require_same_shape(out_, *residual_);
  }

  void run(Context& context) const override {
    Device& device = context.device;
    device.for_each_piece(x_, [&](int row, int first, int count) {
      const float* addend = residual_ ? residual_->row(row) + first : nullptr;
      kernels::scale_and_add(device.isa, x_.row(row) + first, factor_, addend, count, out_.row(row) + first);
    });
  }

 private:
  Rows& out_;
  const Rows& x_;
  const Rows* const residual_;
  const float factor_;
};

const RegisterOp<Scale> registered("scale");

}  // namespace
}  // namespace elinvar
