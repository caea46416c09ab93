// A weight format, as portable code sees it. One layout serves every instruction set.
//
//   matrix   its panels; then, with `input_scales`, an f32 for each input
//   panel    the tiles of 64 outputs; then, with `channel_scales`, an f32 for each output
//   tile     64 outputs by `tile_inputs` inputs, as the format's own header describes
//
// Outputs and inputs are padded with zeros to whole tiles. registry.cpp says how to add a format.
#pragma once

#include "formats/sizes.h"
#include "isa/dispatch.h"

namespace elinvar {

enum class FloatType { none, f32, f16, bf16 };

// The unit of a checkpoint's row: one float, or one quantized block.
struct SourceBlock {
  int weights = 0;
  int bytes = 0;
  FloatType float_type = FloatType::none;
  // Where a GGUF block's scales lie, in bytes: f16s, or one byte of exponent. Any bits are valid in the rest.
  int scales_begin = 0, scales_end = 0;
  bool float_scale = false;  // The block begins with an f32 scale instead.
};

struct FormatLayout {
  const char* name;  // Converted models store it.
  int tile_inputs = kGroup;
  size_t tile_bytes;
  bool channel_scales = false;  // They multiply the finished sums.
  bool input_scales = false;    // They were divided out of the weights, and multiply the inputs.
  SourceBlock source = {};      // Empty in a format that is quantized from floats.
};

struct WeightFormat;

// A packed matrix, [outputs, inputs].
struct MatrixView {
  const uint8_t* data;
  const WeightFormat* format;
  int outputs, inputs;
};

// Rows of a checkpoint. A null row is zeros.
struct SourceRows {
  const void* const* rows;
  SourceBlock block;
  int inputs;
};

// The scale of a run of inputs that were rounded to int8.
struct InputScale {
  float scale;
  int32_t offset;  // What the instruction set's dot product is short by, if anything.
};

// The shortest such run in any format.
constexpr int kMinScaleRun = 32;

// A block of a linear layer's input, in the form that its format multiplies: at most 4 bytes an input.
struct PackedRows {
  void* values;        // [tile][row][input]
  InputScale* scales;  // [tile][row][run]
  int rows;
};

// The place of one row in such a block.
struct PackedRow {
  const PackedRows* block;
  int row;
};

// Rows that pass over a tile of weights together. Their 24 KiB of sums stay in the L1 cache.
constexpr int kRowBlock = 96;

// `gelu` is the tanh form, `gelu_erf` the exact one, and `relu2` is ReLU, squared.
enum class Activation { none, silu, gelu, relu2, gelu_erf, relu, tanh };

// Turns a gated SiLU into gpt-oss's: with gates at most `limit` and values within it,
// gate * sigmoid(alpha * gate) * (value + 1).
struct Clamp {
  float limit, alpha;
};

// One panel of a linear layer, for a block of at most `kRowBlock` rows.
struct PanelTask {
  MatrixView matrix;
  PackedRows input;
  int panel;
  bool gated;             // The panel holds 32 gates, then the 32 values that they gate.
  Activation activation;  // Of the gates, or else of every output.
  const Clamp* clamp;     // Optional.
  const int* out_rows;    // Where each input row's results go.
  const float* bias;      // Optional, in the matrix's order.
  const float* deltas;    // Optional, [input row][kPanel]: what adapters add.
  const float* values;    // Optional, laid out as `out`: what the outputs gate, if another matrix gave it.
  const float* residual;  // Optional, laid out as `out`.
  float* out;
  size_t stride;
};

// A layout with one instruction set's kernels for it.
struct WeightFormat : FormatLayout {
  // With `input_scales`: finds those of one group of inputs, from `count` source rows.
  void (*measure_inputs)(const SourceRows& source, int count, int group, float* scales);
  // Packs the first 64 source rows. The matrix's input scales must be in place.
  void (*pack_panel)(const SourceRows& source, const MatrixView& matrix, uint8_t* panel);
  // Unpacks one row, for an embedding table.
  void (*read_row)(const MatrixView& matrix, int row, float* out);
  // Packs these columns of one row of activations, and stores them in `count` places. They begin at a group.
  void (*pack_input)(const float* x, const MatrixView& matrix, Range columns, const PackedRow* places,
                     int count);
  void (*multiply_panel)(const PanelTask& task);
};

struct FormatList {
  const WeightFormat* formats;
  size_t count;
};

ELINVAR_DOT_KERNEL(list_formats, FormatList());

// The index of a row's part of one tile, within its block.
static constexpr size_t slot_of(const PackedRow& place, int tile) {
  return static_cast<size_t>(tile) * place.block->rows + place.row;
}

static constexpr bool quantizes(const FormatLayout& format) { return format.source.weights == 0; }

static constexpr bool is_float(const FormatLayout& format) {
  return format.source.float_type != FloatType::none;
}

static constexpr size_t source_bytes(const SourceBlock& block, int inputs) {
  return static_cast<size_t>(inputs / block.weights) * block.bytes;
}

static constexpr size_t panel_bytes(const FormatLayout& format, int inputs) {
  const size_t scales = format.channel_scales ? kPanel * sizeof(float) : 0;
  return ceil_div(inputs, format.tile_inputs) * format.tile_bytes + scales;
}

static constexpr size_t panels_end(const MatrixView& matrix) {
  return ceil_div(matrix.outputs, kPanel) * panel_bytes(*matrix.format, matrix.inputs);
}

static constexpr size_t matrix_bytes(const MatrixView& matrix) {
  const size_t scales = matrix.format->input_scales ? round_up(matrix.inputs, kGroup) * sizeof(float) : 0;
  return panels_end(matrix) + scales;
}

// Null in a format that has none.
static inline const float* input_scales(const MatrixView& matrix) {
  if (!matrix.format->input_scales) return nullptr;
  return reinterpret_cast<const float*>(matrix.data + panels_end(matrix));
}

}  // namespace elinvar
