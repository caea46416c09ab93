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
    const auto fitted = [&](int size) { return is_gguf(format) ? round_up(size, kHalfGroup) : size; };
    const int head_dim = fitted(round == 0 ? 18 : 2 + 2 * below(48)), kv_heads = 1 + round % 2,
              heads = kv_heads * (1 + below(3));
    const int hidden = fitted(33 + below(round == 0 ? 30 : 120)),
              inner = fitted(20 + below(round == 0 ? 12 : 120)), vocabulary = 70;
    // Every other trial has the parts that only some families have.
    const bool plain = (round / 2 + static_cast<int>(format)) % 2;
    const CacheShape shape{(round + static_cast<int>(format)) % 2 ? KvFormat::int8 : KvFormat::f16, 1,
                           kv_heads, head_dim};
    std::vector<uint8_t> memory(5 * shape.block_bytes(), 0xff);
    Program program(device_);
    program.add_cache({shape, memory});

    const int qkv_width = (heads + 2 * kv_heads) * head_dim;
    const auto slot = [&](int width) { return program.add_slot(width, false); };
    const int x = slot(hidden), normed = slot(hidden), qkv = slot(qkv_width), mixed = slot(heads * head_dim);
    const int rotated = plain ? head_dim / 2 : head_dim / 4 + 1, angles = slot(2 * rotated),
              logits = slot(vocabulary);
    // Random values are drawn inside braces, whose order is fixed; that of arguments is not.
    const auto extra = [&](int size) { return floats(plain ? 0 : size); };
    const MatrixView table = matrix(format, vocabulary, hidden, false);
    const std::vector<float> norm[] = {floats(hidden), extra(hidden)};
    program.embed(x, table, plain ? 1 : 1.7f, nullptr);
    program.norm(normed, x, norm[0], norm[1], 1e-5f, {});
    program.linear(qkv, normed,
                   {{matrix(format, qkv_width, hidden, false)}, false, Activation::none, floats(qkv_width)},
                   {}, {});
    program.rotary_angles(angles, floats(rotated), 1.0f);
    program.attention(mixed, qkv, angles,
                      {0, 0, heads, 0.25f, plain ? 0 : 1 + below(round == 0 ? 8 : 90), plain ? 0 : 0.5f,
                       extra(head_dim), extra(head_dim), 1e-6f});
    if (plain) {
      const int gated = slot(inner);
      program.linear(gated, mixed, {{matrix(format, inner, heads * head_dim, true)}, true, Activation::silu},
                     {}, {});
      program.linear(x, gated, {{matrix(format, hidden, inner, false)}, false, Activation::none}, {}, x);
    } else {
      const int scores = slot(3), routes = slot(4), results = program.add_slot(hidden, false, 2);
      const auto expert = [&] { return matrix(format, hidden, heads * head_dim, false); };
      program.linear(scores, x, {{matrix(format, 3, hidden, false)}, false, Activation::none}, {}, {});
      program.route(routes, scores, round % 2);
      program.linear(results, mixed, {{expert(), expert(), expert()}, false, Activation::gelu}, routes, {});
      program.mix_experts(x, results, routes, x);
    }
    program.linear(logits, x, {{table}, false, Activation::none}, {}, {});
    if (!plain) program.soft_cap(logits, logits, 3);

    int position = 0;
    for (const int count : {round == 0 ? 11 : 1 + below(130), 1 + below(6), 1}) {
      Span span{{}, position, 0, {{3, 0, 4, 1, 2}}};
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
    const WeightFormat source = is_rotated(format) ? static_cast<WeightFormat>(below(3)) : format;
    const size_t count = static_cast<size_t>(rows) * inputs;
    const std::vector<float> wide = floats(source == WeightFormat::f32 ? (1 + gated) * count : 0);
    std::vector<uint16_t> narrow(wide.empty() ? (1 + gated) * count : 0);
    // Random signs and mantissas, under exponents that keep the values below 1.
    const size_t block = is_gguf(source) ? source_bytes(source, kHalfGroup) / 2 : 1;
    for (size_t i = 0; i < narrow.size(); ++i) {
      const uint32_t bits = next();
      narrow[i] = source == WeightFormat::bf16 ? (bits & 0x81ff) | 0x3d00
                  : i % block                  ? bits
                                               : bits & (block > 1 ? 0x9fff : 0xb7ff);
    }
    const auto part = [&](size_t index) {
      const void* data = wide.empty() ? static_cast<const void*>(narrow.data()) : wide.data();
      return SourceMatrix{static_cast<const uint8_t*>(data) + index * rows * source_bytes(source, inputs),
                          rows};
    };
    const SourceMatrix both[] = {part(0), part(1)};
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
    for (int format = 0; format <= static_cast<int>(WeightFormat::q4_0); ++format)
      trial.run(round, static_cast<WeightFormat>(format));
  }
  return trial.digest();
}

}  // namespace elinvar
