// Checks on what comes from outside. They throw what Python sees as ValueError.
#pragma once

#include <cstdint>
#include <stdexcept>

namespace elinvar {

inline void require(bool condition, const char* message) {
  if (!condition) throw std::invalid_argument(message);
}

// Bounds every width and count, so that their products cannot overflow.
constexpr int kMaxDimension = 1 << 24;

inline bool is_dimension(int64_t size) { return size > 0 && size <= kMaxDimension; }

}  // namespace elinvar
