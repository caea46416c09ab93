// Elementary functions from IEEE operations alone, since libm's results change between machines.
#pragma once

#include "kernels/lanes.h"

namespace elinvar::ELINVAR_ISA {

// Beside 1.5 * 2^23 a float's last place is 1: adding it rounds to an integer, ties to even, and
// leaves that integer in the low bits.
constexpr float kRounder = 0x1.8p23f;

// ln 2 in two parts, the first short enough that its products with exponents are exact.
constexpr float kLn2High = 0x1.62e4p-1f, kLn2Low = 0x1.7f7d1cp-20f;

template <class... Rest> ELINVAR_INLINE Floats polynomial(Floats x, float constant, Rest... rest) {
  if constexpr (sizeof...(rest) == 0) {
    return splat(constant);
  } else {
    return fused(polynomial(x, rest...), x, splat(constant));
  }
}

// exp(x) for x <= 0, within 3 units in the last place. It is 0 below -80, which keeps slow
// subnormals out of the sums that follow. NaN passes through.
ELINVAR_INLINE Floats exp_of_negative(Floats x) {
  const Floats shifted = fused(x, splat(0x1.715476p0f), splat(kRounder));
  const Floats twos = shifted - kRounder;
  const Floats rest = fused(twos, splat(-kLn2Low), fused(twos, splat(-kLn2High), x));
  const Floats series = polynomial(rest, 1.0f, 1.0f, 1.0f / 2, 1.0f / 6, 1.0f / 24, 1.0f / 120, 1.0f / 720);
  const Floats power = from_bits((bits_of(shifted) << 23) + 0x3f800000);
  return x < -80.0f ? Floats{} : series * power;
}

// 2^x for x <= 0, within 3 units in the last place, by a minimax polynomial. It is 0 below -100, and NaN
// passes through.
ELINVAR_INLINE Floats exp2_of_negative(Floats x) {
  const Floats shifted = x + (kRounder + 127);  // Its low bits are the power's biased exponent.
  const Floats rest = x - (shifted - (kRounder + 127));
  const Floats series =
      polynomial(rest, 1.0f, 0.693147004f, 0.240222424f, 0.0555073358f, 0.00967151672f, 0.0013264739f);
  return x < -100.0f ? Floats{} : series * from_bits(bits_of(shifted) << 23);
}

// x * Phi(x), within 1e-6, without a division. It is max(x, 0) - |x| Phi(-|x|), and log2 Phi(-|x|) is
// close to a polynomial that falls for ever. An infinite x gives NaN.
ELINVAR_INLINE Floats gelu_erf(Floats x) {
  const Floats size = magnitude(x);
  const Floats log_tail =
      polynomial(size, -1.0f, -1.15102279f, -0.459531754f, -0.0522095039f, 0.00722390553f, -0.000491614977f);
  return fused(-size, exp2_of_negative(log_tail), larger(Floats{}, x));
}

// 2 atanh(s), which is log((1 + s) / (1 - s)), for |s| <= 0.172.
ELINVAR_INLINE Floats twice_atanh(Floats s) {
  return s * polynomial(s * s, 2.0f, 2.0f / 3, 2.0f / 5, 2.0f / 7, 2.0f / 9);
}

// log(x) for a positive, normal x.
ELINVAR_INLINE Floats logarithm(Floats x) {
  constexpr uint32_t kSqrtHalf = 0x3f3504f3;
  const Words above = bits_of(x) - kSqrtHalf;
  const Floats twos = to_floats(as_signed(above) >> 23);
  const Floats mantissa = from_bits((above & 0x7fffff) + kSqrtHalf);
  const Floats small = fused(twos, splat(kLn2Low), twice_atanh((mantissa - 1.0f) / (mantissa + 1.0f)));
  return fused(twos, splat(kLn2High), small);
}

// log(1 + exp(x)). Adding the 1 first would lose the digits of a small result.
ELINVAR_INLINE Floats softplus(Floats x) {
  const Floats small = exp_of_negative(-magnitude(x));
  const Floats rest = small < 0.4f ? twice_atanh(small / (small + 2.0f)) : logarithm(small + 1.0f);
  return larger(Floats{}, x) + rest + poison(x);
}

// x * sigmoid(gate)
ELINVAR_INLINE Floats times_sigmoid(Floats x, Floats gate) {
  const Floats decay = exp_of_negative(-magnitude(gate));
  return (gate < 0.0f ? x * decay : x) / (decay + 1.0f);
}

// cap * tanh(x / cap). An infinite x gives NaN, or the cap would hide an overflow.
ELINVAR_INLINE Floats capped(Floats x, float cap) {
  const Floats decay = exp_of_negative(magnitude(x) * (-2.0f / cap));
  const Floats size = cap * (1.0f - decay) / (1.0f + decay);
  return (x < 0.0f ? -size : size) + poison(x);
}

}  // namespace elinvar::ELINVAR_ISA
