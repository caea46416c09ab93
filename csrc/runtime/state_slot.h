// Where a recurrent operation finds its layer's state.
#pragma once

#include "runtime/op.h"

namespace elinvar {

class StateSlot {
 public:
  explicit StateSlot(Arguments& node)
      : group_(node.attribute<int>("group")),
        layer_(node.attribute<int>("layer")),
        cache_(node.context.cache<StateCache>(group_)) {
    require(layer_ >= 0 && layer_ < cache_.shape.layers, "the cache has no such layer");
  }

  const StateShape& shape() const { return cache_.shape; }

  float* source(const Span& span) const { return cache_.layer(span.tables[group_].front(), layer_); }
  float* target(const Span& span) const { return cache_.layer(span.tables[group_].back(), layer_); }
  float* snapshot(const Span& span, size_t checkpoint) const {
    return cache_.layer(span.tables[group_][1 + checkpoint], layer_);
  }

 private:
  const int group_, layer_;
  const StateCache& cache_;
};

// The row of each span's first token.
inline std::vector<int> first_rows(const Batch& batch) {
  std::vector<int> rows;
  int row = 0;
  for (const Span& span : batch.spans) {
    rows.push_back(row);
    row += span.tokens.size();
  }
  return rows;
}

}  // namespace elinvar
