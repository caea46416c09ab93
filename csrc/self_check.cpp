#include "self_check.h"

#include <bit>

#include "matrix.h"
#include "program.h"

namespace elinvar {
namespace {

class Trial {
 public:
  explicit Trial(const KernelSet& kernels) : device_(kernels, 1) {}

  uint64_t digest() const { return digest_; }

  void run(int round, WeightFormat format) {
    const int head_dim = round == 0 ? 18 : 2 + 2 * below(48), kv_heads = 1 + round % 2,
              heads = kv_heads * (1 + below(3));
    const int hidden = 33 + below(round == 0 ? 30 : 120), inner = 20 + below(round == 0 ? 12 : 120),
              vocabulary = 70;
    const CacheShape shape{(round + static_cast<int>(format)) % 2 ? KvFormat::int8 : KvFormat::f16, 1,
                           kv_heads, head_dim};
    std::vector<uint8_t> memory(5 * shape.block_bytes(), 0xff);
    Program program(device_, {shape, memory});

    const int qkv_width = (heads + 2 * kv_heads) * head_dim;
    const auto slot = [&](int width) { return program.add_slot(width, false); };
    const int x = slot(hidden), normed = slot(hidden), qkv = slot(qkv_width), angles = slot(head_dim);
    const int mixed = slot(heads * head_dim), gated = slot(inner), logits = slot(vocabulary);
    const MatrixView table = matrix(format, vocabulary, hidden, false);
    program.embed(x, table);
    program.rms_norm(normed, x, floats(hidden), 1e-5f);
    // Not an argument of the call: compilers evaluate those in different orders.
    const std::vector<float> bias = floats(qkv_width);
    program.linear(qkv, normed, matrix(format, qkv_width, hidden, false), bias, false, {});
    program.rotary_angles(angles, floats(head_dim / 2), 1.0f);
    program.attention(mixed, qkv, angles, {0, heads, 0.25f});
    program.linear(gated, mixed, matrix(format, inner, heads * head_dim, true), {}, true, {});
    program.linear(x, gated, matrix(format, hidden, inner, false), {}, false, x);
    program.linear(logits, x, table, {}, false, {});

    int position = 0;
    for (const int count : {round == 0 ? 11 : 1 + below(130), 1 + below(6), 1}) {
      Span span{{}, position, 0, {3, 0, 4, 1, 2}};
      for (int i = 0; i < count; ++i) span.tokens.push_back(below(vocabulary));
      absorb(program.run({span}).size());
      position += count;
      int width;
      for (float logit : program.read(logits, width)) absorb(std::bit_cast<uint32_t>(logit));
      const Draw draws[] = {
          {.alternatives = 2},
          {.temperature = 9,
           .seed = state_,
           .position = position,
           .alternatives = 0,
           .processed_logprobs = true},
          {.temperature = 4,
           .top_k = 30,
           .top_p = 0.9f,
           .seed = state_,
           .alternatives = 0,
           .processed_logprobs = true},
      };
      for (const Choice& choice : program.sample(logits, draws))
        absorb(choice.token), absorb(std::bit_cast<uint32_t>(choice.logprob));
    }
    packed_.clear();
  }

 private:
  uint32_t next() { return (state_ = state_ * 6364136223846793005 + 1442695040888963407) >> 32; }
  int below(int limit) { return next() % limit; }
  void absorb(uint64_t value) { digest_ = std::rotl((digest_ ^ value) * 0x100000001b3, 23); }

  std::vector<float> floats(size_t count) {
    std::vector<float> values(count);
    for (float& value : values) value = static_cast<int32_t>(next()) * 0x1p-32f;
    return values;
  }

  MatrixView matrix(WeightFormat format, int rows, int inputs, bool gated) {
    const WeightFormat source = is_integer(format) ? static_cast<WeightFormat>(below(3)) : format;
    const size_t count = static_cast<size_t>(rows) * inputs;
    const std::vector<float> wide = floats(2 * count);
    std::vector<uint16_t> narrow(2 * count);
    // Random signs and mantissas, under exponents that keep the values below 1.
    for (uint16_t& bits : narrow)
      bits = source == WeightFormat::f16 ? next() & 0xb7ff : (next() & 0x81ff) | 0x3d00;
    const auto part = [&](size_t at) {
      return SourceMatrix{source == WeightFormat::f32 ? static_cast<const void*>(&wide[at]) : &narrow[at],
                          rows};
    };
    const SourceMatrix both[] = {part(0), part(count)};
    const std::span<const SourceMatrix> parts(both, gated ? 2 : 1);
    MatrixView view{nullptr, format, packed_outputs(parts, gated), inputs};
    std::vector<uint8_t>& packed = packed_.emplace_back(matrix_bytes(view));
    pack_matrix(device_, parts, parts, source, inputs, gated, format, packed);
    for (uint8_t byte : packed) absorb(byte);
    view.data = packed.data();
    return view;
  }

  Device device_;
  std::deque<std::vector<uint8_t>> packed_;
  uint64_t state_ = 1, digest_ = 0;
};

}  // namespace

uint64_t arithmetic_digest(const KernelSet& kernels, int rounds) {
  const StandardFloatMode mode;
  Trial trial(kernels);
  for (int round = 0; round < rounds; ++round) {
    for (int format = 0; format <= static_cast<int>(WeightFormat::int4); ++format)
      trial.run(round, static_cast<WeightFormat>(format));
  }
  return trial.digest();
}

}  // namespace elinvar
