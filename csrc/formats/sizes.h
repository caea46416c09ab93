// The sizes that every layout builds on. They are the same for every instruction set.
#pragma once

#include <cstddef>
#include <cstdint>

namespace elinvar {

// Outputs that are stored together: four AVX-512 vectors, the widest tile of any instruction set.
constexpr int kPanel = 64;
// Inputs that share a rotation and a scale. Common hidden sizes are multiples of 64, not of 128.
constexpr int kGroup = 64;
// Positions in a KV block: with 64-wide f16 heads, its keys and its values fill a 4 KiB page each.
constexpr int kBlock = 32;
// Partial sums kept by a reduction along a row, whatever the real vector width is.
constexpr int kSumLanes = 16;
constexpr int kCacheLine = 64;

struct Range {
  int begin, end;
};

// Helpers in this folder's portable headers are compiled into kernels too. They are static, so that
// the linker cannot hand an AVX-512 copy to code that runs anywhere.
template <class T> static constexpr T ceil_div(T value, T unit) { return (value + unit - 1) / unit; }
template <class T> static constexpr T round_up(T value, T unit) { return ceil_div(value, unit) * unit; }
template <class T> static constexpr T lesser(T a, T b) { return b < a ? b : a; }
template <class T> static constexpr T greater(T a, T b) { return b > a ? b : a; }

}  // namespace elinvar
