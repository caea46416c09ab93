// Each position's cosines, then its sines, times a scale.
#include <cmath>

#include "runtime/op.h"

namespace elinvar {
namespace {

struct Rotation {
  double cosine, sine;
};

// Taylor series after reduction to a quarter turn, in doubles: far more precise than the result.
Rotation rotation_by(double angle) {
  constexpr double kHalfPiHigh = 0x1.921fb54p0, kHalfPiLow = 0x1.10b4611a62633p-30;
  const double quarters = std::floor(angle * 0x1.45f306dc9c883p-1 + 0.5);
  const double x = angle - quarters * kHalfPiHigh - quarters * kHalfPiLow;
  double sine = 1, cosine = 1;
  for (int n = 12; n > 0; n -= 2) {
    sine = 1 - sine * (x * x * (1.0 / (n * (n + 1))));
    cosine = 1 - cosine * (x * x * (1.0 / (n * (n - 1))));
  }
  sine *= x;
  const double quadrant = quarters - 4 * std::floor(quarters / 4);
  if (quadrant == 0) return {cosine, sine};
  if (quadrant == 1) return {-sine, cosine};
  if (quadrant == 2) return {-cosine, -sine};
  return {sine, -cosine};
}

class RotaryAngles : public Op {
 public:
  explicit RotaryAngles(Arguments& node)
      : out_(node.output()),
        frequencies_(node.attribute<std::vector<float>>("frequencies")),
        scale_(node.attribute<float>("scale")) {
    require(static_cast<size_t>(out_.width) == 2 * frequencies_.size() && has_every_token(out_),
            "the slot does not fit the angles");
  }

  void run(Context& context) const override {
    const size_t count = frequencies_.size();
    context.device.for_each_row(out_, [&](int row) {
      const float position = context.batch.positions[row];
      float* out = out_.row(row);
      for (size_t i = 0; i < count; ++i) {
        // The product is rounded to a float, as it was in training.
        const Rotation rotation = rotation_by(position * frequencies_[i]);
        out[i] = static_cast<float>(rotation.cosine * scale_);
        out[count + i] = static_cast<float>(rotation.sine * scale_);
      }
    });
  }

 private:
  Rows& out_;
  const std::vector<float> frequencies_;
  const float scale_;
};

const RegisterOp<RotaryAngles> registered("rotary_angles");

}  // namespace
}  // namespace elinvar
