// Routes each token to its `top_k` experts. The largest logits win, and ties go to the lower index.
//
// A route is a row of floats: the experts' indices in rising order, then their weights. Those are the
// softmax over all experts, or with `normalized` over the token's own.
#include <algorithm>
#include <cmath>

#include "kernels/logits.h"
#include "runtime/op.h"

namespace elinvar {
namespace {

class Route : public Op {
 public:
  explicit Route(Arguments& node)
      : out_(node.output()),
        logits_(node.input("logits")),
        top_k_(node.attribute<int>("top_k")),
        normalized_(node.attribute<int>("normalized")) {
    require_same_tokens(out_, logits_);
    require(top_k_ > 0 && top_k_ <= logits_.width && out_.width == 2 * top_k_,
            "the routes do not fit the experts");
    require(&out_ != &logits_ && out_.fanout == 1 && logits_.fanout == 1, "the routes do not fit the slot");
  }

  void run(Context& context) const override {
    Device& device = context.device;
    device.reserve_scratch(2 * logits_.stride());
    device.pool.for_each(logits_.count, [&](int row, int thread) {
      route_token(device.isa, logits_.row(row), device.scratch[thread].data<float>(), out_.row(row));
    });
  }

 private:
  void route_token(Isa isa, const float* logits, float* scratch, float* route) const {
    const int experts = logits_.width;
    float* const left = scratch;                       // [experts]
    float* const shares = scratch + logits_.stride();  // [experts]
    float* const indices = route;                      // [top_k]
    float* const weights = route + top_k_;             // [top_k]

    // A peak of NaN makes every weight NaN.
    const float peak = kernels::checked_max(isa, logits, experts, false);
    std::copy_n(logits, experts, left);
    kernels::temper(isa, left, experts, peak, 1.0f, shares);

    std::copy_n(logits, experts, left);
    for (int i = 0; i < top_k_; ++i) {
      float* best = std::isnan(peak) ? left + i : std::max_element(left, left + experts);
      indices[i] = best - left;
      *best = -INFINITY;
    }
    std::sort(indices, indices + top_k_);

    for (int i = 0; i < top_k_; ++i) weights[i] = shares[static_cast<int>(indices[i])];
    float total = 0;
    for (float share : normalized_ ? std::span(weights, top_k_) : std::span(shares, experts)) total += share;
    for (int i = 0; i < top_k_; ++i) weights[i] /= total;
  }

  Rows& out_;
  const Rows& logits_;
  const int top_k_;
  const bool normalized_;
};

const RegisterOp<Route> registered("route");

}  // namespace
}  // namespace elinvar
