// A record of parallel regions, from which benchmarks/projection.py projects the speed on more cores.
#pragma once

#include <chrono>
#include <cstdint>
#include <string>
#include <vector>

namespace elinvar {

// One loop of the thread pool. Times are in seconds.
struct Region {
  std::string op;
  int node;        // The operation's place in its program, or -1 outside of one.
  double serial;   // Since the region before, whether spent in C++ or in Python.
  uint64_t bytes;  // Of weights, keys, values and state that it reads: what no cache holds.
  std::vector<float> tasks;
};

class Profile {
 public:
  explicit Profile(int threads) : threads(threads) {}

  // Names the regions that follow.
  void enter(std::string op, int node) {
    op_ = std::move(op);
    node_ = node;
  }

  // Counts towards the next region.
  void add_bytes(uint64_t bytes) { bytes_ += bytes; }

  // Runs a loop on the calling thread, so that no task is slowed by another.
  template <class Body> void record(int items, const Body& body) {
    const double serial = lap();
    Region& region = regions.emplace_back(Region{op_, node_, serial, bytes_, std::vector<float>(items)});
    bytes_ = 0;
    lap();
    for (int item = 0; item < items; ++item) {
      body(item, 0);
      region.tasks[item] = lap();
    }
  }

  const int threads;  // What the operations divide their work for.
  std::vector<Region> regions;

 private:
  using Clock = std::chrono::steady_clock;

  double lap() {
    const Clock::time_point before = last_;
    last_ = Clock::now();
    return std::chrono::duration<double>(last_ - before).count();
  }

  std::string op_;
  int node_ = -1;
  uint64_t bytes_ = 0;
  Clock::time_point last_ = Clock::now();
};

}  // namespace elinvar
