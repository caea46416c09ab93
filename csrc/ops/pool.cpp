// One row for each text, from those of its tokens. A lane is a dimension, and sums run over positions.
#include "kernels/rows.h"

namespace elinvar {
ELINVAR_KERNEL(keep_larger, void(const float* x, int width, float* out));
}

#ifdef ELINVAR_ISA
#include "kernels/lanes.h"

void elinvar::ELINVAR_ISA::keep_larger(const float* x, int width, float* out) {
  for (int at = 0; at < width; at += kWidth)
    store(out + at, larger(load(out + at), load(x + at)) + poison(load(x + at)));
}

#else
#include <algorithm>
#include <cmath>

#include "runtime/op.h"

namespace elinvar {
namespace {

enum class Mode { first, last, max, mean, mean_sqrt_len, weighted_mean };

Mode find_mode(const std::string& name) {
  if (name == "first") return Mode::first;
  if (name == "last") return Mode::last;
  if (name == "max") return Mode::max;
  if (name == "mean") return Mode::mean;
  if (name == "mean_sqrt_len") return Mode::mean_sqrt_len;
  if (name == "weighted_mean") return Mode::weighted_mean;
  throw std::invalid_argument("there is no pooling " + name);
}

class Pool : public Op {
 public:
  explicit Pool(Arguments& node)
      : out_(node.output()), x_(node.input("x")), mode_(find_mode(node.attribute<std::string>("mode"))) {
    require(out_.outputs_only && out_.fanout == 1 && has_every_token(x_) && out_.width == x_.width,
            "the slot does not fit the pooled rows");
    node.context.takes_whole_texts = true;
  }

  void run(Context& context) const override {
    const Batch& batch = context.batch;
    context.device.pool.for_each(out_.count, [&](int text, int) {
      const Span& span = batch.spans[text];
      const int length = span.tokens.size();
      const int first_row = batch.output_rows[text] + 1 - length;
      pool(context.device.isa, first_row, span.unpooled, length, out_.row(text));
    });
  }

 private:
  // Pools the positions from `begin` to `end` of the text that starts at `first_row`.
  void pool(Isa isa, int first_row, int begin, int end, float* out) const {
    const int width = x_.width;
    const auto row = [&](int position) { return x_.row(first_row + position); };
    if (mode_ == Mode::first || mode_ == Mode::last) {
      std::copy_n(row(mode_ == Mode::first ? 0 : end - 1), width, out);
      return;
    }
    if (mode_ == Mode::max) {
      std::copy_n(row(begin), width, out);
      for (int position = begin + 1; position < end; ++position)
        kernels::keep_larger(isa, row(position), width, out);
      return;
    }
    float total = 0;
    for (int position = begin; position < end; ++position) {
      const float weight = mode_ == Mode::weighted_mean ? position + 1 : 1;
      kernels::scale_and_add(isa, row(position), weight, position == begin ? nullptr : out, width, out);
      total += weight;
    }
    const float divisor = mode_ == Mode::mean_sqrt_len ? std::sqrt(total) : total;
    kernels::scale_and_add(isa, out, 1 / divisor, nullptr, width, out);
  }

  Rows& out_;
  const Rows& x_;
  const Mode mode_;
};

const RegisterOp<Pool> registered("pool");

}  // namespace
}  // namespace elinvar
#endif
