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

#ifdef ELINVAR_PAIRS_ROWS
#include "kernels/pair_tiles.h"
#endif

namespace elinvar::ELINVAR_ISA {
namespace {

#ifdef ELINVAR_BASE_ISA
// Only the kernels that this set's dot products change. `list_formats` takes the rest from its base.
template <class Format> constexpr WeightFormat describe() {
  WeightFormat format{};
  if constexpr (Format::Tile::kHasIntegers) {
    format.pack_input = Format::Tile::pack_input;
#ifdef ELINVAR_PAIRS_ROWS
    format.multiply_panel = multiply_panel<InPairs<Format>>;
#else
    format.multiply_panel = multiply_panel<Format>;
#endif
  }
  return format;
}
#else
template <class Format> constexpr WeightFormat describe() {
  WeightFormat format{Format::kLayout,          nullptr,
                      Format::pack_panel,       read_row<Format>,
                      Format::Tile::pack_input, multiply_panel<Format>};
  if constexpr (Format::kLayout.input_scales) format.measure_inputs = Format::measure_inputs;
  return format;
}
#endif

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
constexpr size_t kCount = sizeof kFormats / sizeof *kFormats;

#ifdef ELINVAR_BASE_ISA
struct InheritedFormats {
  WeightFormat formats[kCount];

  InheritedFormats() {
    __builtin_memcpy(formats, ELINVAR_BASE_ISA::list_formats().formats, sizeof formats);
    for (size_t i = 0; i < kCount; ++i) {
      if (!kFormats[i].multiply_panel) continue;
      formats[i].pack_input = kFormats[i].pack_input;
      formats[i].multiply_panel = kFormats[i].multiply_panel;
    }
  }
};
#endif

}  // namespace

FormatList list_formats() {
#ifdef ELINVAR_BASE_ISA
  static const InheritedFormats inherited;  // Made by the first call, so only where this set can run.
  return {inherited.formats, kCount};
#else
  return {kFormats, kCount};
#endif
}

}  // namespace elinvar::ELINVAR_ISA
