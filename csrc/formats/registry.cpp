// The list of weight formats, compiled for each instruction set. Its order means nothing.
//
// A format is a struct of traits in a header of its own:
//   kLayout      its name and sizes (weight_format.h)
//   pack_panel   turns 64 rows of a checkpoint into a panel
//   Tile         the arithmetic that it shares with formats of its kind: FloatTile, IntegerTile or
//                BlockTile, each of which names the further traits that it reads. kernels/panel.h says what a
//                new kind of tile provides.
#include "formats/bf16.h"
#include "formats/f16.h"
#include "formats/f32.h"
#include "formats/fp8.h"
#include "formats/grouped.h"
#include "formats/int4.h"
#include "formats/int8.h"
#include "formats/iq4.h"
#include "formats/k_quants.h"
#include "formats/mxfp4.h"
#include "formats/q4_0.h"
#include "formats/q8_0.h"
#include "formats/small_blocks.h"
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
    describe<F32>(),
    describe<F16>(),
    describe<Bf16>(),
    describe<Int8>(),
    describe<Int4>(),
    describe<Q8_0>(),
    describe<Q4_0>(),
    describe<Mxfp4>(),
    describe<Q2_K>(),
    describe<Q3_K>(),
    describe<Q45_K<4>>(),
    describe<Q45_K<5>>(),
    describe<Q6_K>(),
    describe<Iq4Nl>(),
    describe<Iq4Xs>(),
    describe<Q4_1>(),
    describe<Q5_0>(),
    describe<Q5_1>(),
    describe<Grouped<4, 32>>(),
    describe<Grouped<4, 128>>(),
    describe<Grouped<8, 32>>(),
    describe<Grouped<8, 128>>(),
    describe<Fp8>(),
};

}  // namespace

FormatList list_formats() { return {kFormats, sizeof kFormats / sizeof *kFormats}; }

}  // namespace elinvar::ELINVAR_ISA
