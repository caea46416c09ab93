// Adds a table's first row to the tokens of a text, and its second to those of a pair's second text.
#include <algorithm>

#include "kernels/rows.h"
#include "runtime/op.h"

namespace elinvar {
namespace {

class AddTokenTypes : public Op {
 public:
  explicit AddTokenTypes(Arguments& node) : out_(node.output()), x_(node.input("x")) {
    require_same_shape(out_, x_);
    require(has_every_token(x_), "token types need every row");
    const std::vector<float> table = node.attribute<std::vector<float>>("table");
    const size_t width = x_.width;
    require(!table.empty() && table.size() % width == 0, "the table of token types does not fit the rows");
    for (size_t start = 0; start < lesser(table.size(), 2 * width); start += width) {
      std::vector<float>& row = types_.emplace_back(x_.stride());
      std::copy_n(&table[start], width, row.begin());
    }
  }

  void run(Context& context) const override {
    std::vector<const float*> addends;
    for (const Span& span : context.batch.spans) {
      require(span.pair_start == 0 || types_.size() == 2, "the model has only one token type");
      for (int i = 0, count = span.tokens.size(); i < count; ++i) {
        const bool is_second = span.pair_start > 0 && span.position + i >= span.pair_start;
        addends.push_back(types_[is_second].data());
      }
    }
    Device& device = context.device;
    device.for_each_row(x_, [&](int row) {
      kernels::scale_and_add(device.isa, x_.row(row), 1, addends[row], x_.width, out_.row(row));
    });
  }

 private:
  Rows& out_;
  const Rows& x_;
  std::vector<std::vector<float>> types_;
};

const RegisterOp<AddTokenTypes> registered("add_token_types");

}  // namespace
}  // namespace elinvar
