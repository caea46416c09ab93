#include "kernels/rows.h"

#include "kernels/lanes.h"

namespace elinvar::ELINVAR_ISA {

void rms_norm(const float* x, const float* weight, int width, float epsilon, float* out) {
  const float squares = sum_row(width, [&](Floats sum, int at) ELINVAR_LAMBDA {
    const Floats part = load_until(x, at, width, 0.0f);
    return fused(part, part, sum);
  });
  // An overflowed sum would otherwise give a clean row of zeros.
  const float scale = 1.0f / __builtin_sqrtf(squares / width + epsilon) + poison(squares);
  for (int at = 0; at < width; at += kWidth) store(out + at, load(x + at) * scale * load(weight + at));
}

void scale_and_add(const float* x, float scale, const float* addend, int width, float* out) {
  for (int at = 0; at < width; at += kWidth)
    store(out + at, addend ? fused(load(x + at), splat(scale), load(addend + at)) : load(x + at) * scale);
}

}  // namespace elinvar::ELINVAR_ISA
