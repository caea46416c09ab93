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

  // Calls `body(row)` for light work on each of a slot's rows.
  template <class Body> void for_each_row(const Rows& rows, const Body& body) {
    const int per_item = rows_per_item(rows.count, rows.width);
    pool.for_each(ceil_div(rows.count, per_item), [&](int item, int) {
      for (int row = item * per_item; row < lesser(rows.count, (item + 1) * per_item); ++row) body(row);
    });
  }

  // Calls `body(row, first column, columns)` for elementwise work, so that threads can share a row of logits.
  template <class Body> void for_each_piece(const Rows& rows, const Body& body) {
    constexpr int kPiece = 2 * kLeastFloatsToShare;
    const int pieces = ceil_div(rows.width, kPiece);
    if (pieces == 1) return for_each_row(rows, [&](int row) { body(row, 0, rows.width); });
    require(int64_t{rows.count} * pieces <= INT32_MAX, "the batch is too large for this slot");
    pool.for_each(rows.count * pieces, [&](int item, int) {
      const int first = item % pieces * kPiece;
      body(item / pieces, first, lesser(kPiece, rows.width - first));
    });
  }

  // The rows of light work that make one item.
  static int rows_per_item(int rows, int width) {
    if (int64_t{rows} * width <= kLeastFloatsToShare) return greater(1, rows);
    return ceil_div(kFloatsPerItem, width);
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
  // Light work on so many takes about as long as it does to start and join the threads.
  static constexpr int kLeastFloatsToShare = 4096;
  // About a microsecond of it. Less would cost more to hand over than to do.
  static constexpr int kFloatsPerItem = 2048;

  std::mutex busy_;
};

}  // namespace elinvar
