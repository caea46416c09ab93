// out = cap * tanh(x / cap)
#include "isa/dispatch.h"

namespace elinvar {
ELINVAR_KERNEL(soft_cap, void(const float* x, float cap, int width, float* out));
}

#ifdef ELINVAR_ISA
#include "kernels/math.h"

void elinvar::ELINVAR_ISA::soft_cap(const float* x, float cap, int width, float* out) {
  for (int at = 0; at < width; at += kWidth) store(out + at, capped(load(x + at), cap));
}

#else
#include "runtime/op.h"

namespace elinvar {
namespace {

class SoftCap : public Op {
 public:
  explicit SoftCap(Arguments& node)
      : out_(node.output()), x_(node.input("x")), cap_(node.attribute<float>("cap")) {
    require_same_shape(out_, x_);
  }

  void run(Context& context) const override {
    Device& device = context.device;
    device.for_each_piece(x_, [&](int row, int first, int count) {
      kernels::soft_cap(device.isa, x_.row(row) + first, cap_, count, out_.row(row) + first);
    });
  }

 private:
  Rows& out_;
  const Rows& x_;
  const float cap_;
};

const RegisterOp<SoftCap> registered("soft_cap");

}  // namespace
}  // namespace elinvar
#endif
