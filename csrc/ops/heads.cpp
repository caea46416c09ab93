// Gives each head of a token a row of its own, and back. Between the two a linear layer can treat heads as
// it treats experts, each with its own matrix.
#include <algorithm>

#include "runtime/op.h"

namespace elinvar {
namespace {

void require_heads(const Rows& joined, const Rows& split) {
  require_same_tokens(joined, split);
  require(&joined != &split && joined.fanout == 1 && joined.width % split.fanout == 0 &&
              split.width <= joined.width / split.fanout,
          "the slots do not fit the heads");
}

// Keeps as many of each head's first columns as the output has.
class SplitHeads : public Op {
 public:
  explicit SplitHeads(Arguments& node) : out_(node.output()), x_(node.input("x")) { require_heads(x_, out_); }

  void run(Context& context) const override {
    const int heads = out_.fanout;
    context.device.for_each_row(x_, [&](int row) {
      for (int head = 0; head < heads; ++head)
        std::copy_n(x_.row(row) + x_.width / heads * head, out_.width, out_.row(row * heads + head));
    });
  }

 private:
  Rows& out_;
  const Rows& x_;
};

class JoinHeads : public Op {
 public:
  explicit JoinHeads(Arguments& node) : out_(node.output()), x_(node.input("x")) {
    require_heads(out_, x_);
    require(out_.width / x_.fanout == x_.width, "the slots do not fit the heads");
  }

  void run(Context& context) const override {
    const int heads = x_.fanout;
    context.device.for_each_row(out_, [&](int row) {
      for (int head = 0; head < heads; ++head)
        std::copy_n(x_.row(row * heads + head), x_.width, out_.row(row) + x_.width * head);
    });
  }

 private:
  Rows& out_;
  const Rows& x_;
};

// Routes, as route.cpp gives them, that send a token's row `i` to matrix `i`.
class HeadRoutes : public Op {
 public:
  explicit HeadRoutes(Arguments& node) : out_(node.output()) {
    require(out_.fanout == 1 && out_.width % 2 == 0, "the routes do not fit the slot");
  }

  void run(Context&) const override {
    const int heads = out_.width / 2;
    for (int row = 0; row < out_.count; ++row) {
      for (int head = 0; head < heads; ++head) out_.row(row)[head] = head;
      std::fill_n(out_.row(row) + heads, heads, 1.0f);
    }
  }

 private:
  Rows& out_;
};

const RegisterOp<SplitHeads> split_registered("split_heads");
const RegisterOp<JoinHeads> join_registered("join_heads");
const RegisterOp<HeadRoutes> routes_registered("head_routes");

}  // namespace
}  // namespace elinvar
