// The list of weight formats, compiled for each instruction set. Its order means nothing.
//
// A format is a struct of traits in a header of its own:
//   kLayout      its name and sizes (weight_format.h)
//   pack_panel   turns 64 rows of a checkpoint into a panel
//   Tile         the arithmetic that it shares with formats of its kind: FloatTile or IntegerTile,
//                each of which names the further traits that it reads. kernels/panel.h says what a
//                new kind of tile provides.
#include "formats/bf16.h"
#include "formats/f16.h"
#include "formats/f32.h"
#include "formats/int4.h"
#include "formats/int8.h"
#include "formats/mxfp4.h"
#include "formats/q4_0.h"
#include "formats/q8_0.h"
#include "kernels/panel.h"

namespace elinvar::ELINVAR_ISA {
namespace {

template <class Format> constexpr WeightFormat describe() {
  WeightFormat format{Format::kLayout,          nullptr,
                      Format::pack_panel,       read_row<Format>,
                      Format::Tile::pack_input, multiply_panel<Format>};
  if constexpr (Format::kLayout.input_scales) format.measure_inputs = Format::measure_inputs;
  return format;
}

constexpr WeightFormat kFormats[] = {
    describe<F32>(),  describe<F16>(),  describe<Bf16>(), describe<Int8>(),
    describe<Int4>(), describe<Q8_0>(), describe<Q4_0>(), describe<Mxfp4>(),
};

}  // namespace

FormatList list_formats() { return {kFormats, sizeof kFormats / sizeof *kFormats}; }

}  // namespace elinvar::ELINVAR_ISA
