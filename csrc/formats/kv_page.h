// The layout of the KV cache. One head of one layer in one block is a page:
//   keys [dimension][position], values [position][dimension], and for int8 32 + 32 f32 scales.
#pragma once

#include "formats/sizes.h"

namespace elinvar {

enum class KvFormat { f16, int8 };

struct PageLayout {
  KvFormat format;
  int head_dim;
  int padded_dim;
  size_t values_at, scales_at, bytes;
};

static constexpr PageLayout page_layout(KvFormat format, int head_dim) {
  const size_t item = format == KvFormat::f16 ? 2 : 1;
  const int padded_dim = round_up(head_dim, kSumLanes);
  const size_t half = kBlock * item * padded_dim;
  const size_t scales = format == KvFormat::int8 ? 2 * kBlock * sizeof(float) : 0;
  return {format, head_dim, padded_dim, half, 2 * half, 2 * half + scales};
}

}  // namespace elinvar
