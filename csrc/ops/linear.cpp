// A linear layer, divided among threads by panels and blocks of rows.
//
// With routes (route.cpp) there is a matrix for each expert. Each row of the output then comes from its
// expert's matrix, and all of an expert's rows pass over that matrix together.
//
// A row whose span has an adapter also gets that adapter's deltas (runtime/deltas.h).
#include <numeric>
#include <optional>

#include "runtime/deltas.h"
#include "runtime/op.h"

namespace elinvar {
namespace {

// Keeping threads to their own rows gains 10% with matrices of 0.6 MB, and next to nothing from 2 MB on.
constexpr size_t kSmallMatrixBytes = 1 << 20;

Activation find_activation(const std::string& name) {
  if (name == "none") return Activation::none;
  if (name == "silu") return Activation::silu;
  if (name == "gelu") return Activation::gelu;
  if (name == "relu2") return Activation::relu2;
  if (name == "gelu_erf") return Activation::gelu_erf;
  if (name == "relu") return Activation::relu;
  if (name == "tanh") return Activation::tanh;
  throw std::invalid_argument("there is no activation " + name);
}

// Rows that one matrix multiplies together. Their packed inputs lie side by side, so that a panel reads
// them as one stream, and not at a stride that a large batch would map to few sets of the cache.
struct RowBlock {
  int matrix;
  int first_row;  // In the order of `Plan::out_rows`.
  PackedRows input;
};

// The order in which one run's rows are packed and multiplied.
struct Plan {
  std::vector<int> out_rows;  // The output's rows, sorted by matrix.
  std::vector<RowBlock> blocks;
  std::vector<PackedRow> places;  // Of each output row's input.
  Deltas deltas;

  void add_blocks(int matrix, int first_row, int rows) {
    if (rows == 0) return;
    // Whole tiles in every block but the last: 12 is a multiple of each set's tallest tile.
    const int height = round_up(ceil_div(rows, ceil_div(rows, kRowBlock)), 12);
    for (int row = 0; row < rows; row += height)
      blocks.push_back({matrix, first_row + row, {nullptr, nullptr, lesser(height, rows - row)}});
  }

  // Divides the workspace among the blocks.
  void place_inputs(Context& context, size_t stride) {
    const size_t items = out_rows.size() * stride;
    float* const values = context.workspace[0].reserve<float>(items);
    InputScale* const scales = context.workspace[1].reserve<InputScale>(items / kMinScaleRun);
    places.resize(out_rows.size());
    for (RowBlock& block : blocks) {
      block.input.values = values + block.first_row * stride;
      block.input.scales = scales + block.first_row * stride / kMinScaleRun;
      for (int row = 0; row < block.input.rows; ++row)
        places[out_rows[block.first_row + row]] = {&block.input, row};
    }
  }
};

class Linear : public Op {
 public:
  explicit Linear(Arguments& node)
      : out_(node.output()),
        x_(node.input("x")),
        routes_(node.optional_input("routes")),
        values_(node.optional_input("values")),
        residual_(node.optional_input("residual")),
        matrices_(node.attribute<std::vector<MatrixView>>("matrices")),
        gated_(node.attribute<int>("gated")),
        activation_(find_activation(node.attribute<std::string>("activation"))) {
    require_same_tokens(out_, x_);
    if (residual_) require_same_shape(out_, *residual_);
    if (values_) require_same_shape(out_, *values_);
    require(!values_ || !gated_, "a gated matrix has its own values");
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
    bias_stride_ = round_up(stored_outputs, kPanel);
    if (routes_) {
      require(bias_stride_ * matrices_.size() <= INT32_MAX, "the experts have too many outputs");
      biases_ = node.optional_row("expert_biases", bias_stride_ * matrices_.size());
    } else {
      biases_ = node.optional_row("bias", stored_outputs);
    }
    if (node.has("input_orders")) read_orders(node.attribute<std::vector<float>>("input_orders"));
    if (node.has("sites")) read_sites(node.attribute<std::vector<float>>("sites"));
    if (node.has("limit")) {
      clamp_ = Clamp{node.attribute<float>("limit"), node.attribute<float>("alpha")};
      require((gated_ || values_) && activation_ == Activation::silu, "only a gated SiLU can be clamped");
    }
  }

  void run(Context& context) const override {
    Plan plan;
    plan.out_rows.resize(out_.count);
    if (routes_) {
      sort_by_expert(plan);
    } else {
      std::iota(plan.out_rows.begin(), plan.out_rows.end(), 0);
      plan.add_blocks(0, 0, out_.count);
    }
    plan.place_inputs(context, x_.stride());
    if (input_orders_.empty()) {
      pack_inputs(context.device, plan);
    } else {
      pack_reordered_inputs(context.device, plan);
    }
    if (!context.batch.adapters.empty() && !sites_.empty()) shrink_inputs(context, plan);
    multiply(context.device, plan);
  }

 private:
  void read_orders(const std::vector<float>& orders) {
    require(orders.size() == matrices_.size() * x_.width, "each matrix needs an order of all its inputs");
    for (const float input : orders) {
      require(input >= 0 && input < x_.width, "a matrix's order names no input");
      input_orders_.push_back(input);
    }
  }

  // Each site is its matrix, its id and its number of outputs. A matrix's sites are in order.
  void read_sites(const std::vector<float>& numbers) {
    require(numbers.size() % 3 == 0, "a site is three numbers");
    for (const float number : numbers)
      require(number >= 0 && number <= kMaxDimension, "a site is out of range");
    sites_.resize(matrices_.size());
    for (size_t at = 0; at < numbers.size(); at += 3) {
      require(numbers[at] < matrices_.size(), "a site names no matrix");
      std::vector<Site>& sites = sites_[numbers[at]];
      const int first = gated_ || sites.empty() ? 0 : sites.back().first_output + sites.back().outputs;
      sites.push_back({static_cast<int>(numbers[at + 1]), first, static_cast<int>(numbers[at + 2])});
      require(first + sites.back().outputs <= out_.width && (!gated_ || sites.size() <= 2),
              "a site lies outside its matrix");
    }
  }

  float route_of(int row) const { return routes_->row(row / out_.fanout)[row % out_.fanout]; }

  int matrix_of(int row) const { return routes_ ? static_cast<int>(route_of(row)) : 0; }

  // A counting sort of the output's rows.
  void sort_by_expert(Plan& plan) const {
    std::vector<int> starts(matrices_.size() + 1);
    for (int row = 0; row < out_.count; ++row) {
      require(route_of(row) >= 0 && route_of(row) < matrices_.size(), "a route names no expert");
      ++starts[matrix_of(row) + 1];
    }
    std::partial_sum(starts.begin(), starts.end(), starts.begin());
    for (size_t expert = 0; expert < matrices_.size(); ++expert)
      plan.add_blocks(expert, starts[expert], starts[expert + 1] - starts[expert]);
    for (int row = 0; row < out_.count; ++row) {
      int& next = starts[matrix_of(row)];
      plan.out_rows[next++] = row;
    }
  }

  // A token's row is packed once for all of its experts, unless each has input scales of its own.
  void pack_inputs(Device& device, const Plan& plan) const {
    const WeightFormat& format = *matrices_[0].format;
    const int readers = out_.fanout / x_.fanout;
    const int copies = format.input_scales ? 1 : readers;
    device.for_each_row(out_.count / copies, [&](int item) {
      const int row = item * copies;
      format.pack_input(x_.row(row / readers), matrices_[matrix_of(row)], &plan.places[row], copies);
    });
  }

  void pack_reordered_inputs(Device& device, const Plan& plan) const {
    const int readers = out_.fanout / x_.fanout;
    device.reserve_scratch(x_.stride());
    device.pool.for_each(out_.count, [&](int row, int thread) {
      const MatrixView& matrix = matrices_[matrix_of(row)];
      const int* order = &input_orders_[static_cast<size_t>(matrix_of(row)) * x_.width];
      const float* x = x_.row(row / readers);
      float* reordered = device.scratch[thread].data<float>();
      for (int column = 0; column < x_.width; ++column) reordered[column] = x[order[column]];
      matrix.format->pack_input(reordered, matrix, &plan.places[row], 1);
    });
  }

  void shrink_inputs(Context& context, Plan& plan) const {
    const Batch& batch = context.batch;
    const int readers = out_.fanout / x_.fanout;
    Deltas::Row rows[kRowBlock];
    for (const RowBlock& block : plan.blocks) {
      const size_t count = block.input.rows;
      for (size_t index = 0; index < count; ++index) {
        const int row = plan.out_rows[block.first_row + index];
        const int token = out_.outputs_only ? batch.output_rows[row / out_.fanout] : row / out_.fanout;
        rows[index] = {batch.adapters[token], x_.row(row / readers)};
      }
      plan.deltas.add_block({rows, count}, sites_[block.matrix], x_.width);
    }
    plan.deltas.shrink(context.device, context.workspace[2]);
  }

  void multiply(Device& device, const Plan& plan) const {
    const int panels = ceil_div(matrices_[0].outputs, kPanel);
    const int blocks = plan.blocks.size();
    require(int64_t{panels} * blocks <= INT32_MAX, "the batch is too large for this matrix");
    // A thread's next item shares its weights, or else follows them in memory. A small matrix is instead read
    // again for each block, so that a thread keeps to its own rows from one operation to the next.
    const bool is_small = matrix_bytes(matrices_[0]) <= kSmallMatrixBytes;
    const bool by_block = routes_ || (is_small && blocks >= device.pool.planned_size());
    for (int index = 0; index < blocks; ++index) {
      if (index == 0 || plan.blocks[index].matrix != plan.blocks[index - 1].matrix)
        device.count_reads(matrix_bytes(matrices_[0]));
    }
    const bool has_deltas = !plan.deltas.is_empty();
    // By value, since each line of this stack that another thread reads has to cross between cores.
    device.pool.for_each(panels * blocks, [=, this, &plan, isa = device.isa](int item, int) {
      const int index = by_block ? item / panels : item % blocks;
      const int panel = by_block ? item % panels : item / blocks;
      const RowBlock& block = plan.blocks[index];
      const MatrixView& matrix = matrices_[block.matrix];
      PanelTask task{
          .matrix = matrix,
          .input = block.input,
          .panel = panel,
          .gated = gated_,
          .activation = activation_,
          .clamp = clamp_ ? &*clamp_ : nullptr,
          .out_rows = &plan.out_rows[block.first_row],
          .bias = biases_.empty() ? nullptr : &biases_[block.matrix * bias_stride_],
          .deltas = nullptr,
          .values = values_ ? values_->data : nullptr,
          .residual = residual_ ? residual_->data : nullptr,
          .out = out_.data,
          .stride = out_.stride(),
      };
      if (has_deltas && plan.deltas.has_block(index)) return multiply_adapted(isa, plan, index, task);
      matrix.format->multiply_panel(task);
    });
  }

  // Not inlined, so that a panel without adapters does not have its large frame.
  [[gnu::noinline]] void multiply_adapted(Isa isa, const Plan& plan, int block, PanelTask& task) const {
    alignas(kCacheLine) float deltas[kRowBlock][kPanel];
    plan.deltas.expand(isa, block, task.panel, gated_, deltas);
    task.deltas = deltas[0];
    task.matrix.format->multiply_panel(task);
  }

  Rows& out_;
  const Rows& x_;
  const Rows* const routes_;
  const Rows* const values_;
  const Rows* const residual_;
  const std::vector<MatrixView> matrices_;  // All of one shape and format.
  const bool gated_;
  const Activation activation_;
  std::optional<Clamp> clamp_;
  std::vector<float> biases_;  // [matrix][bias_stride_], in the order of the stored rows, or empty.
  size_t bias_stride_;
  std::vector<int> input_orders_;  // [matrix][column]: the input that it multiplies. Empty if in order.
  std::vector<std::vector<Site>> sites_;  // Of each matrix. Empty if no adapter can reach any.
};

const RegisterOp<Linear> registered("linear");

}  // namespace
}  // namespace elinvar
