// Working memory, and the activations that live in it.
#pragma once

#include <vector>

#include "formats/sizes.h"

namespace elinvar {

// Zeroed, aligned working memory that only grows. Growing drops its contents.
class Scratch {
 public:
  template <class T> T* reserve(size_t count) {
    const size_t lines = ceil_div<size_t>(count * sizeof(T), sizeof(Line));
    if (lines > lines_.size()) {
      lines_ = {};
      lines_.resize(lines + lines / 8);
    }
    return data<T>();
  }
  template <class T> T* data() { return reinterpret_cast<T*>(lines_.data()); }

 private:
  struct alignas(kCacheLine) Line {
    unsigned char bytes[kCacheLine];
  };
  std::vector<Line> lines_;
};

// One slot of activations, [count][width], with each row padded to whole panels.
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
