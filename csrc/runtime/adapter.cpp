#include "runtime/adapter.h"

#include <cstring>

#include "runtime/checks.h"

namespace elinvar {
namespace {

// Turns [rows][columns] into [rows / Tile][columns][Tile].
template <int Tile, class Weight>
void transpose_tiles(const uint8_t* from, int rows, size_t columns, uint8_t* to) {
  for (int first = 0; first < rows; first += Tile) {
    const int height = lesser(Tile, rows - first);
    for (size_t column = 0; column < columns; ++column, to += Tile * sizeof(Weight)) {
      Weight tile[Tile] = {};
      for (int row = 0; row < height; ++row)
        std::memcpy(&tile[row], from + ((first + row) * columns + column) * sizeof(Weight), sizeof(Weight));
      std::memcpy(to, tile, sizeof tile);
    }
  }
}

template <class Weight> void pack(const Factors& factors, const uint8_t* a, const uint8_t* b, uint8_t* out) {
  transpose_tiles<kRankTile, Weight>(a, factors.rank, factors.inputs, out);
  transpose_tiles<kOutputTile, Weight>(b, factors.outputs, factors.rank, out + factors.b_offset(0));
}

}  // namespace

void check_factors(const Factors& factors) {
  require(factors.rank > 0 && factors.rank <= 4096, "an adapter's rank must be from 1 to 4096");
  require(is_dimension(factors.inputs) && is_dimension(factors.outputs),
          "a matrix's sizes must be from 1 to 2^24");
}

void pack_factors(Factors& factors, std::span<const uint8_t> a, std::span<const uint8_t> b,
                  std::span<uint8_t> out) {
  check_factors(factors);
  const size_t rank_bytes = factors.rank * factors.weight_bytes();
  require(a.size() == rank_bytes * factors.inputs && b.size() == rank_bytes * factors.outputs,
          "an adapter's matrices do not have their sizes");
  require(out.size() == factors.bytes(), "the packed data does not have the size of these matrices");
  require(reinterpret_cast<uintptr_t>(out.data()) % alignof(float) == 0, "the packed data is not aligned");
  (factors.is_bf16 ? pack<uint16_t> : pack<uint32_t>)(factors, a.data(), b.data(), out.data());
  factors.data = out.data();
}

}  // namespace elinvar
