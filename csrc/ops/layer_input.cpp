// One layer's part of the per-layer embeddings: out = gates * (rms_norm(projected) * weight + embedded).
#include "kernels/rows.h"

namespace elinvar {
ELINVAR_KERNEL(add_and_gate, void(const float* addend, const float* gates, int width, float* x));
}

#ifdef ELINVAR_ISA
#include "kernels/lanes.h"

void elinvar::ELINVAR_ISA::add_and_gate(const float* addend, const float* gates, int width, float* x) {
  for (int at = 0; at < width; at += kWidth)
    store(x + at, (load(x + at) + load(addend + at)) * load(gates + at));
}

#else
#include "runtime/op.h"

namespace elinvar {
namespace {

class LayerInput : public Op {
 public:
  explicit LayerInput(Arguments& node)
      : out_(node.output()),
        gates_(node.input("gates")),
        projected_(node.input("projected")),
        embedded_(node.input("embedded")),
        start_(node.attribute<int>("start")),
        weight_(node.row("weight", out_.width)),
        epsilon_(node.attribute<float>("epsilon")) {
    require_same_shape(out_, gates_);
    require_same_shape(projected_, embedded_);
    require(has_every_token(projected_) && out_.fanout == 1, "the per-layer embeddings need every row");
    require(start_ >= 0 && start_ <= projected_.width - out_.width, "the columns are outside the input");
    require(&out_ != &gates_ && &out_ != &projected_ && &out_ != &embedded_, "the output is also an input");
  }

  void run(Context& context) const override {
    const Isa isa = context.device.isa;
    context.device.for_each_row(out_, [&](int row) {
      const int token = out_.outputs_only ? context.batch.output_rows[row] : row;
      float* out = out_.row(row);
      kernels::rms_norm(isa, projected_.row(token) + start_, weight_.data(), out_.width, epsilon_, out);
      kernels::add_and_gate(isa, embedded_.row(token) + start_, gates_.row(row), out_.width, out);
    });
  }

 private:
  Rows& out_;
  const Rows& gates_;
  const Rows &projected_, &embedded_;  // [tokens][layers * width]
  const int start_;
  const std::vector<float> weight_;
  const float epsilon_;
};

const RegisterOp<LayerInput> registered("layer_input");

}  // namespace
}  // namespace elinvar
#endif
