// Measures what bounds any engine on this machine, and prints it as JSON. Usage: limits THREADS
#include <sys/mman.h>

#include <algorithm>
#include <chrono>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <thread>
#include <vector>

#define ELINVAR_INLINE inline __attribute__((always_inline))
#if defined(__AVX512VNNI__)
#include <immintrin.h>

#include "../csrc/isa/avx512.h"
#define IN_REGISTER "+v"
#elif defined(__AVXVNNI__)
#include <immintrin.h>

#include "../csrc/isa/avx_vnni.h"
#define IN_REGISTER "+x"
#elif defined(__AVX2__)
#include <immintrin.h>

#include "../csrc/isa/avx2.h"
#define IN_REGISTER "+x"
#else
#include <arm_neon.h>

#include "../csrc/isa/neon.h"
#define IN_REGISTER "+w"
#endif

namespace {

int threads;

// Units of work a second, in the median of several runs.
template <class Work> double rate(double units_per_thread, Work work) {
  std::vector<double> rates;
  for (int run = 0; run < 7; ++run) {
    const auto start = std::chrono::steady_clock::now();
    std::vector<std::thread> running;
    for (int thread = 0; thread < threads; ++thread) running.emplace_back(work, thread);
    for (std::thread& each : running) each.join();
    const std::chrono::duration<double> seconds = std::chrono::steady_clock::now() - start;
    rates.push_back(units_per_thread * threads / seconds.count());
  }
  std::sort(rates.begin(), rates.end());
  return rates[rates.size() / 2];
}

double bandwidth() {
  const size_t share = (size_t{1} << 30) / threads / 4096 * 4096;
  auto* memory = static_cast<char*>(
      mmap(nullptr, share * threads, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
#ifdef MADV_HUGEPAGE
  madvise(memory, share * threads, MADV_HUGEPAGE);
#endif
  std::memset(memory, 1, share * threads);
  return rate(4.0 * share, [=](int thread) {
    Words sum = {};
    for (int pass = 0; pass < 4; ++pass) {
      for (const char *line = memory + thread * share, *end = line + share; line < end; line += 64) {
        __builtin_prefetch(line + 4096);
        sum += *reinterpret_cast<const Words*>(line);
      }
    }
    asm volatile("" : IN_REGISTER(sum));
  });
}

// Enough independent sums to hide the latency, on operands that the compiler cannot see through.
template <class Sum, class Operand, class Step> double peak(int products_per_lane, Step step) {
  constexpr int kSums = 12, kRounds = 20'000'000;
  return rate(1.0 * kRounds * kSums * kWidth * products_per_lane, [=](int) {
    Sum sums[kSums] = {};
    Operand weights = {}, input = {};
    asm volatile("" : IN_REGISTER(weights));
    for (int round = 0; round < kRounds; ++round) {
#pragma GCC unroll 12
      for (Sum& sum : sums) {
        asm volatile("" : IN_REGISTER(input));
        sum = step(sum, weights, input);
      }
    }
#pragma GCC unroll 12
    for (Sum& sum : sums) asm volatile("" : IN_REGISTER(sum));
  });
}

}  // namespace

int main(int, char** argv) {
  threads = std::atoi(argv[1]);
  const double floats =
      peak<Floats, Floats>(1, [](Floats sum, Floats a, Floats b) { return fused(a, b, sum); });
  const double integers = peak<Ints, Words>(4, [](Ints sum, Words a, Words b) {
    Words planes[kInputPlanes];
    for (Words& plane : planes) plane = b;
    return dot_quads(sum, to_quads(a), planes);
  });
  std::printf("{\"bytes\": %.4g, \"float_products\": %.4g, \"int8_products\": %.4g}\n", bandwidth(), floats,
              integers);
}
