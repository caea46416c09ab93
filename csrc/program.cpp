#include "program.h"

#include <algorithm>

namespace elinvar {
namespace {

// Rows of light work to an item: fewer would cost more to hand over than to do.
constexpr int kRowsPerItem = 4;
constexpr int kMaxBatch = 1 << 16;

void require_alike(const Rows& a, const Rows& b) {
  require(a.outputs_only == b.outputs_only, "one slot has all rows, and the other only the output rows");
}

}  // namespace

Program::Program(Device& device, const KvCache& cache) : device_(device), cache_(cache) {
  require(cache.memory.size() % cache.shape.block_bytes() == 0, "the cache must be a whole number of blocks");
  require(reinterpret_cast<uintptr_t>(cache.memory.data()) % alignof(float) == 0, "the cache is not aligned");
}

int Program::add_slot(int width, bool outputs_only) {
  const Device::Turn turn(device_);
  require(is_dimension(width), "a slot's width must be from 1 to 2^24");
  paused_at_.reset();
  slots_.push_back({width, outputs_only});
  return slots_.size() - 1;
}

Rows& Program::slot(int index) {
  require(index >= 0 && static_cast<size_t>(index) < slots_.size(), "no such slot");
  return slots_[index];
}

template <class Body> void Program::for_each_row(const Rows& rows, const Body& body) {
  device_.pool.for_each(ceil_div(rows.count, kRowsPerItem), [&](int item, int) {
    for (int row = item * kRowsPerItem; row < lesser(rows.count, (item + 1) * kRowsPerItem); ++row) body(row);
  });
}

void Program::embed(int out_slot, const MatrixView& table) {
  const Device::Turn turn(device_);
  Rows& out = slot(out_slot);
  require(out.width == table.inputs && !out.outputs_only, "the slot does not fit the embedding table");
  paused_at_.reset();
  vocabulary_ = lesser(vocabulary_, table.outputs);
  operations_.push_back([this, &out, table] {
    for_each_row(out, [&](int row) { device_.kernels.read_row(table, tokens_[row], out.row(row)); });
  });
}

void Program::rms_norm(int out_slot, int x_slot, std::vector<float> gain, float epsilon) {
  const Device::Turn turn(device_);
  Rows &out = slot(out_slot), &x = slot(x_slot);
  require_alike(out, x);
  require(out.width == x.width && gain.size() == static_cast<size_t>(x.width), "a norm's widths differ");
  gain.resize(x.stride());
  operations_.push_back([this, &out, &x, gain = std::move(gain), epsilon] {
    for_each_row(x, [&](int row) {
      device_.kernels.rms_norm(x.row(row), gain.data(), x.width, epsilon, out.row(row));
    });
  });
}

void Program::linear(int out_slot, int x_slot, const MatrixView& matrix, std::vector<float> bias, bool gated,
                     std::optional<int> residual_slot) {
  const Device::Turn turn(device_);
  Rows &out = slot(out_slot), &x = slot(x_slot);
  const Rows* residual = residual_slot ? &slot(*residual_slot) : nullptr;
  require_alike(out, x);
  require(x.width == matrix.inputs, "the input does not fit the matrix");
  require(matrix.outputs == (gated ? round_up(2 * out.width, kPanel) : out.width),
          "the output does not fit the matrix");
  require(bias.empty() || bias.size() == static_cast<size_t>(matrix.outputs),
          "the bias does not fit the matrix");
  if (residual) {
    require_alike(out, *residual);
    require(residual->width == out.width, "the residual does not fit the output");
  }
  if (!bias.empty()) bias.resize(round_up(matrix.outputs, kPanel));

  operations_.push_back([this, &out, &x, matrix, bias = std::move(bias), gated, residual] {
    if (x.count == 0) return;
    const size_t items = x.count * x.stride();
    const PackedRows input{
        packed_values_.reserve<uint8_t>(is_integer(matrix.format) ? items : items * sizeof(float)),
        packed_scales_.reserve<GroupScale>(items / kGroup), x.count};
    for_each_row(x, [&](int row) { device_.kernels.pack_input(x.row(row), matrix, input, row); });

    const int row_blocks = ceil_div(x.count, kRowBlock);
    // Whole tiles in every block but the last: 12 is a multiple of each set's tallest tile.
    const int block_rows = round_up(ceil_div(x.count, row_blocks), 12);
    device_.pool.for_each(ceil_div(matrix.outputs, kPanel) * row_blocks, [&](int item, int) {
      const int first_row = item % row_blocks * block_rows;
      device_.kernels.multiply_panel({
          .matrix = matrix,
          .input = input,
          .panel = item / row_blocks,
          .first_row = first_row,
          .rows = lesser(block_rows, x.count - first_row),
          .gated = gated,
          .bias = bias.empty() ? nullptr : bias.data(),
          .residual = residual ? residual->data : nullptr,
          .out = out.data,
          .stride = out.stride(),
      });
    });
  });
}

void Program::rotary_angles(int out_slot, std::vector<float> frequencies, float scale) {
  const Device::Turn turn(device_);
  Rows& out = slot(out_slot);
  require(static_cast<size_t>(out.width) == 2 * frequencies.size() && !out.outputs_only,
          "the slot does not fit the angles");
  operations_.push_back([this, &out, frequencies = std::move(frequencies), scale] {
    for_each_row(out,
                 [&](int row) { elinvar::rotary_angles(positions_[row], frequencies, scale, out.row(row)); });
  });
}

void Program::attention(int out_slot, int qkv_slot, int angles_slot, const AttentionLayer& layer) {
  const Device::Turn turn(device_);
  Rows &out = slot(out_slot), &qkv = slot(qkv_slot), &angles = slot(angles_slot);
  const CacheShape& shape = cache_.shape;
  require(!out.outputs_only && !qkv.outputs_only && !angles.outputs_only, "attention needs every row");
  require(layer.layer >= 0 && layer.layer < shape.layers, "the cache has no such layer");
  require(layer.heads > 0 && layer.heads <= 4096 && layer.heads % shape.kv_heads == 0,
          "the query heads must be a multiple of the KV heads");
  require(out.width == layer.heads * shape.head_dim &&
              qkv.width == out.width + 2 * shape.kv_heads * shape.head_dim && angles.width == shape.head_dim,
          "the slots do not fit the attention heads");
  operations_.push_back([this, &out, &qkv, &angles, layer] {
    run_attention(device_, cache_, layer, spans_, qkv, angles, out, faults_.data());
  });
}

void Program::output_rows(int out_slot, int x_slot) {
  const Device::Turn turn(device_);
  Rows &out = slot(out_slot), &x = slot(x_slot);
  require(out.outputs_only && !x.outputs_only && out.width == x.width,
          "the slot does not fit the output rows");
  operations_.push_back([this, &out, &x] {
    for (int row = 0; row < out.count; ++row) std::copy_n(x.row(output_rows_[row]), x.width, out.row(row));
  });
}

void Program::pause() {
  const Device::Turn turn(device_);
  operations_.emplace_back();
}

void Program::check(std::span<const Span> spans) const {
  const int64_t pool = cache_.memory.size() / cache_.shape.block_bytes();
  int64_t rows = 0;
  for (const Span& span : spans) {
    const int64_t count = span.tokens.size(), end = span.position + count;
    require(count > 0 && span.position >= 0 && is_dimension(end),
            "a span needs tokens, at positions below 2^24");
    require(span.outputs >= 0 && span.outputs <= count, "a span has more outputs than tokens");
    require(end <= static_cast<int64_t>(span.blocks.size()) * kBlock, "a span has too few blocks");
    for (int block : span.blocks) require(block >= 0 && block < pool, "a block index is outside the cache");
    for (int token : span.tokens)
      require(token >= 0 && token < vocabulary_, "a token id is outside the vocabulary");
    rows += count;
  }
  require(rows > 0 && rows <= kMaxBatch, "a batch must have from 1 to 65536 tokens");
}

std::vector<int> Program::run(std::vector<Span> spans) {
  const Device::Turn turn(device_);
  check(spans);
  paused_at_.reset();
  spans_ = std::move(spans);
  tokens_.clear(), positions_.clear(), output_rows_.clear();
  for (const Span& span : spans_) {
    const int count = span.tokens.size();
    for (int i = 0; i < count; ++i) {
      if (i >= count - span.outputs) output_rows_.push_back(tokens_.size());
      tokens_.push_back(span.tokens[i]);
      positions_.push_back(span.position + i);
    }
  }
  faults_.assign(tokens_.size(), 0);
  for (Rows& rows : slots_) rows.resize((rows.outputs_only ? output_rows_ : tokens_).size());
  return proceed();
}

std::vector<int> Program::resume() {
  const Device::Turn turn(device_);
  require(paused_at_.has_value(), "no run is paused");
  return proceed();
}

std::vector<int> Program::proceed() {
  size_t next = paused_at_ ? *paused_at_ + 1 : 0;
  paused_at_.reset();
  for (; next < operations_.size() && operations_[next]; ++next) operations_[next]();
  if (next < operations_.size()) paused_at_ = next;

  std::vector<int> faulty;
  for (size_t row = 0; row < faults_.size(); ++row) {
    if (faults_[row]) faulty.push_back(row);
  }
  return faulty;
}

std::vector<Choice> Program::sample(int logits, std::span<const Draw> draws) {
  const Device::Turn turn(device_);
  return sample_rows(device_, slot(logits), draws);
}

void Program::write(int index, std::span<const float> values, bool resize) {
  const Device::Turn turn(device_);
  Rows& rows = slot(index);
  const size_t width = rows.width;
  if (resize) {
    require(values.size() / width <= kMaxBatch, "too many rows");
    paused_at_.reset();
    rows.resize(values.size() / width);
  }
  require(values.size() == rows.count * width, "the values do not fill the slot");
  for (int row = 0; row < rows.count; ++row) std::copy_n(&values[row * width], width, rows.row(row));
}

std::vector<float> Program::read(int index, int& width) {
  const Device::Turn turn(device_);
  const Rows& rows = slot(index);
  width = rows.width;
  std::vector<float> values;
  values.reserve(static_cast<size_t>(rows.count) * width);
  for (int row = 0; row < rows.count; ++row)
    values.insert(values.end(), rows.row(row), rows.row(row) + width);
  return values;
}

}  // namespace elinvar
