// A linear layer, divided among threads by panels and blocks of rows.
//
// With routes (route.cpp) there is a matrix for each expert. Each row of the output then comes from its
// expert's matrix, and all of an expert's rows pass over that matrix together.
//
// A row whose span has an adapter also gets that adapter's deltas (runtime/deltas.h).
//
// Independent layers can be joined. They then share their loops, so that a small one idles no threads.
#include <numeric>
#include <optional>

#include "runtime/linear_plan.h"
#include "runtime/op.h"

namespace elinvar {
namespace {

// Keeping threads to their own rows gains 10% with matrices of 0.6 MB, and next to nothing from 2 MB on.
constexpr size_t kSmallMatrixBytes = 1 << 20;
// The last items leave threads idle for half an item each: with so many, for 6% of the time.
constexpr int kItemsPerThread = 8;
// The columns of a wide row that one thread packs: a few microseconds' work.
constexpr int kPackedPiece = 2048;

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

  void join(std::unique_ptr<Op> other) override {
    const auto* layer = dynamic_cast<const Linear*>(other.get());
    require(layer, "only a linear layer can join another");
    require(layers_.size() < kMostJoined, "too many layers are joined");
    for (const Linear* earlier : layers_)
      require(!earlier->uses(layer->out_) && !layer->uses(earlier->out_),
              "joined layers must be independent");
    joined_.push_back(std::move(other));
    layers_.push_back(layer);
  }

  void run(Context& context) const override {
    if (context.batch.adapters.empty()) return run_together(context, layers_);
    // One layer's deltas take the workspace.
    for (const Linear* const& layer : layers_) run_together(context, {&layer, 1});
  }

 private:
  // One layer's share of a loop.
  struct Share {
    const Linear* layer;
    const LinearPlan* plan;
    int first_item;
  };

  // The items of several layers, end to end.
  struct Loop {
    Share shares[kMostJoined];
    int count = 0, items = 0;

    void add(const Linear* layer, const LinearPlan& plan, int64_t more) {
      require(items + more <= INT32_MAX, "the batch is too large for this matrix");
      shares[count++] = {layer, &plan, items};
      items += more;
    }

    const Share& owner_of(int item) const {
      int index = count - 1;
      while (shares[index].first_item > item) --index;
      return shares[index];
    }
  };

  static void run_together(Context& context, std::span<const Linear* const> layers) {
    Device& device = context.device;
    std::vector<LinearPlan> plans(layers.size());
    Loop packing, products;
    size_t inputs = 0;
    int64_t panels = 0;
    for (const Linear* layer : layers) panels += layer->panels() * layer->out_.fanout;
    const int threads = device.pool.planned_size();
    const int blocks = threads == 1 ? 1 : ceil_div<int64_t>(kItemsPerThread * threads, panels);
    for (size_t i = 0; i < layers.size(); ++i) {
      layers[i]->divide(device, blocks, plans[i]);
      packing.add(layers[i], plans[i], plans[i].packing_items());
      products.add(layers[i], plans[i], plans[i].product_items());
      inputs += layers[i]->packed_inputs();
    }
    float* values = context.workspace[0].reserve<float>(inputs);
    InputScale* scales = context.workspace[1].reserve<InputScale>(inputs / kMinScaleRun);
    for (size_t i = 0; i < layers.size(); ++i) {
      plans[i].place_inputs(values, scales, layers[i]->x_.stride());
      values += layers[i]->packed_inputs();
      scales += layers[i]->packed_inputs() / kMinScaleRun;
    }

    pack_inputs(device, packing);
    for (size_t i = 0; i < layers.size(); ++i) {
      if (!context.batch.adapters.empty() && !layers[i]->sites_.empty())
        layers[i]->shrink_inputs(context, plans[i]);
      device.count_reads(plans[i].matrices * matrix_bytes(layers[i]->matrices_[0]));
    }
    multiply(device, products);
  }

  // If each layer has one item, all are too little work to share.
  static void pack_inputs(Device& device, const Loop& loop) {
    const int step = loop.items <= loop.count ? greater(1, loop.items) : 1;
    device.pool.for_each(loop.items / step, [&](int first, int thread) {
      for (int item = first; item < first + step; ++item) {
        const Share& share = loop.owner_of(item);
        share.layer->pack_rows(*share.plan, item - share.first_item, device.scratch[thread]);
      }
    });
  }

  static void multiply(Device& device, const Loop& loop) {
    const auto weights_of = [&](int item) {
      const Share& share = loop.owner_of(item);
      return share.layer->middle_of_panel(*share.plan, item - share.first_item);
    };
    // By value, since each line of this stack that another thread reads has to cross between cores.
    device.pool.for_each_near(loop.items, weights_of, [isa = device.isa, loop](int item, int) {
      const Share& share = loop.owner_of(item);
      share.layer->multiply_panel(isa, *share.plan, item - share.first_item);
    });
  }

  bool uses(const Rows& slot) const {
    return &slot == &out_ || &slot == &x_ || &slot == routes_ || &slot == values_ || &slot == residual_;
  }

  size_t packed_inputs() const { return out_.count * x_.stride(); }

  // A token's row is packed once for all of its experts, unless each has input scales or an order of its own.
  int copies() const {
    return matrices_[0].format->input_scales || !input_orders_.empty() ? 1 : out_.fanout / x_.fanout;
  }

  int panels() const { return ceil_div(matrices_[0].outputs, kPanel); }

  // `blocks` of rows would give the threads enough items.
  void divide(Device& device, int blocks, LinearPlan& plan) const {
    plan.panels = panels();
    plan.out_rows.resize(out_.count);
    if (routes_) {
      sort_by_expert(plan);
    } else {
      std::iota(plan.out_rows.begin(), plan.out_rows.end(), 0);
      plan.add_blocks(0, 0, out_.count, blocks);
    }
    // A thread's next item shares its weights, or else follows them in memory. A small matrix is instead read
    // again for each block, so that a thread keeps to its own rows from one operation to the next.
    const bool is_small = matrix_bytes(matrices_[0]) <= kSmallMatrixBytes;
    plan.by_block = routes_ || (is_small && std::ssize(plan.blocks) >= device.pool.planned_size());
    plan.packed_rows = out_.count / copies();
    plan.rows_per_item = Device::rows_per_item(plan.packed_rows, x_.width);
    if (!input_orders_.empty()) {
      device.reserve_scratch(x_.stride());
    } else if (plan.packed_rows < device.pool.planned_size() && x_.width > 2 * kPackedPiece) {
      plan.pieces_per_row = ceil_div(x_.width, kPackedPiece);
    }
  }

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

  int matrix_of(int row) const {
    return routes_ ? static_cast<int>(routes_->row(row / out_.fanout)[row % out_.fanout]) : 0;
  }

  // A counting sort of the output's rows. Every other thread waits for it, so it reads the routes once.
  void sort_by_expert(LinearPlan& plan) const {
    const int experts = matrices_.size();
    std::vector<int> chosen(out_.count), starts(experts + 1);
    for (int token = 0, row = 0; row < out_.count; ++token) {
      for (const float route : std::span(routes_->row(token), out_.fanout)) {
        require(route >= 0 && route < experts, "a route names no expert");
        chosen[row] = route;
        ++starts[chosen[row++] + 1];
      }
    }
    std::partial_sum(starts.begin(), starts.end(), starts.begin());
    plan.blocks.reserve(lesser(experts, out_.count));
    for (int expert = 0; expert < experts; ++expert)
      plan.add_blocks(expert, starts[expert], starts[expert + 1] - starts[expert], 1);
    for (int row = 0; row < out_.count; ++row) plan.out_rows[starts[chosen[row]]++] = row;
  }

  void pack_rows(const LinearPlan& plan, int item, Scratch& scratch) const {
    const int readers = out_.fanout / x_.fanout;
    const int count = copies();
    const int first = item / plan.pieces_per_row * plan.rows_per_item;
    const int start = item % plan.pieces_per_row * kPackedPiece;
    const Range columns{start, plan.pieces_per_row == 1 ? x_.width : lesser(x_.width, start + kPackedPiece)};
    for (int index = first; index < lesser(plan.packed_rows, first + plan.rows_per_item); ++index) {
      const int row = index * count;
      const MatrixView& matrix = matrices_[matrix_of(row)];
      const float* x = x_.row(row / readers);
      if (!input_orders_.empty()) x = reorder(x, matrix_of(row), scratch.data<float>());
      matrix.format->pack_input(x, matrix, columns, &plan.places[row], count);
    }
  }

  const float* reorder(const float* x, size_t matrix, float* out) const {
    const int* order = &input_orders_[matrix * x_.width];
    for (int column = 0; column < x_.width; ++column) out[column] = x[order[column]];
    return out;
  }

  void shrink_inputs(Context& context, LinearPlan& plan) const {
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

  const uint8_t* middle_of_panel(const LinearPlan& plan, int item) const {
    const MatrixView& matrix = matrices_[plan.blocks[plan.block_of(item)].matrix];
    const size_t size = panel_bytes(*matrix.format, matrix.inputs);
    return matrix.data + plan.panel_of(item) * size + size / 2;
  }

  void multiply_panel(Isa isa, const LinearPlan& plan, int item) const {
    const int index = plan.block_of(item);
    const RowBlock& block = plan.blocks[index];
    const MatrixView& matrix = matrices_[block.matrix];
    PanelTask task{
        .matrix = matrix,
        .input = block.input,
        .panel = plan.panel_of(item),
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
    if (!plan.deltas.is_empty() && plan.deltas.has_block(index))
      return multiply_adapted(isa, plan, index, task);
    matrix.format->multiply_panel(task);
  }

  // Not inlined, so that a panel without adapters does not have its large frame.
  [[gnu::noinline]] void multiply_adapted(Isa isa, const LinearPlan& plan, int block, PanelTask& task) const {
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
  std::vector<std::vector<Site>> sites_;     // Of each matrix. Empty if no adapter can reach any.
  std::vector<const Linear*> layers_{this};  // That run together.
  std::vector<std::unique_ptr<Op>> joined_;  // The others of them.
};

const RegisterOp<Linear> registered("linear");

}  // namespace
}  // namespace elinvar
