// A linear layer, divided among threads by panels and blocks of rows.
//
// With routes (route.cpp) there is a matrix for each expert. Each row of the output then comes from its
// expert's matrix, and all of an expert's rows pass over that matrix together.
#include <numeric>

#include "runtime/op.h"

namespace elinvar {
namespace {

Activation find_activation(const std::string& name) {
  if (name == "none") return Activation::none;
  if (name == "silu") return Activation::silu;
  if (name == "gelu") return Activation::gelu;
  throw std::invalid_argument("there is no activation " + name);
}

// Consecutive packed rows that one matrix multiplies.
struct RowBlock {
  const MatrixView* matrix;
  int first_row, rows;
};

// The order in which one run's rows are packed and multiplied.
struct Plan {
  std::vector<RowBlock> blocks;
  std::vector<int> experts;   // With routes, each output row's expert.
  std::vector<int> out_rows;  // With routes, each packed row's output row.

  void add_blocks(const MatrixView& matrix, int first_row, int rows) {
    if (rows == 0) return;
    // Whole tiles in every block but the last: 12 is a multiple of each set's tallest tile.
    const int height = round_up(ceil_div(rows, ceil_div(rows, kRowBlock)), 12);
    for (int row = 0; row < rows; row += height)
      blocks.push_back({&matrix, first_row + row, lesser(height, rows - row)});
  }
};

class Linear : public Op {
 public:
  explicit Linear(Arguments& node)
      : out_(node.output()),
        x_(node.input("x")),
        routes_(node.optional_input("routes")),
        residual_(node.optional_input("residual")),
        matrices_(node.attribute<std::vector<MatrixView>>("matrices")),
        gated_(node.attribute<int>("gated")),
        activation_(find_activation(node.attribute<std::string>("activation"))) {
    require_same_tokens(out_, x_);
    if (residual_) require_same_shape(out_, *residual_);
    if (routes_) require_routes(*routes_, out_);
    require(x_.fanout == 1 || x_.fanout == out_.fanout, "the input has rows for other experts");
    require(routes_ ? is_dimension(matrices_.size()) : matrices_.size() == 1,
            "a layer has one matrix, or routes and several");
    const int stored_outputs = gated_ ? round_up(2 * out_.width, kPanel) : out_.width;
    for (const MatrixView& matrix : matrices_) {
      require(matrix.format == matrices_[0].format, "the experts of a layer differ in format");
      require(x_.width == matrix.inputs, "the input does not fit the matrix");
      require(matrix.outputs == stored_outputs, "the output does not fit the matrix");
    }
    bias_ = node.optional_row("bias", stored_outputs);
  }

  void run(Context& context) const override {
    Plan plan;
    if (routes_) {
      sort_by_expert(plan);
    } else {
      plan.add_blocks(matrices_[0], 0, out_.count);
    }
    multiply(context.device, plan, pack_inputs(context, plan));
  }

 private:
  int expert_of(int row) const {
    const int top_k = out_.fanout;
    const float index = routes_->row(row / top_k)[row % top_k];
    require(index >= 0 && index < matrices_.size(), "a route names no expert");
    return static_cast<int>(index);
  }

  // A counting sort of the output's rows.
  void sort_by_expert(Plan& plan) const {
    plan.experts.resize(out_.count);
    plan.out_rows.resize(out_.count);
    std::vector<int> starts(matrices_.size() + 1);
    for (int row = 0; row < out_.count; ++row) {
      plan.experts[row] = expert_of(row);
      ++starts[plan.experts[row] + 1];
    }
    std::partial_sum(starts.begin(), starts.end(), starts.begin());
    for (size_t expert = 0; expert < matrices_.size(); ++expert)
      plan.add_blocks(matrices_[expert], starts[expert], starts[expert + 1] - starts[expert]);
    for (int row = 0; row < out_.count; ++row) {
      int& next = starts[plan.experts[row]];
      plan.out_rows[next++] = row;
    }
  }

  PackedRows pack_inputs(Context& context, const Plan& plan) const {
    const size_t items = out_.count * x_.stride();
    const PackedRows input{
        .values = context.workspace[0].reserve<float>(items),
        .scales = context.workspace[1].reserve<InputScale>(items / kMinScaleRun),
        .rows = out_.count,
    };
    const int copies = out_.fanout / x_.fanout;
    context.device.for_each_row(out_.count, [&](int packed) {
      const int row = routes_ ? plan.out_rows[packed] : packed;
      const MatrixView& matrix = matrices_[routes_ ? plan.experts[row] : 0];
      matrix.format->pack_input(x_.row(row / copies), matrix, input, packed);
    });
    return input;
  }

  void multiply(Device& device, const Plan& plan, const PackedRows& input) const {
    const int panels = ceil_div(matrices_[0].outputs, kPanel);
    const int blocks = plan.blocks.size();
    require(int64_t{panels} * blocks <= INT32_MAX, "the batch is too large for this matrix");
    // A thread's next item shares its weights, or else follows them in memory.
    device.pool.for_each(panels * blocks, [&](int item, int) {
      const RowBlock& block = plan.blocks[routes_ ? item / panels : item % blocks];
      block.matrix->format->multiply_panel({
          .matrix = *block.matrix,
          .input = input,
          .panel = routes_ ? item % panels : item / blocks,
          .first_row = block.first_row,
          .rows = block.rows,
          .gated = gated_,
          .activation = activation_,
          .out_rows = data_or_null(plan.out_rows),
          .bias = data_or_null(bias_),
          .residual = residual_ ? residual_->data : nullptr,
          .out = out_.data,
          .stride = out_.stride(),
      });
    });
  }

  Rows& out_;
  const Rows& x_;
  const Rows* const routes_;
  const Rows* const residual_;
  const std::vector<MatrixView> matrices_;  // All of one shape and format.
  const bool gated_;
  const Activation activation_;
  std::vector<float> bias_;  // In the order of the matrix's stored rows, or empty.
};

const RegisterOp<Linear> registered("linear");

}  // namespace
}  // namespace elinvar
