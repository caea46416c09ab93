// Rotary position embeddings.
#pragma once

#include "kernels/lanes.h"

namespace elinvar::ELINVAR_ISA {

// Rotates dimension i of a head with i + rotated / 2, and scales all. `angles` has cosines, then sines.
ELINVAR_INLINE void rotate_head(const float* x, const float* angles, int rotated, int head_dim, float scale,
                                float* out) {
  const int half = rotated / 2;
  const auto rotate = [&]<class T>(int i) ELINVAR_LAMBDA {
    const T a = load<T>(x + i), b = load<T>(x + half + i);
    const T cosine = load<T>(angles + i), sine = load<T>(angles + half + i);
    store(out + i, (a * cosine - b * sine) * scale);
    store(out + half + i, (b * cosine + a * sine) * scale);
  };
  int i = 0;
  for (; i + kWidth <= half; i += kWidth) rotate.template operator()<Floats>(i);
  for (; i < half; ++i) rotate.template operator()<float>(i);
  for (i = rotated; i < head_dim; ++i) out[i] = x[i] * scale;
}

}  // namespace elinvar::ELINVAR_ISA
