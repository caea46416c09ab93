// Routes each token to its `top_k` experts. Ties go to the lower index.
//
// A route is a row of floats: the experts' indices in rising order, then their weights.
//
//   softmax   The largest logits win. Weights are the softmax over all experts, or with `normalized`
//             over the token's own.
//   sigmoid   The largest sigmoids win, each plus its `choice_bias`, within the `top_groups` groups whose
//             two best add up to most. Weights are the sigmoids, with `normalized` over their sum.
//
// `epsilon` joins the normalizing sum. Then come `scale` and `expert_scales`, in that order.
#include <algorithm>
#include <cmath>

#include "kernels/logits.h"
#include "kernels/sigmoid.h"
#include "runtime/op.h"

namespace elinvar {
namespace {

// Writes the indices of the `count` largest values, in rising order. Most values cost one comparison.
void find_largest(const float* values, int size, int count, float* indices) {
  const auto ranked = [&](int rank) { return values[static_cast<int>(indices[rank])]; };
  float bar = 0;
  for (int index = 0; index < size; ++index) {
    if (index >= count && !(values[index] > bar)) continue;
    const int last = lesser(index, count - 1);
    int rank = last;
    for (; rank > 0 && values[index] > ranked(rank - 1); --rank) indices[rank] = indices[rank - 1];
    indices[rank] = index;
    bar = ranked(last);
  }
  std::sort(indices, indices + count);
}

template <class T> T attribute_or(Arguments& node, const char* name, T absent) {
  return node.has(name) ? node.attribute<T>(name) : absent;
}

class Route : public Op {
 public:
  explicit Route(Arguments& node)
      : out_(node.output()),
        logits_(node.input("logits")),
        experts_(attribute_or(node, "experts", logits_.width)),
        top_k_(node.attribute<int>("top_k")),
        normalized_(node.attribute<int>("normalized")),
        sigmoid_(attribute_or(node, "sigmoid", 0)),
        groups_(attribute_or(node, "groups", 1)),
        top_groups_(attribute_or(node, "top_groups", 1)),
        epsilon_(attribute_or(node, "epsilon", 0.0f)),
        scale_(attribute_or(node, "scale", 1.0f)) {
    require_same_tokens(out_, logits_);
    require(top_k_ > 0 && top_k_ <= experts_ && experts_ <= logits_.width && out_.width == 2 * top_k_,
            "the routes do not fit the experts");
    require(&out_ != &logits_ && out_.fanout == 1 && logits_.fanout == 1, "the routes do not fit the slot");
    require(top_groups_ > 0 && top_groups_ <= groups_ && experts_ % groups_ == 0 &&
                (groups_ == 1 || experts_ / groups_ >= 2) && experts_ / groups_ * top_groups_ >= top_k_,
            "the groups do not fit the experts");
    choice_bias_ = node.optional_row("choice_bias", experts_);
    expert_scales_ = node.optional_row("expert_scales", experts_);
    require(sigmoid_ || (choice_bias_.empty() && groups_ == 1), "only sigmoids are biased or grouped");
  }

  void run(Context& context) const override {
    Device& device = context.device;
    device.reserve_scratch(4 * logits_.stride());
    device.pool.for_each(logits_.count, [&](int row, int thread) {
      route_token(device.isa, logits_.row(row), device.scratch[thread].data<float>(), out_.row(row));
    });
  }

 private:
  void route_token(Isa isa, const float* logits, float* scratch, float* route) const {
    float* const shares = scratch;                     // [experts]
    float* const merits = scratch + logits_.stride();  // [experts]
    float* const indices = route;                      // [top_k]
    float* const weights = route + top_k_;             // [top_k]

    // A peak of NaN makes every weight NaN.
    float peak;
    if (sigmoid_) {
      kernels::sigmoid_row(isa, logits, experts_, shares);
      std::copy_n(shares, experts_, merits);
      for (size_t i = 0; i < choice_bias_.size(); ++i) merits[i] += choice_bias_[i];
      peak = kernels::checked_max(isa, merits, experts_, false);
      if (top_groups_ < groups_) mask_groups(merits, scratch + 2 * logits_.stride());
    } else {
      peak = kernels::checked_max(isa, logits, experts_, false);
      std::copy_n(logits, experts_, merits);
      kernels::temper(isa, merits, experts_, peak, 1.0f, shares);
    }
    if (std::isnan(peak)) {
      for (int i = 0; i < top_k_; ++i) indices[i] = i;
      std::fill_n(weights, top_k_, NAN);
      return;
    }
    find_largest(sigmoid_ ? merits : logits, experts_, top_k_, indices);

    for (int i = 0; i < top_k_; ++i) weights[i] = shares[static_cast<int>(indices[i])];
    if (normalized_ || !sigmoid_) {
      float total = 0;
      for (float share : normalized_ ? std::span(weights, top_k_) : std::span(shares, experts_))
        total += share;
      for (int i = 0; i < top_k_; ++i) weights[i] /= total + epsilon_;
    }
    for (int i = 0; i < top_k_; ++i) {
      weights[i] *= scale_;
      if (!expert_scales_.empty()) weights[i] *= expert_scales_[static_cast<int>(indices[i])];
    }
  }

  // Leaves only the best groups' experts to choose from.
  void mask_groups(float* merits, float* scratch) const {
    const int size = experts_ / groups_;
    float* const sums = scratch;            // [groups]
    float* const kept = scratch + groups_;  // [top_groups]
    for (int group = 0; group < groups_; ++group) {
      const float* members = merits + group * size;
      float best[2];
      find_largest(members, size, 2, best);
      sums[group] = members[static_cast<int>(best[0])] + members[static_cast<int>(best[1])];
    }
    find_largest(sums, groups_, top_groups_, kept);
    for (int group = 0; group < groups_; ++group) {
      if (!std::binary_search(kept, kept + top_groups_, group))
        std::fill_n(merits + group * size, size, -INFINITY);
    }
  }

  Rows& out_;
  const Rows& logits_;
  const int experts_;  // Later columns of the logits are not the router's.
  const int top_k_;
  const bool normalized_, sigmoid_;
  const int groups_, top_groups_;
  const float epsilon_, scale_;
  std::vector<float> choice_bias_, expert_scales_;  // Or empty.
};

const RegisterOp<Route> registered("route");

}  // namespace
}  // namespace elinvar
