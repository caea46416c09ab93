// The dot products of a set that multiplies unsigned by signed bytes, in its `dot_unsigned`. It takes the
// weights as they are stored. scalar.h explains each name.

using Quads = Words;
constexpr bool kDotKeepsOffset = true;
constexpr int kInputPlanes = 1;

ELINVAR_INLINE Quads to_quads(Words stored) { return stored; }

ELINVAR_INLINE Ints dot_quads(Ints sum, Quads weights, const Words (&inputs)[kInputPlanes]) {
  return dot_unsigned(sum, weights, inputs[0]);
}

template <int Largest, int Count> struct LevelDot {
  static constexpr int kOffset = 0;
  Ints total;

  ELINVAR_INLINE void add(Words levels, Words inputs, int) { total = dot_unsigned(total, levels, inputs); }
};
