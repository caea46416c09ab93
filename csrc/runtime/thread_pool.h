// Fork and join for loops that last microseconds.
#pragma once

#include <atomic>
#include <cstdint>
#include <thread>
#include <vector>

namespace elinvar {

// Selects round-to-nearest with subnormals for its lifetime, whatever another library has set.
class StandardFloatMode {
 public:
  StandardFloatMode();
  ~StandardFloatMode();

 private:
  uint64_t saved_;
};

// Each thread starts on its own run of items, so its reads are sequential, and then takes items
// from the ends of the others' runs. A loop is over when its items are, not when every thread has
// turned up: a thread that has lost its core to another process delays at most one item.
// Idle threads only spin: prefetching the next loop's weights meanwhile was measured to gain nothing.
class ThreadPool {
 public:
  explicit ThreadPool(int threads);
  ~ThreadPool();

  int size() const { return static_cast<int>(runs_.size()); }

  // Calls `body(item, thread)` for every item. One caller at a time; `body` must not throw.
  template <class Body> void for_each(int items, const Body& body) {
    if (items <= 1 || size() == 1) {
      for (int item = 0; item < items; ++item) body(item, 0);
      return;
    }
    body_ = &body;
    call_ = [](const void* erased, int item, int thread) {
      (*static_cast<const Body*>(erased))(item, thread);
    };
    run(items);
  }

 private:
  // The next item in the low half and the end in the high half, so one exchange claims either.
  struct alignas(128) Run {
    std::atomic<uint64_t> bounds{0};
  };

  void run(int items);
  void work(int thread);
  void serve(int thread);
  void stop();

  std::vector<Run> runs_;
  std::vector<std::thread> workers_;
  const void* body_ = nullptr;
  void (*call_)(const void*, int, int) = nullptr;
  alignas(128) std::atomic<int> unfinished_{0};
  alignas(128) std::atomic<int> loops_{0};
  std::atomic<bool> stopping_{false};
};

}  // namespace elinvar
