// Keeps the rows of the tokens that get logits.
#include <algorithm>

#include "runtime/op.h"

namespace elinvar {
namespace {

class OutputRows : public Op {
 public:
  explicit OutputRows(Arguments& node) : out_(node.output()), x_(node.input("x")) {
    require(out_.outputs_only && out_.fanout == 1 && has_every_token(x_) && out_.width == x_.width,
            "the slot does not fit the output rows");
  }

  void run(Context& context) const override {
    context.device.for_each_row(
        out_, [&](int row) { std::copy_n(x_.row(context.batch.output_rows[row]), x_.width, out_.row(row)); });
  }

 private:
  Rows& out_;
  const Rows& x_;
};

const RegisterOp<OutputRows> registered("output_rows");

}  // namespace
}  // namespace elinvar
