// What several formats need to read a checkpoint's rows.
#pragma once

#include "formats/weight_format.h"
#include "kernels/groups.h"

namespace elinvar::ELINVAR_ISA {

// Group `index` of a row of floats. Sources are not padded, so the last group is copied.
inline void read_source_group(const SourceRows& source, int row, int index, Group& group) {
  const auto* start = static_cast<const uint8_t*>(source.rows[row]);
  const size_t item = source.block.bytes;
  const int count = start ? lesser(kGroup, source.inputs - index * kGroup) : 0;
  const uint8_t* from = start ? start + index * kGroup * item : nullptr;
  alignas(64) uint8_t padded[kGroup * 4];
  if (count < kGroup) {
    __builtin_memset(padded, 0, sizeof padded);
    if (count) __builtin_memcpy(padded, from, count * item);
    from = padded;
  }
  const auto* halves = reinterpret_cast<const uint16_t*>(from);
  const FloatType type = source.block.float_type;
  for (int i = 0; i < kGroupVectors; ++i) {
    if (type == FloatType::f32) {
      group[i] = load(from + i * sizeof(Floats));
    } else if (type == FloatType::f16) {
      group[i] = load_f16(halves + i * kWidth);
    } else {
      group[i] = load_bf16(halves + i * kWidth);
    }
  }
}

// The same group, divided by the optional input scales and then rotated (kernels/groups.h).
inline void read_rotated_group(const SourceRows& source, int row, int index, const float* input_scales,
                               Group& group) {
  read_source_group(source, row, index, group);
  if (input_scales) {
    for (int i = 0; i < kGroupVectors; ++i) group[i] /= load(input_scales + index * kGroup + i * kWidth);
  }
  hadamard(group);
  for (Floats& x : group) x *= 1.0f / kGroup;
}

// Packs float weights with their bits unchanged. `Run` holds the neighbouring inputs that stay together.
template <class Run> void pack_floats(const SourceRows& source, const MatrixView& matrix, uint8_t* panel) {
  constexpr size_t kRunsPerLine = kCacheLine / sizeof(Run);
  const void* const* rows = source.rows;
  const size_t row_bytes = source_bytes(source.block, source.inputs);
  const size_t runs = panel_bytes(*matrix.format, source.inputs) / (kPanel * sizeof(Run));
  for (size_t first = 0; first < runs; first += kRunsPerLine) {
    const size_t at = lesser(first * sizeof(Run), row_bytes);
    Run* const packed = reinterpret_cast<Run*>(panel) + first * kPanel;  // [kRunsPerLine][output]
    for (size_t output = 0; output < kPanel; ++output) {
      Run line[kRunsPerLine] = {};
      if (const auto* row = static_cast<const uint8_t*>(rows[output])) {
        if (at + sizeof line <= row_bytes) {
          __builtin_memcpy(line, row + at, sizeof line);
        } else {
          __builtin_memcpy(line, row + at, row_bytes - at);
        }
      }
      for (size_t i = 0; i < kRunsPerLine; ++i) store(packed + i * kPanel + output, line[i]);
    }
  }
}

// Eight of a block's 32 nibbles, as a tile stores them. In the block, the first 16 are the low ones.
inline uint32_t nibble_word(const uint8_t* values, int index) {
  const uint8_t* eight = values + index % 2 * 8;
  const int shift = index / 2 * 4;
  const uint32_t low = load<uint32_t>(eight) >> shift & 0x0f0f0f0f;
  const uint32_t high = load<uint32_t>(eight + 4) >> shift & 0x0f0f0f0f;
  return low | high << 4;
}

// Packs GGUF's blocks of one scale and 32 values into integer tiles, with their values unchanged.
// `Format::tile_word(values, index)` gives a block's values as the tile stores them, 4 bytes at a time.
template <class Format> void pack_blocks(const SourceRows& source, uint8_t* panel) {
  using Scale = typename Format::Scale;
  constexpr SourceBlock kSource = Format::kLayout.source;
  constexpr int kBlocksInTile = kGroup / kSource.weights;
  constexpr int kWords = kSource.weights * Format::kBits / 32;
  constexpr uint8_t kZeros[kSource.bytes] = {};
  const void* const* rows = source.rows;
  const int stored_blocks = source.inputs / kSource.weights;
  for (int index = 0; index < round_up(stored_blocks, kBlocksInTile); ++index) {
    const int run = index % kBlocksInTile;
    uint8_t* tile = panel + index / kBlocksInTile * Format::kLayout.tile_bytes;
    uint8_t* words = tile + run * kWords * kPanel * 4;
    uint8_t* scales = tile + Format::Tile::kScalesAt + run * kPanel * sizeof(Scale);
    for (size_t output = 0; output < kPanel; ++output) {
      const auto* row = static_cast<const uint8_t*>(rows[output]);
      const uint8_t* block = row && index < stored_blocks ? row + index * kSource.bytes : kZeros;
      store(scales + output * sizeof(Scale), load<Scale>(block));
      for (int word = 0; word < kWords; ++word)
        store(words + (word * kPanel + output) * 4, Format::tile_word(block + kSource.scales_end, word));
    }
  }
}

}  // namespace elinvar::ELINVAR_ISA
