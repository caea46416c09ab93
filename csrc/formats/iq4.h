// GGUF's IQ4_NL and IQ4_XS: nibbles that index one table of 16 levels. See blocks.h.
#pragma once

#include "formats/small_blocks.h"

namespace elinvar::ELINVAR_ISA {

template <class Format, int HeaderBytes> struct Iq4 : Blocks<Format, 4, HeaderBytes> {
  static constexpr int kZero = 128;
  static constexpr int kLargest = 255;

  static ELINVAR_INLINE Words levels(Words nibbles) {
    alignas(16) static constexpr uint8_t kLevels[16] = {1,   24,  45,  63,  79,  93,  106, 118,
                                                        129, 141, 153, 166, 181, 197, 217, 241};
    return look_up_bytes(kLevels, nibbles);
  }
};

// Source: an f16, 16 bytes of nibbles.
struct Iq4Nl : Iq4<Iq4Nl, 2> {
  static constexpr FormatLayout kLayout = layout("iq4_nl", {.weights = 32, .bytes = 18, .scales_end = 2});

  static ELINVAR_INLINE uint32_t source_quad(const uint8_t* block, int, int i) {
    return nibble_quad(block + 2, i);
  }

  static ELINVAR_INLINE void pack_header(const uint8_t* block, const TileWriter& tile) {
    tile.put_half(0, block);
  }

  static ELINVAR_INLINE RunScales scales(const TileReader& tile, int) { return {tile.half(0)}; }
};

// Source: an f16; 2 bytes of high bits and 4 of nibbles, which are 8 scales plus 32; 128 bytes of nibbles.
struct Iq4Xs : Iq4<Iq4Xs, 8> {
  static constexpr FormatLayout kLayout = layout("iq4_xs", {.weights = 256, .bytes = 136, .scales_end = 2});

  static ELINVAR_INLINE uint32_t source_quad(const uint8_t* block, int step, int i) {
    return nibble_quad(block + 8 + 16 * step, i);
  }

  static ELINVAR_INLINE void pack_header(const uint8_t* block, const TileWriter& tile) {
    tile.put_half(0, block);
    tile.put(2, block[2]);
    tile.put(3, block[3]);
    tile.put(4, load<uint32_t>(block + 4));
  }

  static ELINVAR_INLINE RunScales scales(const TileReader& tile, int run) {
    const Ints high = as_signed(bits_of(tile.signed_byte(2 + run / 4) + kRounder) >> run % 4 * 2 & 3);
    return {tile.half(0) * to_floats((tile.nibble(4, run) | high << 4) - 32)};
  }
};

}  // namespace elinvar::ELINVAR_ISA
