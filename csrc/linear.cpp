#include "linear.h"

#include <numeric>

#include "experts.h"

namespace elinvar {

void LinearRunner::add_blocks(const MatrixView& matrix, int first_row, int rows) {
  if (rows == 0) return;
  // Whole tiles in every block but the last: 12 is a multiple of each set's tallest tile.
  const int height = round_up(ceil_div(rows, ceil_div(rows, kRowBlock)), 12);
  for (int row = 0; row < rows; row += height)
    blocks_.push_back({&matrix, first_row + row, lesser(height, rows - row)});
}

void LinearRunner::sort_by_expert(const LinearLayer& layer, const Rows& routes, int rows) {
  const int experts = layer.matrices.size();
  std::vector<int> starts(experts + 1);
  experts_.resize(rows), out_rows_.resize(rows);
  for (int row = 0; row < rows; ++row) ++starts[1 + (experts_[row] = routed_expert(routes, row, experts))];
  std::partial_sum(starts.begin(), starts.end(), starts.begin());
  for (int expert = 0; expert < experts; ++expert)
    add_blocks(layer.matrices[expert], starts[expert], starts[expert + 1] - starts[expert]);
  for (int row = 0; row < rows; ++row) out_rows_[starts[experts_[row]]++] = row;
}

void LinearRunner::run(const LinearLayer& layer, const Rows& x, const Rows* routes, const Rows* residual,
                       Rows& out) {
  const MatrixView& first = layer.matrices[0];
  blocks_.clear();
  routes ? sort_by_expert(layer, *routes, out.count) : add_blocks(first, 0, out.count);

  // Room for floats also holds rounded inputs, in one plane or two.
  const size_t items = out.count * x.stride();
  const PackedRows input{values_.reserve<uint8_t>(items * sizeof(float)),
                         scales_.reserve<GroupScale>(items / kHalfGroup), out.count};
  device_.for_each_row(out.count, [&](int packed) {
    const int row = routes ? out_rows_[packed] : packed;
    device_.kernels.pack_input(x.row(row / (out.fanout / x.fanout)),
                               routes ? layer.matrices[experts_[row]] : first, input, packed);
  });

  // A thread's next item shares its weights, or else follows them in memory.
  const int panels = ceil_div(first.outputs, kPanel), count = blocks_.size();
  require(int64_t{panels} * count <= INT32_MAX, "the batch is too large for this matrix");
  device_.pool.for_each(panels * count, [&](int item, int) {
    const Block& block = blocks_[routes ? item / panels : item % count];
    device_.kernels.multiply_panel({
        .matrix = *block.matrix,
        .input = input,
        .panel = routes ? item % panels : item / count,
        .first_row = block.first_row,
        .rows = block.rows,
        .gated = layer.gated,
        .activation = layer.activation,
        .out_rows = routes ? out_rows_.data() : nullptr,
        .bias = data_or_null(layer.bias),
        .residual = residual ? residual->data : nullptr,
        .out = out.data,
        .stride = out.stride(),
    });
  });
}

}  // namespace elinvar
