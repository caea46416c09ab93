#include "runtime/thread_pool.h"

#include <chrono>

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

ThreadPool::ThreadPool(int threads) : runs_(threads) {
  try {
    for (int thread = 1; thread < threads; ++thread) workers_.emplace_back([this, thread] { serve(thread); });
  } catch (...) {
    stop();
    throw;
  }
}

ThreadPool::~ThreadPool() { stop(); }

void ThreadPool::stop() {
  stopping_ = true;
  ++loops_;
  loops_.notify_all();
  for (std::thread& worker : workers_) worker.join();
}

void ThreadPool::run(int items) {
  unfinished_.store(items, std::memory_order_relaxed);
  const uint64_t count = items;
  const uint64_t threads = size();
  for (uint64_t thread = 0; thread < threads; ++thread) {
    const uint64_t begin = (count * thread + threads - 1) / threads;
    const uint64_t end = (count * (thread + 1) + threads - 1) / threads;
    runs_[thread].bounds.store(end << 32 | begin, std::memory_order_release);
  }
  ++loops_;
  loops_.notify_all();
  work(0);
  while (!spin_until([this] { return unfinished_.load(std::memory_order_acquire) == 0; })) {
  }
}

// A late thread may claim an item of a newer loop than the one it woke for. That is safe: it reads
// the body only after a claim, and a loop cannot end while a claim is uncounted.
void ThreadPool::work(int thread) {
  int finished = 0;
  for (int offset = 0; offset < size(); ++offset) {
    std::atomic<uint64_t>& bounds = runs_[(thread + offset) % size()].bounds;
    uint64_t seen = bounds.load(std::memory_order_relaxed);
    for (;;) {
      const uint32_t next = static_cast<uint32_t>(seen);
      const uint32_t end = static_cast<uint32_t>(seen >> 32);
      if (next >= end) break;
      const uint64_t rest = offset == 0 ? seen + 1 : seen - (uint64_t{1} << 32);
      if (!bounds.compare_exchange_weak(seen, rest, std::memory_order_acquire, std::memory_order_relaxed))
        continue;
      call_(body_, static_cast<int>(offset == 0 ? next : end - 1), thread);
      ++finished;
      seen = rest;
    }
  }
  if (finished) unfinished_.fetch_sub(finished, std::memory_order_release);
}

void ThreadPool::serve(int thread) {
  const StandardFloatMode mode;
  for (int seen = 0; !stopping_;) {
    const auto deadline = std::chrono::steady_clock::now() + kSpinTime;
    while (!spin_until([&] { return loops_.load(std::memory_order_relaxed) != seen; })) {
      if (std::chrono::steady_clock::now() > deadline) loops_.wait(seen);
    }
    seen = loops_;
    work(thread);
  }
}

}  // namespace elinvar
