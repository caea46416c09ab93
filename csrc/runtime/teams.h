// The threads of each NUMA node, and the memory that lies there.
#pragma once

#include <cstdint>
#include <vector>

namespace elinvar {

// A huge page, which can lie on one node only.
constexpr size_t kStripeBytes = 2 << 20;

// Threads are numbered team by team. Weights are striped over the teams by address, in proportion to their
// threads. So one rule places every matrix, however small, and an address tells who should read it.
class Teams {
 public:
  // Throws unless each has a thread, and all have at most 1,024.
  explicit Teams(const std::vector<int>& sizes);

  int count() const { return static_cast<int>(firsts_.size()) - 1; }
  int threads() const { return firsts_.back(); }
  int first_thread(int team) const { return firsts_[team]; }
  int size(int team) const { return firsts_[team + 1] - firsts_[team]; }

  // The team on whose node this address should lie.
  int home_of(uintptr_t address) const { return stripes_[address / kStripeBytes % stripes_.size()]; }

 private:
  std::vector<int> firsts_;
  std::vector<int> stripes_;  // One cycle of them.
};

}  // namespace elinvar
