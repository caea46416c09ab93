#include "runtime/matrix.h"

namespace elinvar {
namespace {

// The source of each row of each panel. Padding is null.
std::vector<const void*> arrange(const SourceMatrix& source) {
  constexpr int kRun = kPanel / 2;
  const size_t row_bytes = source_bytes(source.format.source, source.inputs);
  std::vector<const void*> rows(round_up(packed_outputs(source), kPanel));
  int stacked = 0;
  for (size_t index = 0; index < source.parts.size(); ++index) {
    const SourcePart& part = source.parts[index];
    for (int row = 0; row < part.rows; ++row, ++stacked) {
      const size_t output = source.gated ? row / kRun * kPanel + index * kRun + row % kRun : stacked;
      rows[output] = static_cast<const uint8_t*>(part.data) + row * row_bytes;
    }
  }
  return rows;
}

}  // namespace

std::span<const WeightFormat> weight_formats(Isa isa) {
  const FormatList list = kernels::list_formats(isa);
  return {list.formats, list.count};
}

const WeightFormat& find_format(Isa isa, const std::string& name) {
  for (const WeightFormat& format : weight_formats(isa)) {
    if (name == format.name) return format;
  }
  throw std::invalid_argument("there is no weight format " + name);
}

MatrixView view_matrix(std::span<const uint8_t> data, const WeightFormat& format, int outputs, int inputs) {
  require(is_dimension(outputs) && is_dimension(inputs), "a matrix's sizes must be from 1 to 2^24");
  // Rows of activations are padded to whole groups, and no further.
  require(round_up(inputs, kGroup) % format.tile_inputs == 0, "a row must be whole tiles");
  require(format.tile_inputs == kGroup || inputs % format.tile_inputs == 0, "a row must be whole blocks");
  const MatrixView matrix{data.data(), &format, outputs, inputs};
  require(data.size() == matrix_bytes(matrix), "the packed data does not have the size of this matrix");
  require(reinterpret_cast<uintptr_t>(data.data()) % alignof(float) == 0, "the packed data is not aligned");
  return matrix;
}

int packed_outputs(const SourceMatrix& source) {
  int64_t rows = 0;
  for (const SourcePart& part : source.parts) rows += part.rows;
  require(is_dimension(rows), "a matrix must have from 1 to 2^24 rows");
  if (!source.gated) return rows;
  require(source.parts.size() == 2 && source.parts[0].rows == source.parts[1].rows,
          "a gated matrix has two equal parts");
  return round_up<int>(rows, kPanel);
}

void pack_matrix(Device& device, const SourceMatrix& source, std::span<const SourcePart> whole,
                 const WeightFormat& format, std::span<uint8_t> out) {
  require(quantizes(format) ? is_float(source.format) : &format == &source.format,
          "weights keep their format, unless floats are quantized");
  const SourceBlock& block = source.format.source;
  const int inputs = source.inputs;
  require(inputs % block.weights == 0, "a row must be whole blocks");
  const MatrixView matrix = view_matrix(out, format, packed_outputs(source), inputs);

  const Device::Lock lock(device);
  if (format.input_scales) {
    const SourceMatrix all{whole, source.format, inputs, source.gated};
    const std::vector<const void*> rows = arrange(all);
    const int count = packed_outputs(all);
    float* scales = reinterpret_cast<float*>(out.data() + panels_end(matrix));
    device.pool.for_each(ceil_div(inputs, kGroup), [&](int group, int) {
      format.measure_inputs({rows.data(), block, inputs}, count, group, scales + group * kGroup);
    });
  }
  const std::vector<const void*> rows = arrange(source);
  device.pool.for_each(ceil_div(matrix.outputs, kPanel), [&](int panel, int) {
    format.pack_panel({&rows[panel * kPanel], block, inputs}, matrix,
                      &out[panel * panel_bytes(format, inputs)]);
  });
}

}  // namespace elinvar
