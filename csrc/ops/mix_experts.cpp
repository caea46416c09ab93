// The residual, plus the weighted row of each of a token's experts, in the order of their indices.
//
// A `shared` expert's row comes before those. Its weight is the sigmoid of the last column of `gate`.
#include "kernels/rows.h"
#include "kernels/sigmoid.h"
#include "runtime/op.h"

namespace elinvar {
namespace {

class MixExperts : public Op {
 public:
  explicit MixExperts(Arguments& node)
      : out_(node.output()),
        results_(node.input("results")),
        routes_(node.input("routes")),
        residual_(node.optional_input("residual")),
        shared_(node.optional_input("shared")),
        gate_(shared_ ? &node.input("gate") : nullptr) {
    if (shared_) {
      require_same_shape(out_, *shared_);
      require_same_tokens(out_, *gate_);
      require(gate_->fanout == 1, "the gate has rows for experts");
    }
    if (residual_) require_same_shape(out_, *residual_);
    require_routes(routes_, results_);
    require_same_tokens(out_, results_);
    require(out_.fanout == 1 && out_.width == results_.width, "the slot does not fit the experts' results");
  }

  void run(Context& context) const override {
    const Isa isa = context.device.isa;
    const int top_k = results_.fanout;
    context.device.for_each_row(out_, [&](int row) {
      const float* weights = routes_.row(row) + top_k;
      const float* sum = residual_ ? residual_->row(row) : nullptr;
      if (shared_) {
        float weight[kPanel];
        kernels::sigmoid_row(isa, gate_->row(row) + gate_->width - 1, 1, weight);
        kernels::scale_and_add(isa, shared_->row(row), weight[0], sum, out_.width, out_.row(row));
        sum = out_.row(row);
      }
      for (int i = 0; i < top_k; ++i) {
        kernels::scale_and_add(isa, results_.row(row * top_k + i), weights[i], sum, out_.width,
                               out_.row(row));
        sum = out_.row(row);
      }
    });
  }

 private:
  Rows& out_;
  const Rows& results_;  // [tokens * top_k][width]
  const Rows& routes_;   // [tokens][2 * top_k]
  const Rows* const residual_;
  const Rows* const shared_;
  const Rows* const gate_;
};

const RegisterOp<MixExperts> registered("mix_experts");

}  // namespace
}  // namespace elinvar
