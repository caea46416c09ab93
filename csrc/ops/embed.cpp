// Each token's row of a table, times a scale, plus its position's row of an optional second table.
#include <optional>

#include "kernels/rows.h"
#include "runtime/op.h"

namespace elinvar {
namespace {

class Embed : public Op {
 public:
  explicit Embed(Arguments& node)
      : out_(node.output()),
        table_(node.attribute<MatrixView>("table")),
        scale_(node.attribute<float>("scale")) {
    Context& context = node.context;
    require(has_every_token(out_) && out_.width == table_.inputs,
            "the slot does not fit the embedding table");
    context.vocabulary = lesser(context.vocabulary, table_.outputs);
    if (node.has("positions")) {
      positions_ = node.attribute<MatrixView>("positions");
      require(out_.width == positions_->inputs, "the slot does not fit the table of positions");
      first_position_ = node.attribute_or("first_position", 0);
      require(first_position_ >= 0 && first_position_ < positions_->outputs,
              "the table has no such position");
      context.max_positions = lesser(context.max_positions, positions_->outputs - first_position_);
    }
  }

  void run(Context& context) const override {
    Device& device = context.device;
    device.reserve_scratch(out_.stride());
    device.pool.for_each(out_.count, [&](int row, int thread) {
      float* addend = nullptr;
      if (positions_) {
        addend = device.scratch[thread].data<float>();
        positions_->format->read_row(*positions_, first_position_ + context.batch.positions[row], addend);
      }
      table_.format->read_row(table_, context.batch.tokens[row], out_.row(row));
      kernels::scale_and_add(device.isa, out_.row(row), scale_, addend, out_.width, out_.row(row));
    });
  }

 private:
  Rows& out_;
  const MatrixView table_;  // [vocabulary, width]
  const float scale_;
  std::optional<MatrixView> positions_;  // [max_positions, width]
  int first_position_ = 0;               // The row of position 0.
};

const RegisterOp<Embed> registered("embed");

}  // namespace
}  // namespace elinvar
