#include "kernels/logits.h"

#include "kernels/math.h"

namespace elinvar::ELINVAR_ISA {

float checked_max(const float* x, int count, bool masks_allowed) {
  Floats peak = splat(-kInfinity);
  Floats fault = {};
  const Floats floor = splat(masks_allowed ? 0.0f : -kInfinity);
  for (int at = 0; at < count; at += kWidth) {
    peak = larger(peak, load_until(x, at, count, -kInfinity));
    fault += poison(larger(load_until(x, at, count, 0.0f), floor));
  }
  return largest_lane(peak) + add_lanes(fault);
}

int find_first(const float* x, int count, float value) {
  int at = 0;
  for (; at + kGroup <= count; at += kGroup) {
    Floats found = {};
    ELINVAR_UNROLL
    for (int i = 0; i < kGroup; i += kWidth) found = load(x + at + i) == value ? splat(1.0f) : found;
    if (largest_lane(found) > 0.0f) break;
  }
  while (at + 1 < count && x[at] != value) ++at;
  return at;
}

float log_sum_exp(const float* x, int count, float peak) {
  const float total = sum_row(count, [&](Floats sum, int at) ELINVAR_LAMBDA {
    return sum + exp_of_negative(load_until(x, at, count, -kInfinity) - peak);
  });
  return lane_of(logarithm(splat(total)), 0);
}

void temper(float* x, int count, float peak, float temperature, float* weights) {
  for (int at = 0; at < count; at += kWidth) {
    const Floats tempered = (load(x + at) - peak) / temperature;
    store(x + at, tempered);
    if (weights) store(weights + at, exp_of_negative(tempered));
  }
}

// A bijection in which every input bit flips each output bit half the time (MurmurHash3's).
ELINVAR_INLINE Words scramble(Words x) {
  x = (x ^ x >> 16) * 0x85ebca6b;
  x = (x ^ x >> 13) * 0xc2b2ae35;
  return x ^ x >> 16;
}

// The noise is -log(-log(1 - u)), for u uniform strictly inside (0, 1). A rare token wins only
// when u is tiny, and there floats are dense, so probabilities down to 2^-31 are honoured.
void add_gumbel_noise(const float* x, int first_id, int count, NoiseKey key, float* out) {
  for (int at = 0; at < count; at += kWidth) {
    // A filter leaves few tokens, and no noise changes a masked one.
    if (largest_lane(load(x + at)) == -kInfinity) {
      store(out + at, load(x + at));
      continue;
    }
    const Words hash =
        scramble(scramble(__builtin_bit_cast(Words, lane_indices(first_id + at)) ^ key.first) + key.second);
    const Floats rounded = (to_floats(as_signed(hash >> 1)) + 0.5f) * 0x1p-31f;
    const Floats u = rounded < 1.0f ? rounded : splat(0x1.fffffep-1f);
    const Floats exponential = u < 0.25f ? twice_atanh(u / (2.0f - u)) : -logarithm(1.0f - u);
    store(out + at, load(x + at) - logarithm(exponential));
  }
}

}  // namespace elinvar::ELINVAR_ISA
