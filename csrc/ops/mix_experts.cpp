// The residual, plus the weighted row of each of a token's experts, in the order of their indices.
#include "kernels/rows.h"
#include "runtime/op.h"

namespace elinvar {
namespace {

class MixExperts : public Op {
 public:
  explicit MixExperts(Arguments& node)
      : out_(node.output()),
        results_(node.input("results")),
        routes_(node.input("routes")),
        residual_(node.optional_input("residual")) {
    if (residual_) require_same_shape(out_, *residual_);
    require_routes(routes_, results_);
    require_same_tokens(out_, results_);
    require(out_.fanout == 1 && out_.width == results_.width, "the slot does not fit the experts' results");
  }

  void run(Context& context) const override {
    const Isa isa = context.device.isa;
    const int top_k = results_.fanout;
    context.device.for_each_row(out_.count, [&](int row) {
      const float* weights = routes_.row(row) + top_k;
      const float* sum = residual_ ? residual_->row(row) : nullptr;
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
};

const RegisterOp<MixExperts> registered("mix_experts");

}  // namespace
}  // namespace elinvar
