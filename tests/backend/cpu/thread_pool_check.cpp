// What test_thread_pool.py runs. Threads wait for each other, so no result depends on their speed.
#include <cstdio>
#include <string>

#include "runtime/thread_pool.h"

using namespace elinvar;

namespace {

void wait_for(const std::atomic<int>& count, int goal) {
  while (count < goal) std::this_thread::yield();
}

// The items that did not run exactly once, in loops of every size that follow each other closely.
int miscounted(ThreadPool& pool) {
  int wrong = 0;
  for (int loop = 0; loop < 2000; ++loop) {
    std::vector<int> runs(loop % 41);
    const auto body = [&](int item, int) { ++runs[item]; };
    if (loop % 2) {
      pool.for_each(runs.size(), body);
    } else {
      pool.for_each_near(runs.size(), [&](int item) { return item * loop * kStripeBytes / 3; }, body);
    }
    for (const int count : runs) wrong += count != 1;
  }
  return wrong;
}

// The items that a thread did which is so slow that it finishes its first after all others are done.
int done_by_slowest(ThreadPool& pool, int slowest) {
  constexpr int kItems = 200;
  std::atomic<int> done = 0, own = 0;
  pool.for_each(kItems, [&](int, int thread) {
    if (thread == slowest) {
      ++own;
      wait_for(done, kItems - 1);
    } else {
      wait_for(own, 1);
    }
    ++done;
  });
  return own;
}

// The items that read another team's weights, when all threads keep the same pace.
int read_remotely(ThreadPool& pool) {
  constexpr int kPanelsPerStripe = 4;
  const auto weights_of = [](int item) {
    return 5 * kStripeBytes + item * (kStripeBytes / kPanelsPerStripe);
  };
  std::atomic<int> begun = 0, remote = 0;
  pool.for_each_near(pool.size() * kPanelsPerStripe, weights_of, [&](int item, int thread) {
    const int home = pool.teams.home_of(weights_of(item));
    remote += thread < pool.teams.first_thread(home) || thread >= pool.teams.first_thread(home + 1);
    const int round = begun++ / pool.size();
    wait_for(begun, (round + 1) * pool.size());
  });
  return remote;
}

}  // namespace

int main(int argc, char** argv) {
  std::vector<int> sizes;
  for (int index = 1; index < argc; ++index) sizes.push_back(std::stoi(argv[index]));
  ThreadPool pool{Teams(sizes)};
  for (int team = 0; team < pool.teams.count(); ++team) pool.start(team);
  std::printf("miscounted %d\n", miscounted(pool));
  std::printf("slow_caller %d\n", done_by_slowest(pool, 0));
  std::printf("slow_worker %d\n", done_by_slowest(pool, pool.size() - 1));
  std::printf("remote %d\n", read_remotely(pool));
}
