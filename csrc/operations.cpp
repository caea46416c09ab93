// Records a program's operations. Each checks its shapes now, so that it need not when it runs.
#include <algorithm>

#include "experts.h"
#include "program.h"

namespace elinvar {
namespace {

bool has_every_token(const Rows& rows) { return !rows.outputs_only && rows.fanout == 1; }

void require_same_tokens(const Rows& a, const Rows& b) {
  require(a.outputs_only == b.outputs_only, "one slot has all rows, and the other only the output rows");
}

void require_same_shape(const Rows& a, const Rows& b) {
  require_same_tokens(a, b);
  require(a.width == b.width && a.fanout == b.fanout, "two slots differ in shape");
}

void require_routes(const Rows& routes, const Rows& routed) {
  require_same_tokens(routes, routed);
  require(routes.fanout == 1 && routes.width == 2 * routed.fanout, "the routes do not fit the slot");
}

// Pads a vector as rows are padded.
void fit(std::vector<float>& vector, int width, bool optional) {
  if (optional && vector.empty()) return;
  require(vector.size() == static_cast<size_t>(width), "a gain or bias has the wrong size");
  vector.resize(round_up(width, kPanel));
}

}  // namespace

const Rows* Program::residual_for(const Rows& out, std::optional<int> index) {
  if (!index) return nullptr;
  require_same_shape(out, slot(*index));
  return &slot(*index);
}

void Program::embed(int out_slot, const MatrixView& table, float scale, const MatrixView* positions) {
  const Device::Turn turn(device_);
  Rows& out = slot(out_slot);
  require(has_every_token(out) && out.width == table.inputs && (!positions || out.width == positions->inputs),
          "the slot does not fit the embedding table");
  paused_at_.reset();
  vocabulary_ = lesser(vocabulary_, table.outputs);
  if (positions) context_ = lesser(context_, positions->outputs);
  operations_.push_back([this, &out, table, scale, places = positions ? *positions : MatrixView{}] {
    device_.reserve_scratch(out.stride());
    device_.pool.for_each(out.count, [&](int row, int thread) {
      float* place = places.data ? device_.scratch[thread].data<float>() : nullptr;
      if (place) device_.kernels.read_row(places, positions_[row], place);
      device_.kernels.read_row(table, tokens_[row], out.row(row));
      device_.kernels.scale_and_add(out.row(row), scale, place, out.width, out.row(row));
    });
  });
}

void Program::norm(int out_slot, int x_slot, std::vector<float> gain, std::vector<float> bias, float epsilon,
                   std::optional<int> residual_slot) {
  const Device::Turn turn(device_);
  Rows &out = slot(out_slot), &x = slot(x_slot);
  const Rows* residual = residual_for(out, residual_slot);
  require_same_shape(out, x);
  fit(gain, x.width, false), fit(bias, x.width, true);
  operations_.push_back([this, &out, &x, gain = std::move(gain), bias = std::move(bias), epsilon, residual] {
    const KernelSet& kernels = device_.kernels;
    device_.for_each_row(x.count, [&](int row) {
      float* result = out.row(row);
      if (!bias.empty()) kernels.subtract_mean(x.row(row), x.width, result);
      kernels.rms_norm(bias.empty() ? x.row(row) : result, gain.data(), x.width, epsilon, result);
      if (!bias.empty()) kernels.scale_and_add(result, 1, bias.data(), x.width, result);
      if (residual) kernels.scale_and_add(result, 1, residual->row(row), x.width, result);
    });
  });
}

void Program::linear(int out_slot, int x_slot, LinearLayer layer, std::optional<int> routes_slot,
                     std::optional<int> residual_slot) {
  const Device::Turn turn(device_);
  Rows &out = slot(out_slot), &x = slot(x_slot);
  const Rows *residual = residual_for(out, residual_slot),
             *routes = routes_slot ? &slot(*routes_slot) : nullptr;
  require_same_tokens(out, x);
  if (routes) require_routes(*routes, out);
  require(x.fanout == 1 || x.fanout == out.fanout, "the input has rows for other experts");
  require(routes ? is_dimension(layer.matrices.size()) : layer.matrices.size() == 1,
          "a layer has one matrix, or routes and several");
  for (const MatrixView& matrix : layer.matrices) {
    require(matrix.format == layer.matrices[0].format, "the experts of a layer differ in format");
    require(x.width == matrix.inputs, "the input does not fit the matrix");
    require(matrix.outputs == (layer.gated ? round_up(2 * out.width, kPanel) : out.width),
            "the output does not fit the matrix");
  }
  fit(layer.bias, layer.matrices[0].outputs, true);
  operations_.push_back([this, &out, &x, layer = std::move(layer), routes, residual] {
    linear_.run(layer, x, routes, residual, out);
  });
}

void Program::soft_cap(int out_slot, int x_slot, float cap) {
  const Device::Turn turn(device_);
  Rows &out = slot(out_slot), &x = slot(x_slot);
  require_same_shape(out, x);
  operations_.push_back([this, &out, &x, cap] {
    device_.pool.for_each(
        x.count, [&](int row, int) { device_.kernels.soft_cap(x.row(row), cap, x.width, out.row(row)); });
  });
}

void Program::route(int out_slot, int logits_slot, bool normalized) {
  const Device::Turn turn(device_);
  Rows &out = slot(out_slot), &logits = slot(logits_slot);
  require_same_tokens(out, logits);
  require(&out != &logits && out.fanout == 1 && logits.fanout == 1 && out.width % 2 == 0 &&
              out.width / 2 <= logits.width,
          "the routes do not fit the experts");
  operations_.push_back(
      [this, &out, &logits, normalized] { route_tokens(device_, logits, normalized, out); });
}

void Program::mix_experts(int out_slot, int results_slot, int routes_slot, std::optional<int> residual_slot) {
  const Device::Turn turn(device_);
  Rows &out = slot(out_slot), &results = slot(results_slot), &routes = slot(routes_slot);
  const Rows* residual = residual_for(out, residual_slot);
  require_routes(routes, results);
  require_same_tokens(out, results);
  require(out.fanout == 1 && out.width == results.width, "the slot does not fit the experts' results");
  operations_.push_back([this, &out, &results, &routes, residual] {
    elinvar::mix_experts(device_, results, routes, residual, out);
  });
}

void Program::rotary_angles(int out_slot, std::vector<float> frequencies, float scale) {
  const Device::Turn turn(device_);
  Rows& out = slot(out_slot);
  require(static_cast<size_t>(out.width) == 2 * frequencies.size() && has_every_token(out),
          "the slot does not fit the angles");
  operations_.push_back([this, &out, frequencies = std::move(frequencies), scale] {
    device_.for_each_row(out.count, [&](int row) {
      elinvar::rotary_angles(positions_[row], frequencies, scale, out.row(row));
    });
  });
}

void Program::attention(int out_slot, int qkv_slot, std::optional<int> angles_slot, AttentionLayer layer) {
  const Device::Turn turn(device_);
  Rows &out = slot(out_slot), &qkv = slot(qkv_slot);
  const Rows* angles = angles_slot ? &slot(*angles_slot) : nullptr;
  require(layer.group >= 0 && static_cast<size_t>(layer.group) < caches_.size(), "no such cache group");
  KvCache& cache = caches_[layer.group];
  const CacheShape& shape = cache.shape;
  require(has_every_token(out) && has_every_token(qkv), "attention needs every row");
  require(!angles || (has_every_token(*angles) && angles->width % 2 == 0 && angles->width <= shape.head_dim),
          "the angles do not fit the heads");
  require(layer.layer >= 0 && layer.layer < shape.layers, "the cache has no such layer");
  require(layer.heads > 0 && layer.heads <= 4096 && layer.heads % shape.kv_heads == 0,
          "the query heads must be a multiple of the KV heads");
  require(out.width == layer.heads * shape.head_dim &&
              qkv.width == out.width + 2 * shape.kv_heads * shape.head_dim,
          "the slots do not fit the attention heads");
  fit(layer.query_weight, shape.head_dim, true), fit(layer.key_weight, shape.head_dim, true);
  paused_at_.reset();
  cache.window = greater(cache.window, layer.window > 0 ? layer.window : kMaxDimension);
  operations_.push_back([this, &cache, &out, &qkv, angles, layer = std::move(layer)] {
    run_attention(device_, cache, layer, spans_, qkv, angles, out, faults_.data());
  });
}

void Program::output_rows(int out_slot, int x_slot) {
  const Device::Turn turn(device_);
  Rows &out = slot(out_slot), &x = slot(x_slot);
  require(out.outputs_only && out.fanout == 1 && has_every_token(x) && out.width == x.width,
          "the slot does not fit the output rows");
  operations_.push_back([this, &out, &x] {
    for (int row = 0; row < out.count; ++row) std::copy_n(x.row(output_rows_[row]), x.width, out.row(row));
  });
}

}  // namespace elinvar
