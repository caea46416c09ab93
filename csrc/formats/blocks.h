// The layout of block-quantized weights, which keep their values and their size. kernels/block_tile.h
// multiplies them.
//
// A tile is one block of each of 64 outputs. A block is a header of scales, and then `kBits` words for each
// step of 32 inputs. Every item is stored for many outputs side by side, so that one load fills a vector:
//   header   what lies `at` bytes into a block is [output], and begins `at * 64` bytes into the tile
//   step     [output / 16][word][16], in the order of use, which hardware prefetchers need
//
// A step's values are split into planes of 8, 4, 2 or 1 bits, the low bits first. A plane's word has
// four neighbouring inputs in its four bytes, and the following ones in those bytes' higher bits.
//
// A format derives from `Blocks`, and gives:
//   kRun                        inputs that share a scale: 16 or 32
//   kZero                       a constant that is subtracted from every level
//   kOffset                     what else is added, for each run
//   source_quad(block, step, i) the i-th four of a step's values in a checkpoint, one in each byte
//   pack_header(block, tile)    stores a checkpoint's scales
//   scales(tile, run)           reads them
#pragma once

#include "formats/weight_format.h"
#include "kernels/lanes.h"

namespace elinvar::ELINVAR_ISA {

constexpr int kStep = 32;

// A weight is scale * level + offset for a minimum, and scale * (level + offset) for a zero point.
enum class Offset { none, minimum, zero_point };

struct RunScales {
  Floats scale;
  Floats offset = {};
};

constexpr int low_plane(int bits) { return bits >= 8 ? 8 : bits >= 4 ? 4 : 2; }
constexpr uint32_t byte_mask(int bits) { return ((1u << bits) - 1) * 0x01010101; }

// So many bits of each of four bytes, from bit `shift` on.
ELINVAR_INLINE uint32_t bits_of_bytes(const uint8_t* bytes, int shift, int bits) {
  return load<uint32_t>(bytes) >> shift & byte_mask(bits);
}

// Where an output's first word lies, of the step that begins `at` bytes into its block.
constexpr size_t step_offset(unsigned at, unsigned bits, unsigned output) {
  return at * kPanel + output / 16 * bits * kCacheLine + output % 16 * 4;
}

// Reads a vector of outputs' items.
struct TileReader {
  const uint8_t* tile;
  int output;

  template <class T> ELINVAR_INLINE const T* items(int at) const {
    return reinterpret_cast<const T*>(tile + at * kPanel) + output;
  }
  ELINVAR_INLINE Words word(int at) const { return load<Words>(items<uint32_t>(at)); }
  ELINVAR_INLINE Floats half(int at) const { return load_f16(items<uint16_t>(at)); }
  ELINVAR_INLINE Floats signed_byte(int at) const { return load_int8(items<int8_t>(at)); }

  ELINVAR_INLINE Ints nibble(int at, unsigned index) const {
    return as_signed(word(at + index / 8 * 4) >> splat(index % 8 * 4) & 15);
  }

  // One of 16 integers of 6 bits, in three words. Each has five, and two bits of the last.
  ELINVAR_INLINE Ints six_bits(int at, unsigned index) const {
    static constexpr uint32_t kShifts[] = {0, 6, 12, 18, 24, 0, 6, 12, 18, 24, 0, 6, 12, 18, 24};
    static constexpr uint8_t kWords[] = {0, 0, 0, 0, 0, 4, 4, 4, 4, 4, 8, 8, 8, 8, 8};
    if (index < 15) return as_signed(word(at + kWords[index]) >> splat(kShifts[index]) & 63);
    return as_signed(word(at) >> 30 | word(at + 4) >> 30 << 2 | word(at + 8) >> 30 << 4);
  }

  // Four values of the step that begins at `at`, one in each byte.
  template <int Bits> ELINVAR_INLINE Words quad(int at, int index) const {
    constexpr int kLow = low_plane(Bits), kHigh = Bits - kLow;
    const uint8_t* words = tile + step_offset(at, Bits, output);
    const Words low =
        load<Words>(words + index * kLow / 8 * kCacheLine) >> (index * kLow % 8) & byte_mask(kLow);
    if constexpr (kHigh == 0) return low;
    const Words high = load<Words>(words + (kLow + index * kHigh / 8) * kCacheLine);
    const int shift = index * kHigh % 8 - kLow;
    return low | (high << greater(0, -shift) >> greater(0, shift) & byte_mask(kHigh) << kLow);
  }
};

// Writes one output's items.
struct TileWriter {
  uint8_t* tile;
  int output;

  template <class T> ELINVAR_INLINE void put(int at, T value) const {
    store(tile + at * kPanel + output * sizeof(T), value);
  }

  ELINVAR_INLINE void put_half(int at, const uint8_t* half) const { put(at, load<uint16_t>(half)); }

  ELINVAR_INLINE void put_negated_half(int at, const uint8_t* half) const {
    put<uint16_t>(at, load<uint16_t>(half) ^ 0x8000);
  }

  // Stores `field(0)` to `field(15)` for `six_bits`.
  template <class Field> ELINVAR_INLINE void put_six_bits(int at, Field field) const {
    ELINVAR_UNROLL
    for (int index = 0; index < 3; ++index) {
      uint32_t word = static_cast<uint32_t>(field(15)) >> 2 * index << 30;
      ELINVAR_UNROLL
      for (int i = 0; i < 5; ++i) word |= field(5 * index + i) << 6 * i;
      put(at + 4 * index, word);
    }
  }

  // Stores so many bits of a step's values, from bit `shift` on.
  template <int Bits> ELINVAR_INLINE void put_plane(size_t offset, const uint32_t* quads, int shift) const {
    ELINVAR_UNROLL
    for (int index = 0; index < Bits; ++index) {
      uint32_t word = 0;
      ELINVAR_UNROLL
      for (int i = 0; i < 8 / Bits; ++i)
        word |= (quads[index * 8 / Bits + i] >> shift & byte_mask(Bits)) << i * Bits;
      store(tile + offset + (shift + index) * kCacheLine, word);
    }
  }
};

template <class Format> struct BlockTile;

// What block formats have in common. `Format` is the one that derives from it.
template <class Format, int Bits, int HeaderBytes> struct Blocks {
  using Tile = BlockTile<Format>;
  static constexpr int kBits = Bits;
  static constexpr int kHeaderBytes = HeaderBytes;
  static constexpr int kRun = kStep;
  static constexpr int kZero = 0;
  static constexpr Offset kOffset = Offset::none;
  static constexpr int kLargest = (1 << Bits) - 1;  // Of the levels.

  // A format with a table replaces this, and `kLargest`.
  static ELINVAR_INLINE Words levels(Words values) { return values; }

  static constexpr FormatLayout layout(const char* name, SourceBlock source) {
    const size_t block_bytes = HeaderBytes + source.weights * Bits / 8;
    return {
        .name = name, .tile_inputs = source.weights, .tile_bytes = kPanel * block_bytes, .source = source};
  }

  static void pack_panel(const SourceRows& source, const MatrixView&, uint8_t* panel) {
    constexpr SourceBlock kSource = Format::kLayout.source;
    constexpr uint8_t kZeros[kSource.bytes] = {};
    for (int index = 0; index < source.inputs / kSource.weights; ++index) {
      for (int output = 0; output < kPanel; ++output) {
        const auto* row = static_cast<const uint8_t*>(source.rows[output]);
        pack_block(row ? row + index * kSource.bytes : kZeros,
                   {panel + index * Format::kLayout.tile_bytes, output});
      }
    }
  }

 private:
  static ELINVAR_INLINE void pack_block(const uint8_t* block, const TileWriter& tile) {
    constexpr int kLow = low_plane(Bits);
    Format::pack_header(block, tile);
    ELINVAR_NO_UNROLL
    for (int step = 0; step < Format::kLayout.tile_inputs / kStep; ++step) {
      uint32_t quads[kStep / 4];
      ELINVAR_UNROLL
      for (int i = 0; i < kStep / 4; ++i) quads[i] = Format::source_quad(block, step, i);
      const size_t offset = step_offset(HeaderBytes + step * Bits * 4, Bits, tile.output);
      tile.put_plane<kLow>(offset, quads, 0);
      if constexpr (Bits > kLow) tile.put_plane<Bits - kLow>(offset, quads, kLow);
    }
  }
};

}  // namespace elinvar::ELINVAR_ISA
