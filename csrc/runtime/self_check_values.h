// The self-check's seeded inputs, and the digest of its results.
#pragma once

#include <bit>
#include <vector>

#include "runtime/matrix.h"

namespace elinvar {

// Seeded values. Draw them in statements or inside braces, whose order is fixed; that of arguments is not.
class Random {
 public:
  uint64_t state() const { return state_; }

  uint32_t next() {
    state_ = state_ * 6364136223846793005 + 1442695040888963407;
    return state_ >> 32;
  }

  int below(int limit) { return next() % limit; }

  std::vector<float> floats(size_t count) {
    std::vector<float> values(count);
    for (float& value : values) value = static_cast<int32_t>(next()) * 0x1p-32f;
    return values;
  }

  // A checkpoint's bytes: random signs and mantissas, under exponents that keep the values below 1.
  std::vector<uint8_t> weights(const SourceBlock& block, size_t bytes) {
    if (block.float_type == FloatType::f32) return as_bytes(floats(bytes / 4));
    if (block.scales_end - block.scales_begin == 1) return with_exponents(block, bytes);
    std::vector<uint16_t> halves(bytes / 2);
    for (size_t i = 0; i < halves.size(); ++i) {
      const int offset = 2 * i % block.bytes;
      halves[i] = next();
      if (block.float_type == FloatType::bf16) halves[i] = (halves[i] & 0x81ff) | 0x3d00;
      if (block.float_type == FloatType::f16) halves[i] &= 0xb7ff;
      if (offset >= block.scales_begin && offset < block.scales_end) halves[i] &= 0x9fff;
      if (block.float_scale && offset == 2) halves[i] = (halves[i] & 0x81ff) | 0x3a00;
      if (block.float_scale && offset > 2)
        halves[i] &= block.weights == kGroup ? 0xf7f7 : 0xffff;  // No FP8 NaN.
    }
    return as_bytes(halves);
  }

  // An f32 matrix, which points into `packed`.
  MatrixView matrix(Device& device, int outputs, int inputs, std::vector<uint8_t>& packed) {
    const WeightFormat& format = find_format(device.isa, "f32");
    const std::vector<uint8_t> values = as_bytes(floats(outputs * inputs));
    const SourcePart parts[] = {{values.data(), outputs}};
    packed.resize(matrix_bytes({nullptr, &format, outputs, inputs}));
    pack_matrix(device, {parts, format, inputs, false}, parts, format, packed);
    return {packed.data(), &format, outputs, inputs};
  }

 private:
  // Blocks whose scale is one byte of exponent, from 2^-7 to 2^-4.
  std::vector<uint8_t> with_exponents(const SourceBlock& block, size_t size) {
    std::vector<uint8_t> bytes(size);
    for (uint8_t& byte : bytes) byte = next();
    for (size_t at = block.scales_begin; at < size; at += block.bytes) bytes[at] = 120 + bytes[at] % 4;
    return bytes;
  }

  template <class T> static std::vector<uint8_t> as_bytes(const std::vector<T>& items) {
    const auto* first = reinterpret_cast<const uint8_t*>(items.data());
    return {first, first + items.size() * sizeof(T)};
  }

  uint64_t state_ = 1;
};

struct Digest {
  uint64_t value = 0;

  void add(uint64_t word) { value = std::rotl((value ^ word) * 0x100000001b3, 23); }
  void add_float(float number) { add(std::bit_cast<uint32_t>(number)); }
};

}  // namespace elinvar
