// What one forward pass is given, and the cache that it reads and extends.
#pragma once

#include <span>
#include <variant>
#include <vector>

#include "formats/kv_page.h"
#include "formats/state_block.h"
#include "runtime/checks.h"

namespace elinvar {

struct Adapter;

// Consecutive tokens of one sequence. The last `outputs` of them get logits.
// backend/spans.py says what the other fields mean.
struct Span {
  std::vector<int32_t> tokens;
  int position, outputs;
  std::vector<std::vector<int32_t>> tables;  // A block table for each cache group.
  std::vector<int32_t> checkpoints = {};
  int drafts = 0;
  int pair_start = 0, unpooled = 0;
  const Adapter* adapter = nullptr;  // It must outlive the run.
};

// The spans of one run, with a row for each token.
struct Batch {
  std::vector<Span> spans;
  std::vector<int> tokens;               // [rows]
  std::vector<int> positions;            // [rows]
  std::vector<uint8_t> faults;           // [rows]: set where a key, a value or the state was not finite.
  std::vector<int> output_rows;          // The rows that get logits.
  std::vector<const Adapter*> adapters;  // [rows], or empty if no span has one.
};

struct CacheShape {
  KvFormat format;
  int layers, kv_heads, head_dim;
  int latent_dim = 0;  // If not 0, a key's last dimensions are its value.

  PageLayout page() const { return page_layout(format, head_dim, latent_dim); }

  // A block holds all its layers' pages, so memory is touched only as blocks are used. The count
  // of pages is made odd, or one head's pages would all compete for the same cache sets.
  size_t block_bytes() const {
    require(layers >= 0 && layers <= 4096 && kv_heads > 0 && kv_heads <= 4096,
            "bad number of layers or KV heads");
    require(head_dim > 0 && head_dim <= 4096 && head_dim % 2 == 0,
            "the head size must be even, and at most 4096");
    require(latent_dim >= 0 && latent_dim < head_dim, "a latent value must be smaller than its key");
    if (layers == 0) return 0;
    return (static_cast<size_t>(layers) * kv_heads | 1) * page().bytes;
  }
};

// The pool of one cache group.
struct KvCache {
  CacheShape shape;
  std::span<uint8_t> memory;  // [block][layer][KV head][page]
  int window = 0;             // The widest of the layers that use it; 0 if none does.
};

inline size_t block_bytes(const StateShape& shape) {
  require(shape.layers >= 0 && shape.layers <= 4096, "bad number of layers");
  require(is_dimension(shape.channels) && shape.taps >= 2 && shape.taps <= kMaxTaps,
          "a convolution needs channels, and from 2 to 64 taps");
  require(shape.heads >= 0 && shape.heads <= 4096, "bad number of heads");
  const int least = shape.heads > 0 ? 1 : 0;
  require(lesser(shape.key_dim, shape.value_dim) >= least && greater(shape.key_dim, shape.value_dim) <= 4096,
          "a head's state must have from 1 to 4096 keys and values");
  require(shape.max_drafts >= 0 && shape.max_drafts <= 4096, "bad number of drafts");
  return shape.layers * state_layout(shape).layer * sizeof(float);
}

// The pool of one group of recurrent layers.
struct StateCache {
  StateShape shape;
  std::span<uint8_t> memory;  // [block][layer]

  float* layer(int block, int index) const {
    const size_t before = static_cast<size_t>(block) * shape.layers + index;
    return reinterpret_cast<float*>(memory.data()) + before * state_layout(shape).layer;
  }
};

using Cache = std::variant<KvCache, StateCache>;

}  // namespace elinvar
