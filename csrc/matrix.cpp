#include "matrix.h"

namespace elinvar {

MatrixView view_matrix(const uint8_t* data, size_t bytes, WeightFormat format, int outputs, int inputs) {
  require(is_dimension(outputs) && is_dimension(inputs), "a matrix's sizes must be from 1 to 2^24");
  const MatrixView matrix{data, format, outputs, inputs};
  require(bytes == matrix_bytes(matrix), "the packed data does not have the size of this matrix");
  require(reinterpret_cast<uintptr_t>(data) % alignof(float) == 0, "the packed data is not aligned");
  return matrix;
}

int packed_outputs(std::span<const SourceMatrix> parts, bool gated) {
  int64_t rows = 0;
  for (const SourceMatrix& part : parts) rows += part.rows;
  require(is_dimension(rows), "a matrix must have from 1 to 2^24 rows");
  require(!gated || (parts.size() == 2 && parts[0].rows == parts[1].rows),
          "a gated matrix has two equal parts");
  return gated ? round_up<int>(rows, kPanel) : rows;
}

// The source of each row of each panel.
static std::vector<const void*> arrange(std::span<const SourceMatrix> parts, WeightFormat source, int inputs,
                                        bool gated) {
  const size_t row_bytes = source_bytes(source, inputs);
  constexpr int kRun = kPanel / 2;
  std::vector<const void*> rows(round_up(packed_outputs(parts, gated), kPanel));
  int stacked = 0;
  for (size_t part = 0; part < parts.size(); ++part) {
    for (int row = 0; row < parts[part].rows; ++row, ++stacked) {
      const size_t place = gated ? row / kRun * kPanel + part * kRun + row % kRun : stacked;
      rows[place] = static_cast<const uint8_t*>(parts[part].data) + row * row_bytes;
    }
  }
  return rows;
}

void pack_matrix(Device& device, std::span<const SourceMatrix> parts, std::span<const SourceMatrix> whole,
                 WeightFormat source, int inputs, bool gated, WeightFormat format, std::span<uint8_t> out) {
  require(is_rotated(format) ? !is_integer(source) : format == source,
          "weights keep their format, unless floats are quantized");
  require(!is_gguf(source) || inputs % kHalfGroup == 0, "a row must be whole blocks");
  const MatrixView matrix = view_matrix(out.data(), out.size(), format, packed_outputs(parts, gated), inputs);

  const std::vector<const void*> rows = arrange(parts, source, inputs, gated),
                                 all = arrange(whole, source, inputs, gated);
  const int all_count = packed_outputs(whole, gated);

  const Device::Turn turn(device);
  if (input_scales(matrix)) {
    float* scales = reinterpret_cast<float*>(out.data() + panels_end(matrix));
    device.pool.for_each(ceil_div(inputs, kGroup), [&](int group, int) {
      device.kernels.measure_inputs({all.data(), source, inputs}, all_count, group, scales + group * kGroup);
    });
  }
  device.pool.for_each(ceil_div(matrix.outputs, kPanel), [&](int panel, int) {
    device.kernels.pack_panel({&rows[panel * kPanel], source, inputs}, matrix,
                              &out[panel * panel_bytes(format, inputs)]);
  });
}

}  // namespace elinvar
