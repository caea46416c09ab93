// A LoRA adapter. It adds `scale * B (A x)` at sites: runs of a matrix's outputs that come from one module.
#pragma once

#include <span>
#include <vector>

#include "formats/sizes.h"
#include "kernels/low_rank.h"

namespace elinvar {

// One site's matrices, padded with zeros to whole tiles:
//
//   A   [rank / 16][input][16]
//   B   [output / 32][rank][32]
struct Factors {
  int rank = 0;
  int inputs = 0;
  int outputs = 0;
  float scale = 0;
  bool is_bf16 = false;
  const uint8_t* data = nullptr;

  size_t weight_bytes() const { return is_bf16 ? 2 : 4; }
  int padded_rank() const { return round_up(rank, kRankTile); }
  size_t a_offset(int tile, int input) const {
    return (static_cast<size_t>(tile) * inputs + input) * kRankTile * weight_bytes();
  }
  size_t b_offset(int tile) const {
    return a_offset(ceil_div(rank, kRankTile), 0) +
           static_cast<size_t>(tile) * rank * kOutputTile * weight_bytes();
  }
  size_t bytes() const { return b_offset(ceil_div(outputs, kOutputTile)); }
};

// Throws unless such factors can exist.
void check_factors(const Factors& factors);

// Fills `out`, which has `factors.bytes()`, from A as [rank][input] and B as [output][rank].
void pack_factors(Factors& factors, std::span<const uint8_t> a, std::span<const uint8_t> b,
                  std::span<uint8_t> out);

struct Adapter {
  std::vector<Factors> sites;

  // Null where it changes nothing.
  const Factors* at(size_t site) const {
    return site < sites.size() && sites[site].rank ? &sites[site] : nullptr;
  }
};

}  // namespace elinvar
