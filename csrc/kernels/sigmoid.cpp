#include "kernels/sigmoid.h"

#include "kernels/math.h"

namespace elinvar::ELINVAR_ISA {

void sigmoid_row(const float* x, int count, float* out) {
  for (int at = 0; at < count; at += kWidth)
    store(out + at, times_sigmoid(splat(1.0f), load(x + at)) + poison(load(x + at)));
}

}  // namespace elinvar::ELINVAR_ISA
