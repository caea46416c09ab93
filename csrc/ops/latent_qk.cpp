// Lays out latent attention's queries and its key for `attention`: each is its rotary part, then its latent.
#include <algorithm>

#include "kernels/rows.h"
#include "runtime/op.h"

namespace elinvar {
namespace {

class LatentQk : public Op {
 public:
  explicit LatentQk(Arguments& node)
      : out_(node.output()),
        queries_(node.input("queries")),
        absorbed_(node.input("absorbed")),
        compressed_(node.input("compressed")),
        heads_(absorbed_.fanout),
        latent_dim_(absorbed_.width),
        head_dim_(out_.width / (heads_ + 1)),
        rotary_dim_(head_dim_ - latent_dim_),
        interleaved_(node.attribute<int>("interleaved")),
        weight_(node.row("weight", latent_dim_)),
        epsilon_(node.attribute<float>("epsilon")) {
    require(has_every_token(out_) && has_every_token(queries_) && has_every_token(compressed_) &&
                !absorbed_.outputs_only,
            "attention needs every row");
    require(out_.width % (heads_ + 1) == 0 && rotary_dim_ > 0 && rotary_dim_ % 2 == 0 &&
                queries_.width % heads_ == 0 && queries_.width / heads_ >= rotary_dim_ &&
                compressed_.width >= head_dim_,
            "the slots do not fit the attention heads");
    require(&out_ != &queries_ && &out_ != &compressed_, "the output is also an input");
  }

  void run(Context& context) const override {
    Device& device = context.device;
    device.reserve_scratch(absorbed_.stride());
    device.pool.for_each(out_.count, [&](int row, int thread) {
      const int query_dim = queries_.width / heads_;
      for (int head = 0; head < heads_; ++head) {
        const float* rotary = queries_.row(row) + (head + 1) * query_dim - rotary_dim_;
        write_head(rotary, absorbed_.row(row * heads_ + head), out_.row(row) + head * head_dim_);
      }
      const float* key = compressed_.row(row) + compressed_.width - head_dim_;
      float* normed = device.scratch[thread].data<float>();
      kernels::rms_norm(device.isa, key, weight_.data(), latent_dim_, epsilon_, normed);
      write_head(key + latent_dim_, normed, out_.row(row) + heads_ * head_dim_);
    });
  }

 private:
  // Attention rotates dimension i with i + rotary_dim / 2, so interleaved pairs are moved there.
  void write_head(const float* rotary, const float* latent, float* out) const {
    for (int d = 0; d < rotary_dim_; ++d)
      out[interleaved_ ? d / 2 + d % 2 * (rotary_dim_ / 2) : d] = rotary[d];
    std::copy_n(latent, latent_dim_, out + rotary_dim_);
  }

  Rows& out_;               // [tokens][(heads + 1) * head_dim]
  const Rows& queries_;     // [tokens][heads * query_dim]. Each head ends with its rotary part.
  const Rows& absorbed_;    // [tokens * heads][latent_dim]
  const Rows& compressed_;  // Its rows end with the key's latent and its rotary part.
  const int heads_, latent_dim_, head_dim_, rotary_dim_;
  const bool interleaved_;
  const std::vector<float> weight_;
  const float epsilon_;
};

const RegisterOp<LatentQk> registered("latent_qk");

}  // namespace
}  // namespace elinvar
