// Vectors of one lane. Kernels compiled over this header are the specification of the others.
//
// Every set's header gives the same names. Besides them, kernels use C++ operators,
// which GCC and Clang apply lane by lane.

using Floats = float;
using Ints = int32_t;
using Words = uint32_t;

constexpr int kWidth = 1;
constexpr int kRegisters = 32;  // For vectors. With 16, some tiles hold fewer of their operands.
// A tile is at most this many rows, and keeps at most this many vectors of sums in registers.
constexpr int kFloatTileRows = 2, kFloatTileSums = 8;
constexpr int kIntTileRows = 2, kIntTileSums = 4, kLevelTileSums = 4;
// A block tile keeps a step of this many vectors of weights, for this many rows at a time.
constexpr int kBlockTileVectors = 1, kBlockTileRows = 2;

ELINVAR_INLINE Floats fused(Floats a, Floats b, Floats c) { return __builtin_fmaf(a, b, c); }
ELINVAR_INLINE Floats to_floats(Ints x) { return static_cast<float>(x); }
ELINVAR_INLINE Floats load_int8(const int8_t* from) { return *from; }
ELINVAR_INLINE void store_low_bytes(int8_t* to, Words x) { *to = static_cast<int8_t>(x); }

ELINVAR_INLINE Floats load_bf16(const uint16_t* from) {
  return __builtin_bit_cast(float, uint32_t{*from} << 16);
}

ELINVAR_INLINE Floats load_f16(const uint16_t* from) {
  const uint32_t sign = uint32_t{*from & 0x8000u} << 16, magnitude = uint32_t{*from & 0x7fffu} << 13;
  if (magnitude >= 0x0f800000) return __builtin_bit_cast(float, sign | 0x7f800000 | magnitude);
  return __builtin_bit_cast(float, sign | magnitude) * 0x1p112f;
}

// Rounds to nearest, ties to even.
ELINVAR_INLINE void store_f16(uint16_t* to, Floats x) {
  const uint32_t bits = __builtin_bit_cast(uint32_t, x), magnitude = bits & 0x7fffffff;
  uint32_t half;
  if (magnitude >= 0x47800000) {
    half = magnitude > 0x7f800000 ? 0x7e00 : 0x7c00;
  } else if (magnitude < 0x38800000) {
    // Beside 0.5, a float's last place is a subnormal half's.
    half = __builtin_bit_cast(uint32_t, __builtin_fabsf(x) + 0.5f) - 0x3f000000;
  } else {
    half = (magnitude - 0x38000000 + 0xfff + (magnitude >> 13 & 1)) >> 13;
  }
  *to = static_cast<uint16_t>(half | (bits >> 16 & 0x8000));
}

// Lane i takes the value of lane i ^ Distance, for distances below the width.
template <int Distance> Floats exchange_lanes(Floats x);

// Replaces each byte, which is below 16, by that entry of the table.
ELINVAR_INLINE Words look_up_bytes(const uint8_t* table, Words indices) {
  Words found = 0;
  for (int shift = 0; shift < 32; shift += 8) found |= Words{table[indices >> shift & 15]} << shift;
  return found;
}

// Four weights a lane, ready for `dot_quads`. They are stored plus 128, and where the dot product
// keeps that offset, the caller takes it out again.
using Quads = Words;
constexpr bool kDotKeepsOffset = false;
// One plane holds the int8 inputs. Two hold their magnitudes, and masks for the stored weights.
constexpr int kInputPlanes = 1;

ELINVAR_INLINE Quads to_quads(Words stored) { return stored ^ 0x80808080; }

// Adds the dot product of each lane's four weights with the same four int8 inputs.
ELINVAR_INLINE Ints dot_quads(Ints sum, Quads weights, const Words (&inputs)[kInputPlanes]) {
  for (int shift = 0; shift < 32; shift += 8) {
    sum += static_cast<int8_t>(weights >> shift) * static_cast<int8_t>(inputs[0] >> shift);
  }
  return sum;
}

// The dot product of `Count` quads of unsigned levels, each at most `Largest`, with int8 inputs. It is added
// to `total`, which is complete after the last `index`. Each level counts as `kOffset` less than it is.
template <int Largest, int Count> struct LevelDot {
  static constexpr int kOffset = 0;
  Ints total;

  ELINVAR_INLINE void add(Words levels, Words inputs, [[maybe_unused]] int index) {
    Words sum = total;  // It may wrap around.
    for (int shift = 0; shift < 32; shift += 8)
      sum += static_cast<uint8_t>(levels >> shift) * static_cast<int8_t>(inputs >> shift);
    total = sum;
  }
};
