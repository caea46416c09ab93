// A kernel set with the threads that run it.
#pragma once

#include <memory>
#include <mutex>
#include <stdexcept>
#include <string>
#include <vector>

#include "kernel_set.h"
#include "thread_pool.h"

namespace elinvar {

inline void require(bool condition, const char* message) {
  if (!condition) throw std::invalid_argument(message);
}

// Bounds every width and count that comes from outside, so that their products cannot overflow.
constexpr int kMaxDimension = 1 << 24;

inline bool is_dimension(int64_t size) { return size > 0 && size <= kMaxDimension; }

template <class T> const T* data_or_null(const std::vector<T>& items) {
  return items.empty() ? nullptr : items.data();
}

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

// The sets that this processor can run, fastest first.
std::vector<const KernelSet*> supported_kernel_sets();

struct Device {
  Device(const KernelSet& kernel_set, int threads);
  Device(const std::string& kernel_set, int threads);

  // Makes each thread's scratch this large, before a loop in which allocation must not fail.
  void reserve_scratch(size_t floats) {
    for (Scratch& own : scratch) own.reserve<float>(floats);
  }

  // Calls `body(row)` for light work, a few rows to an item: fewer would cost more to hand over than to do.
  template <class Body> void for_each_row(int rows, const Body& body) {
    constexpr int kRowsPerItem = 4;
    pool.for_each(ceil_div(rows, kRowsPerItem), [&](int item, int) {
      for (int row = item * kRowsPerItem; row < lesser(rows, (item + 1) * kRowsPerItem); ++row) body(row);
    });
  }

  // Held for the length of any call that uses the device.
  class Turn {
   public:
    explicit Turn(Device& device) : lock_(device.busy_) {}

   private:
    std::lock_guard<std::mutex> lock_;
    StandardFloatMode mode_;
  };

  const KernelSet& kernels;
  ThreadPool pool;
  std::vector<Scratch> scratch;

 private:
  std::mutex busy_;
};

}  // namespace elinvar
