// What one forward pass is given, and the cache that it reads and extends.
#pragma once

#include <span>

#include "device.h"

namespace elinvar {

// Consecutive tokens of one sequence. The last `outputs` of them get logits.
struct Span {
  std::vector<int32_t> tokens;
  int position, outputs;
  std::vector<std::vector<int32_t>> tables;  // A block table for each cache group.
};

struct CacheShape {
  KvFormat format;
  int layers, kv_heads, head_dim;

  // A block holds all its layers' pages, so memory is touched only as blocks are used. The count
  // of pages is made odd, or one head's pages would all compete for the same cache sets.
  size_t block_bytes() const {
    require(layers >= 0 && layers <= 4096 && kv_heads > 0 && kv_heads <= 4096,
            "bad number of layers or KV heads");
    require(head_dim > 0 && head_dim <= 4096 && head_dim % 2 == 0,
            "the head size must be even, and at most 4096");
    if (layers == 0) return 0;
    return (static_cast<size_t>(layers) * kv_heads | 1) * page_layout(format, head_dim).bytes;
  }
};

struct KvCache {
  CacheShape shape;
  std::span<uint8_t> memory;
  int window = 0;  // The widest of its layers. 0 until one is recorded.
};

// One slot of activations: a row a token, each padded to whole panels.
struct Rows {
  int width;
  bool outputs_only;  // Has rows only for the tokens that get logits.
  int fanout;         // Rows for each token: more than one between the matrices of its experts.
  int count = 0;
  float* data = nullptr;
  Scratch storage = {};

  size_t stride() const { return round_up(width, kPanel); }
  float* row(int index) const { return data + index * stride(); }

  void resize(int rows) {
    count = 0;  // Stays so if the allocation fails.
    // A head need not start on a vector, and is read in whole ones.
    data = storage.reserve<float>(rows * stride() + kSumLanes);
    count = rows;
  }
};

}  // namespace elinvar
