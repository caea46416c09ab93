// out = x[:, start:stop]
#include <algorithm>

#include "runtime/op.h"

namespace elinvar {
namespace {

class Columns : public Op {
 public:
  explicit Columns(Arguments& node)
      : out_(node.output()), x_(node.input("x")), start_(node.attribute<int>("start")) {
    const int stop = node.attribute<int>("stop");
    require(0 <= start_ && start_ < stop && stop <= x_.width, "the columns are outside the input");
    require_same_tokens(out_, x_);
    require(&out_ != &x_ && out_.fanout == x_.fanout && out_.width == stop - start_,
            "the slot does not fit the columns");
  }

  void run(Context& context) const override {
    context.device.for_each_row(
        out_, [&](int row) { std::copy_n(x_.row(row) + start_, out_.width, out_.row(row)); });
  }

 private:
  Rows& out_;
  const Rows& x_;
  const int start_;
};

const RegisterOp<Columns> registered("columns");

}  // namespace
}  // namespace elinvar
