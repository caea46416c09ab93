#include "runtime/thread_pool.h"

#include <chrono>
#include <numeric>

#include "runtime/checks.h"

#if defined(__x86_64__)
#include <xmmintrin.h>
#endif

namespace elinvar {
namespace {

// Longer than Python's work between two steps, so a busy engine's threads never sleep.
constexpr auto kSpinTime = std::chrono::milliseconds(1);
// About a microsecond of spinning between offers of the core to a thread that is waiting for it.
constexpr int kSpinsPerYield = 64;

#if defined(__x86_64__)
constexpr uint64_t kStandardMode = 0x1f80;
uint64_t float_mode() { return _mm_getcsr(); }
void set_float_mode(uint64_t mode) { _mm_setcsr(static_cast<unsigned>(mode)); }
void relax() { _mm_pause(); }
#elif defined(__aarch64__)
constexpr uint64_t kStandardMode = 0;
uint64_t float_mode() {
  uint64_t mode;
  asm volatile("mrs %0, fpcr" : "=r"(mode));
  return mode;
}
void set_float_mode(uint64_t mode) { asm volatile("msr fpcr, %0" : : "r"(mode) : "memory"); }
void relax() { asm volatile("isb"); }
#else
#error "Elinvar runs on x86-64 and 64-bit Arm"
#endif

template <class Done> bool spin_until(Done done) {
  for (int spin = 0; spin < kSpinsPerYield; ++spin) {
    if (done()) return true;
    relax();
  }
  std::this_thread::yield();
  return false;
}

}  // namespace

StandardFloatMode::StandardFloatMode() : saved_(float_mode()) { set_float_mode(kStandardMode); }
StandardFloatMode::~StandardFloatMode() { set_float_mode(saved_); }

ThreadPool::ThreadPool(Teams given)
    : teams(std::move(given)), runs_(size()), finished_(size()), started_(teams.count()) {}

ThreadPool::~ThreadPool() {
  stopping_ = true;
  ++loops_;
  loops_.notify_all();
  for (std::thread& worker : workers_) worker.join();
}

void ThreadPool::start(int team) {
  require(team >= 0 && team < teams.count() && !started_[team], "no such team is waiting to start");
  started_[team] = true;
  const int first = teams.first_thread(team);
  for (int thread = first; thread < first + teams.size(team); ++thread) {
    if (thread > 0) workers_.emplace_back([this, thread, team] { serve(thread, team); });
  }
}

// A counting sort, which leaves in `ends_` where each team's items end.
void ThreadPool::sort_by_home() {
  ends_.assign(teams.count(), 0);
  for (const int home : homes_) ++ends_[home];
  std::exclusive_scan(ends_.begin(), ends_.end(), ends_.begin(), 0);
  order_.resize(homes_.size());
  for (size_t item = 0; item < homes_.size(); ++item) order_[ends_[homes_[item]]++] = item;
}

// Gives each of these threads an equal run of these items. An empty run is not written: it is so already.
void ThreadPool::deal(int first_item, int end_item, int first_thread, int threads) {
  const uint64_t count = end_item - first_item;
  uint64_t begin = first_item;
  for (int index = 0; index < threads; ++index) {
    const uint64_t end = first_item + (count * (index + 1) + threads - 1) / threads;
    if (end > begin) runs_[first_thread + index].value.store(end << 32 | begin, std::memory_order_release);
    begin = end;
  }
}

void ThreadPool::finish() {
  const int loop = ++loops_;
  loops_.notify_all();
  work(0, 0, loop);
  const auto is_done = [this] {
    uint64_t total = 0;
    for (const Word& count : finished_) total += count.value.load(std::memory_order_acquire);
    return total == items_;
  };
  while (!spin_until(is_done)) {
  }
}

void ThreadPool::work(int thread, int team, int loop) {
  const int first = teams.first_thread(team);
  const int members = teams.size(team);
  const int strangers = size() - members;
  // In a newer loop, its own run must come first again.
  const auto is_current = [&] { return loops_.load(std::memory_order_relaxed) == loop; };
  for (int step = 0; step < members && is_current(); ++step)
    drain(thread, first + (thread - first + step) % members);
  for (int step = 0; step < strangers && is_current(); ++step)
    drain(thread, (first + members + (thread + step) % strangers) % size());
}

// A late thread may claim an item of a newer loop than the one it woke for. That is safe: it reads
// the body only after a claim, and a loop cannot end while a claim is uncounted.
void ThreadPool::drain(int thread, int owner) {
  std::atomic<uint64_t>& bounds = runs_[owner].value;
  uint64_t seen = bounds.load(std::memory_order_relaxed);
  uint64_t done = 0;
  for (;;) {
    const uint32_t next = static_cast<uint32_t>(seen);
    const uint32_t end = static_cast<uint32_t>(seen >> 32);
    if (next >= end) break;
    const uint64_t rest = owner == thread ? seen + 1 : seen - (uint64_t{1} << 32);
    if (!bounds.compare_exchange_weak(seen, rest, std::memory_order_acquire, std::memory_order_relaxed))
      continue;
    call_(body_, static_cast<int>(owner == thread ? next : end - 1), thread);
    ++done;
    seen = rest;
  }
  std::atomic<uint64_t>& count = finished_[thread].value;
  if (done) count.store(count.load(std::memory_order_relaxed) + done, std::memory_order_release);
}

void ThreadPool::serve(int thread, int team) {
  const StandardFloatMode mode;
  for (int seen = 0; !stopping_;) {
    const auto deadline = std::chrono::steady_clock::now() + kSpinTime;
    while (!spin_until([&] { return loops_.load(std::memory_order_relaxed) != seen; })) {
      if (std::chrono::steady_clock::now() > deadline) loops_.wait(seen);
    }
    seen = loops_;
    work(thread, team, seen);
  }
}

}  // namespace elinvar
