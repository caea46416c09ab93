// How weights, activations and the KV cache lie in memory. One layout serves every instruction set.
#pragma once

#include <cstddef>
#include <cstdint>

namespace elinvar {

// Outputs that are stored together: four AVX-512 vectors, the widest tile of any kernel set.
constexpr int kPanel = 64;
// Inputs that share a rotation and a scale. Common hidden sizes are multiples of 64, not of 128.
constexpr int kGroup = 64;
// Inputs that share a scale in GGUF's formats.
constexpr int kHalfGroup = kGroup / 2;
// Positions in a KV block: with 64-wide f16 heads, its keys and its values fill a 4 KiB page each.
constexpr int kBlock = 32;
// Partial sums kept by a reduction along a row, whatever the real vector width is.
constexpr int kSumLanes = 16;
constexpr int kCacheLine = 64;

// These helpers are compiled once for each instruction set. Internal linkage keeps the linker from
// handing an AVX-512 copy to code that runs anywhere.
template <class T> static constexpr T ceil_div(T value, T unit) { return (value + unit - 1) / unit; }
template <class T> static constexpr T round_up(T value, T unit) { return ceil_div(value, unit) * unit; }
template <class T> static constexpr T lesser(T a, T b) { return b < a ? b : a; }
template <class T> static constexpr T greater(T a, T b) { return b > a ? b : a; }

// A matrix is a row of panels, and a panel is a row of tiles of 64 inputs by 64 outputs:
//   f32, f16   [input][output]
//   bf16       [input / 2][output][2]
//   int8       [input / 4][output][4], plus 128. After its tiles, a panel has 64 f32 scales.
//   int4       [input / 8][output][4], inputs 4 to 7 in the high nibbles; then 64 bf16 scales.
//   q8_0, q4_0 as int8 and int4, with GGUF's values; then 64 f16 scales for each half of the inputs.
// int8 and int4 hold Hadamard-rotated weights (see kernels/groups.h). After its panels, an int4
// matrix has an f32 scale for each input, which was divided out before the rotation.
enum class WeightFormat { f32, f16, bf16, int8, int4, q8_0, q4_0 };

static constexpr bool is_integer(WeightFormat format) { return format >= WeightFormat::int8; }
static constexpr bool is_gguf(WeightFormat format) { return format >= WeightFormat::q8_0; }
static constexpr bool is_rotated(WeightFormat format) { return is_integer(format) && !is_gguf(format); }
static constexpr bool has_nibbles(WeightFormat format) {
  return format == WeightFormat::int4 || format == WeightFormat::q4_0;
}

// Where an integer tile's own scales start.
static constexpr size_t scales_at(WeightFormat format) {
  return kPanel * kGroup / (has_nibbles(format) ? 2 : 1);
}

static constexpr size_t tile_bytes(WeightFormat format) {
  switch (format) {
    case WeightFormat::f32: return kPanel * kGroup * 4;
    case WeightFormat::int8: return kPanel * kGroup;
    case WeightFormat::int4: return scales_at(format) + kPanel * 2;
    case WeightFormat::q8_0:
    case WeightFormat::q4_0: return scales_at(format) + kPanel * 4;
    default: return kPanel * kGroup * 2;
  }
}

static constexpr size_t panel_bytes(WeightFormat format, int inputs) {
  const size_t scales = format == WeightFormat::int8 ? kPanel * sizeof(float) : 0;
  return ceil_div(inputs, kGroup) * tile_bytes(format) + scales;
}

// What a nibble stands for. Rotated weights are close to normal, so levels crowd around zero.
alignas(16) constexpr int8_t kInt4Levels[16] = {-127, -98, -77, -60, -45, -31, -18, -6,
                                                6,    18,  31,  45,  60,  77,  98,  127};

static constexpr int nibble_level(WeightFormat format, int nibble) {
  return format == WeightFormat::int4 ? kInt4Levels[nibble] : nibble - 8;
}

struct MatrixView {
  const uint8_t* data;
  WeightFormat format;
  int outputs, inputs;
};

static constexpr size_t panels_end(const MatrixView& matrix) {
  return ceil_div(matrix.outputs, kPanel) * panel_bytes(matrix.format, matrix.inputs);
}

static constexpr size_t matrix_bytes(const MatrixView& matrix) {
  const size_t scales =
      matrix.format == WeightFormat::int4 ? round_up(matrix.inputs, kGroup) * sizeof(float) : 0;
  return panels_end(matrix) + scales;
}

// Null for the formats that have none.
static inline const float* input_scales(const MatrixView& matrix) {
  if (matrix.format != WeightFormat::int4) return nullptr;
  return reinterpret_cast<const float*>(matrix.data + panels_end(matrix));
}

// A checkpoint's row is floats, or GGUF's blocks: an f16 scale, then 32 bytes or nibbles.
static constexpr size_t source_bytes(WeightFormat format, int inputs) {
  if (is_gguf(format)) return size_t{has_nibbles(format) ? 18u : 34u} * (inputs / kHalfGroup);
  return size_t{format == WeightFormat::f32 ? 4u : 2u} * inputs;
}

// A null row is zeros.
struct SourceRows {
  const void* const* rows;
  WeightFormat format;
  int inputs;
};

// A linear layer's input, as [group][row][64]: floats, or int8 with a `GroupScale` for each group
// (for GGUF's formats, for each half of one). A kernel set may spread the int8 over two planes of 64.
struct GroupScale {
  float scale;
  int32_t offset;  // What the kernel set's dot product is short by, if anything.
};

struct PackedRows {
  void* values;
  GroupScale* scales;
  int rows;
};

// One head of one layer in one block is a page:
//   keys [dimension][position], values [position][dimension], and for int8 32 + 32 f32 scales.
enum class KvFormat { f16, int8 };

struct PageLayout {
  KvFormat format;
  int head_dim;
  int padded_dim;
  size_t values_at, scales_at, bytes;
};

static constexpr PageLayout page_layout(KvFormat format, int head_dim) {
  const size_t item = format == KvFormat::f16 ? 2 : 1;
  const int padded_dim = round_up(head_dim, kSumLanes);
  const size_t half = kBlock * item * padded_dim;
  const size_t scales = format == KvFormat::int8 ? 2 * kBlock * sizeof(float) : 0;
  return {format, head_dim, padded_dim, half, 2 * half, 2 * half + scales};
}

}  // namespace elinvar
