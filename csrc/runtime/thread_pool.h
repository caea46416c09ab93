// Fork and join for loops that last microseconds.
#pragma once

#include <atomic>
#include <cstdint>
#include <optional>
#include <thread>
#include <vector>

#include "runtime/profile.h"
#include "runtime/teams.h"

namespace elinvar {

// Selects round-to-nearest with subnormals for its lifetime, whatever another library has set.
class StandardFloatMode {
 public:
  StandardFloatMode();
  ~StandardFloatMode();

 private:
  uint64_t saved_;
};

// Each thread starts on its own run of items, so its reads are sequential, and then takes items from the
// ends of the others' runs, in its own team first. A loop is over when its items are, not when every thread
// has turned up: a thread on a slow core, or one that has lost its core, delays at most one item.
// Idle threads only spin: prefetching the next loop's weights meanwhile was measured to gain nothing.
class ThreadPool {
 public:
  // The caller of each loop is thread 0. Until `start`, it does the others' items too.
  explicit ThreadPool(Teams teams);
  ~ThreadPool();

  // Starts a team's threads, once. They inherit the processors that the calling thread may run on.
  void start(int team);

  int size() const { return teams.threads(); }

  // The threads that an operation should divide its work for.
  int planned_size() const { return profile ? profile->threads : size(); }

  // Calls `body(item, thread)` for every item. One caller at a time; `body` must not throw.
  template <class Body> void for_each(int items, const Body& body) {
    if (profile) return profile->record(items, body);
    if (items <= 1 || size() == 1) {
      for (int item = 0; item < items; ++item) body(item, 0);
      return;
    }
    begin(items, body);
    deal(0, items, 0, size());
    finish();
  }

  // The same for items that read weights. Each is offered first to the team that has `weights_of(item)`.
  template <class Weights, class Body>
  void for_each_near(int items, const Weights& weights_of, const Body& body) {
    if (teams.count() == 1 || items <= 1 || profile) return for_each(items, body);
    homes_.resize(items);
    for (int item = 0; item < items; ++item)
      homes_[item] = teams.home_of(reinterpret_cast<uintptr_t>(weights_of(item)));
    sort_by_home();
    const auto in_order = [&body, order = order_.data()](int place, int thread) {
      body(order[place], thread);
    };
    begin(items, in_order);
    for (int team = 0, first = 0; team < teams.count(); first = ends_[team++])
      deal(first, ends_[team], teams.first_thread(team), teams.size(team));
    finish();
  }

  const Teams teams;
  std::optional<Profile> profile;  // While there is one, loops run on the caller alone, and are recorded.

 private:
  // Each has a line to itself, and a neighbour that the processor may fetch with it.
  struct alignas(128) Word {
    std::atomic<uint64_t> value{0};
  };

  template <class Body> void begin(int items, const Body& body) {
    body_ = &body;
    call_ = [](const void* erased, int item, int thread) {
      (*static_cast<const Body*>(erased))(item, thread);
    };
    items_ += items;
  }

  void sort_by_home();
  void deal(int first_item, int end_item, int first_thread, int threads);
  void finish();
  void work(int thread, int team, int loop);
  void drain(int thread, int owner);
  void serve(int thread, int team);

  // For each thread: the next item in the low half and the end in the high half, so one exchange claims
  // either.
  std::vector<Word> runs_;
  // The items that each thread has ever finished. With one count for all, they would queue for its line.
  std::vector<Word> finished_;
  const void* body_ = nullptr;
  void (*call_)(const void*, int, int) = nullptr;
  alignas(128) std::atomic<int> loops_{0};
  std::atomic<bool> stopping_{false};

  // Only the caller touches these.
  alignas(128) uint64_t items_ = 0;  // Of all loops so far.
  std::vector<int> homes_, order_, ends_;
  std::vector<bool> started_;
  std::vector<std::thread> workers_;
};

}  // namespace elinvar
