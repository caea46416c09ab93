// An instruction set, with the threads that run its kernels.
#pragma once

#include <mutex>
#include <vector>

#include "isa/dispatch.h"
#include "runtime/checks.h"
#include "runtime/rows.h"
#include "runtime/thread_pool.h"

namespace elinvar {

class Device {
 public:
  // Each team's threads are then started with `pool.start`.
  Device(Isa isa, Teams teams) : isa(isa), pool(std::move(teams)), scratch(pool.size()) {}

  Device(Isa isa, int threads) : Device(isa, Teams({threads})) { pool.start(0); }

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

  // Tells a profile how many bytes of weights, keys, values or state the next loop reads.
  void count_reads(uint64_t bytes) {
    if (pool.profile) pool.profile->add_bytes(bytes);
  }

  // Held for the length of any call that uses the device. It also sets the float mode.
  class Lock {
   public:
    explicit Lock(Device& device) : lock_(device.busy_) {}

   private:
    std::lock_guard<std::mutex> lock_;
    StandardFloatMode mode_;
  };

  const Isa isa;
  ThreadPool pool;
  std::vector<Scratch> scratch;  // One for each thread.

 private:
  std::mutex busy_;
};

}  // namespace elinvar
