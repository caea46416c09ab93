// Passes over one row of activations. `out` may be an input.

inline void rms_norm(const float* x, const float* gain, int width, float epsilon, float* out) {
  const float squares = sum_row(width, [&](Floats sum, int at) ELINVAR_LAMBDA {
    const Floats part = load_until(x, at, width, 0.0f);
    return fused(part, part, sum);
  });
  // An overflowed sum would otherwise give a clean row of zeros.
  const float scale = 1.0f / __builtin_sqrtf(squares / width + epsilon) + poison(squares);
  for (int at = 0; at < width; at += kWidth) store(out + at, load(x + at) * scale * load(gain + at));
}

inline void subtract_mean(const float* x, int width, float* out) {
  const float total =
      sum_row(width, [&](Floats sum, int at) ELINVAR_LAMBDA { return sum + load_until(x, at, width, 0.0f); });
  for (int at = 0; at < width; at += kWidth) store(out + at, load(x + at) - total / width);
}

inline void scale_and_add(const float* x, float scale, const float* addend, int width, float* out) {
  for (int at = 0; at < width; at += kWidth)
    store(out + at, addend ? fused(load(x + at), splat(scale), load(addend + at)) : load(x + at) * scale);
}

inline void soft_cap(const float* x, float cap, int width, float* out) {
  for (int at = 0; at < width; at += kWidth) store(out + at, capped(load(x + at), cap));
}
