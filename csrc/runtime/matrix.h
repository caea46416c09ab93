// Finds weight formats, and packs whole matrices.
#pragma once

#include <span>
#include <string>

#include "formats/weight_format.h"
#include "runtime/device.h"

namespace elinvar {

std::span<const WeightFormat> weight_formats(Isa isa);

// Throws if there is none of that name.
const WeightFormat& find_format(Isa isa, const std::string& name);

// Throws unless `data` has the size of such a matrix.
MatrixView view_matrix(std::span<const uint8_t> data, const WeightFormat& format, int outputs, int inputs);

// Consecutive rows from a checkpoint.
struct SourcePart {
  const void* data;
  int rows;
};

// A matrix in a checkpoint: its parts' rows, stacked. A gated one has two parts, gates and values,
// which are packed in alternating runs of half a panel, so that one panel holds all that its outputs need.
struct SourceMatrix {
  std::span<const SourcePart> parts;
  const WeightFormat& format;
  int inputs;
  bool gated;
};

int packed_outputs(const SourceMatrix& source);

// `source` may be some rows of `whole`, and is packed exactly as it would be within it.
void pack_matrix(Device& device, const SourceMatrix& source, std::span<const SourcePart> whole,
                 const WeightFormat& format, std::span<uint8_t> out);

}  // namespace elinvar
