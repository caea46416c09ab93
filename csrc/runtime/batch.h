// What one forward pass is given, and the cache that it reads and extends.
#pragma once

#include <span>
#include <vector>

#include "formats/kv_page.h"
#include "runtime/checks.h"

namespace elinvar {

// Consecutive tokens of one sequence. The last `outputs` of them get logits.
struct Span {
  std::vector<int32_t> tokens;
  int position, outputs;
  std::vector<std::vector<int32_t>> tables;  // A block table for each cache group.
};

// The spans of one run, with a row for each token.
struct Batch {
  std::vector<Span> spans;
  std::vector<int> tokens;       // [rows]
  std::vector<int> positions;    // [rows]
  std::vector<uint8_t> faults;   // [rows]: set where a key or a value could not be stored.
  std::vector<int> output_rows;  // The rows that get logits.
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

// The pool of one cache group.
struct KvCache {
  CacheShape shape;
  std::span<uint8_t> memory;  // [block][layer][KV head][page]
  int window = 0;             // The widest of the layers that use it; 0 if none does.
};

}  // namespace elinvar
