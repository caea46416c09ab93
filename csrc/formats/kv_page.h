// The layout of the KV cache. One head of one layer in one block is a page:
//   keys [dimension][position], values [position][dimension], and for int8 32 + 32 f32 scales.
//
// Integer attention uses a page of either format as one of int8, in quads for the dot products:
//   keys [dimension / 4][position][4], plus 128; values [position / 4][dimension][4]; the scales.
//
// In latent attention a key's last dimensions are its value, so the page is
//   keys [position][dimension], and for int8 32 scales for the dimensions before the value, and 32 for it.
#pragma once

#include "formats/sizes.h"

namespace elinvar {

enum class KvFormat { f16, int8 };

struct PageLayout {
  KvFormat format;
  bool latent;
  int head_dim, value_dim;
  int padded_dim;     // The items that are stored for a key, or for a value.
  size_t part_bytes;  // Of the keys, or of the values.
  size_t values_at, scales_at, bytes;
};

// `latent_dim` is the size of a value that is part of its key, or 0.
static constexpr PageLayout page_layout(KvFormat format, int head_dim, int latent_dim) {
  const size_t item = format == KvFormat::f16 ? 2 : 1;
  const size_t scales = format == KvFormat::int8 ? 2 * kBlock * sizeof(float) : 0;
  // A value is read in whole vectors, from wherever it starts.
  const int padded_dim = round_up(head_dim - latent_dim + round_up(latent_dim, kSumLanes), kSumLanes);
  const size_t part = kBlock * item * padded_dim;
  if (latent_dim == 0)
    return {format, false, head_dim, head_dim, padded_dim, part, part, 2 * part, 2 * part + scales};
  const size_t values_at = (head_dim - latent_dim) * item;
  return {format, true, head_dim, latent_dim, padded_dim, part, values_at, part, part + scales};
}

}  // namespace elinvar
