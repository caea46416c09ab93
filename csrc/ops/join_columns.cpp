// Each row of `left`, followed by that of `right`.
#include <algorithm>

#include "runtime/op.h"

namespace elinvar {
namespace {

class JoinColumns : public Op {
 public:
  explicit JoinColumns(Arguments& node)
      : out_(node.output()), left_(node.input("left")), right_(node.input("right")) {
    for (const Rows* part : {&left_, &right_}) {
      require_same_tokens(out_, *part);
      require(out_.fanout == part->fanout, "two slots differ in shape");
    }
    require(out_.width == left_.width + right_.width, "the slot does not fit the columns");
  }

  void run(Context& context) const override {
    context.device.for_each_row(out_, [&](int row) {
      std::copy_n(left_.row(row), left_.width, out_.row(row));
      std::copy_n(right_.row(row), right_.width, out_.row(row) + left_.width);
    });
  }

 private:
  Rows& out_;
  const Rows& left_;
  const Rows& right_;
};

const RegisterOp<JoinColumns> registered("join_columns");

}  // namespace
}  // namespace elinvar
