// Working memory, and the activations that live in it.
#pragma once

#include <cstdlib>
#include <memory>
#include <new>

#include "formats/sizes.h"

namespace elinvar {

// Zeroed, aligned working memory that only grows. Growing drops its contents.
class Scratch {
 public:
  template <class T> T* reserve(size_t count) {
    if (count * sizeof(T) > bytes_) grow(count * sizeof(T));
    return data<T>();
  }
  template <class T> T* data() {
    return reinterpret_cast<T*>(round_up<uintptr_t>(reinterpret_cast<uintptr_t>(memory_.get()), kCacheLine));
  }

 private:
  struct Free {
    void operator()(void* memory) const { std::free(memory); }
  };

  // calloc leaves new pages untouched. So a thread's scratch costs only what it uses, and lies on its node.
  void grow(size_t bytes) {
    bytes = round_up<size_t>(bytes + bytes / 8, kCacheLine);
    bytes_ = 0;
    memory_.reset();
    memory_.reset(std::calloc(bytes + kCacheLine - 1, 1));
    if (!memory_) throw std::bad_alloc();
    bytes_ = bytes;
  }

  std::unique_ptr<void, Free> memory_;
  size_t bytes_ = 0;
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
