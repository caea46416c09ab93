// Packing a whole weight matrix.
#pragma once

#include <span>

#include "device.h"

namespace elinvar {

// Consecutive rows from a checkpoint.
struct SourceMatrix {
  const void* data;
  int rows;
};

// Throws unless `bytes` is the size of such a matrix.
MatrixView view_matrix(const uint8_t* data, size_t bytes, WeightFormat format, int outputs, int inputs);

// Stacks the parts' rows. A gated matrix has two parts, gates and values, which take turns in
// runs of half a panel so that one panel holds all that its outputs need.
int packed_outputs(std::span<const SourceMatrix> parts, bool gated);

// `parts` may be some rows of `whole`, and are packed exactly as they would be within it.
void pack_matrix(Device& device, std::span<const SourceMatrix> parts, std::span<const SourceMatrix> whole,
                 WeightFormat source, int inputs, bool gated, WeightFormat format, std::span<uint8_t> out);

}  // namespace elinvar
