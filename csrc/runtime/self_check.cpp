#include "runtime/self_check.h"

#include <array>

#include "runtime/matrix.h"
#include "runtime/program.h"
#include "runtime/self_check_adapter.h"
#include "runtime/self_check_encoder.h"
#include "runtime/self_check_parts.h"
#include "runtime/self_check_state.h"
#include "runtime/self_check_values.h"

namespace elinvar {
namespace {

constexpr int kVocabulary = 70;
constexpr int kBlocks = 5;

// A model of one layer with random sizes and weights, which is run and sampled. Round 0 is the smallest,
// since every start runs it. `variant` varies the model's parts between the formats of one round.
class Trial {
 public:
  Trial(Device& device, const WeightFormat& format, int round, int variant, Random& random, Digest& digest)
      : device_(device),
        format_(format),
        round_(round),
        plain_((round / 2 + variant) % 2 == 1),
        kv_format_((round + variant) % 2 == 1 ? KvFormat::int8 : KvFormat::f16),
        is_integer_(variant % 3 == 2),
        random_(random),
        digest_(digest),
        program_(device) {}

  void run() {
    const int logits = build();
    int position = 0;
    for (const int count : row_counts(11, 130)) {
      Span span{{}, position, 0, {{3, 0, 4, 1, 2}, {1, 4, 2, 0, 3}}};
      for (int i = 0; i < count; ++i) span.tokens.push_back(random_.below(kVocabulary));
      digest_.add(program_.run({span}).size());
      position += count;
      int width;
      for (float logit : program_.read(logits, width)) digest_.add_float(logit);
      sample(logits, position);
    }
  }

  void run_one_matrix() {
    const int inputs = format_.source.weights * (1 + round_ % 2);
    const MatrixView table = matrix(round_ == 0 ? kPanel - 3 : kVocabulary, inputs);
    const int x = program_.add_slot(inputs);
    program_.add_node({"embed", x, {}, {{"table", table}, {"scale", 1.0f}}});
    const int logits = program_.add_slot(table.outputs);
    program_.add_node(linear(logits, x, {table}));
    for (const int count : row_counts(5, 14)) {
      Span span{{}, 0, 0, {}};
      for (int i = 0; i < count; ++i) span.tokens.push_back(random_.below(table.outputs));
      program_.run({span});
      int width;
      for (float logit : program_.read(logits, width)) digest_.add_float(logit);
    }
  }

 private:
  // The rows of three passes. Even round 0 has an odd count, an even one and a single row, since a set
  // may have a path for each.
  std::array<int, 3> row_counts(int first_odd, int most) {
    if (round_ == 0) return {first_odd, 2 + 2 * random_.below(2), 1};
    return {1 + random_.below(most), 1 + random_.below(6), 1};
  }

  // Returns the slot of the logits.
  int build() {
    const int head_dim = whole_blocks(round_ == 0 ? 18 : 2 + 2 * random_.below(48));
    const int kv_heads = 1 + round_ % 2;
    heads_ = kv_heads * (1 + random_.below(3));
    hidden_ = whole_blocks(33 + random_.below(round_ == 0 ? 30 : 120));
    const int inner = whole_blocks(20 + random_.below(round_ == 0 ? 12 : 120));

    const MatrixView table = matrix(kVocabulary, hidden_);
    const int x = program_.add_slot(hidden_);
    program_.add_node({"embed", x, {}, {{"table", table}, {"scale", plain_ ? 1.0f : 1.7f}}});
    const int mixed = add_attention(add_norm(x), {kv_format_, 1, kv_heads, head_dim});
    if (plain_) {
      add_mlp(mixed, heads_ * head_dim, inner, x);
    } else {
      add_experts(mixed, heads_ * head_dim, x);
      add_biased_experts(x);
    }
    add_attention_variant(x);
    const int logits = program_.add_slot(kVocabulary);
    program_.add_node(linear(logits, x, {table}));
    if (!plain_) program_.add_node({"soft_cap", logits, {{"x", logits}}, {{"cap", 3.0f}}});
    return logits;
  }

  int add_norm(int x) {
    const int normed = program_.add_slot(hidden_);
    Node node{"norm", normed, {{"x", x}}, {{"weight", random_.floats(hidden_)}, {"epsilon", 1e-5f}}};
    if (!plain_) node.attributes["bias"] = random_.floats(hidden_);
    program_.add_node(node);
    return normed;
  }

  int add_attention(int x, const CacheShape& shape) {
    cache_.assign(kBlocks * shape.block_bytes(), 0xff);
    program_.add_cache({shape, cache_});

    const int qkv_width = (heads_ + 2 * shape.kv_heads) * shape.head_dim;
    const int qkv = program_.add_slot(qkv_width);
    Node projection = linear(qkv, x, {matrix(qkv_width, hidden_)});
    projection.attributes["bias"] = random_.floats(qkv_width);
    program_.add_node(projection);

    const int frequencies = plain_ ? shape.head_dim / 2 : shape.head_dim / 4 + 1;
    const int angles = program_.add_slot(2 * frequencies);
    program_.add_node(
        {"rotary_angles", angles, {}, {{"frequencies", random_.floats(frequencies)}, {"scale", 1.0f}}});

    const int mixed = program_.add_slot(heads_ * shape.head_dim);
    Node node{"attention", mixed, {{"qkv", qkv}, {"angles", angles}}};
    node.attributes = {{"group", 0},  {"layer", 0},  {"heads", heads_}, {"scale", 0.25f},
                       {"window", 0}, {"cap", 0.0f}, {"epsilon", 1e-6f}};
    node.attributes["integer"] = is_integer_;
    if (!plain_) {
      node.attributes["window"] = 1 + random_.below(round_ == 0 ? 8 : 90);
      node.attributes["cap"] = 0.5f;
      node.attributes["query_weight"] = random_.floats(shape.head_dim);
      node.attributes["key_weight"] = random_.floats(shape.head_dim);
    }
    program_.add_node(node);
    return mixed;
  }

  // Latent attention, or else attention with gates and sinks. Its result joins `x`, as a layer input does.
  void add_attention_variant(int x) {
    constexpr int kHeads = 2, kHeadDim = 26, kLatentDim = 18;
    const CacheShape shape{kv_format_, 1, 1, kHeadDim, plain_ ? kLatentDim : 0};
    variant_cache_.assign(kBlocks * shape.block_bytes(), 0xff);
    program_.add_cache({shape, variant_cache_});

    const int qk_width = ((plain_ ? 1 : 2) * kHeads + 1) * kHeadDim;
    const int qk = program_.add_slot(qk_width);
    program_.add_node(linear(qk, x, {matrix(qk_width, hidden_)}));
    const int mixed = program_.add_slot(kHeads * shape.page().value_dim);
    Node node{"attention", mixed, {{"qkv", qk}}};
    node.attributes = {{"group", 1},  {"layer", 0},  {"heads", kHeads},  {"scale", 0.25f},
                       {"window", 0}, {"cap", 0.0f}, {"epsilon", 1e-6f}, {"parts", "qk"}};
    if (!plain_) {
      node.attributes["gate"] = "interleaved";
      node.attributes["sinks"] = random_.floats(kHeads);
      node.attributes["value_weight"] = random_.floats(kHeadDim);
      node.attributes["position_beta"] = 0.3f;
      node.attributes["position_period"] = 3;
    }
    program_.add_node(node);

    const int width = whole_blocks(20);
    const int gates = program_.add_slot(width);
    program_.add_node({"columns", gates, {{"x", mixed}}, {{"start", 3}, {"stop", 3 + width}}});
    const int gated = program_.add_slot(width);
    Node input{"layer_input", gated, {{"gates", gates}, {"projected", mixed}, {"embedded", mixed}}};
    input.attributes = {{"start", 1}, {"weight", random_.floats(width)}, {"epsilon", 1e-6f}};
    program_.add_node(input);
    Node output = linear(x, gated, {matrix(hidden_, width)});
    output.inputs["residual"] = x;
    program_.add_node(output);
  }

  void add_mlp(int x, int width, int inner, int residual) {
    const int gated = program_.add_slot(inner);
    program_.add_node(linear(gated, x, {matrix(inner, width, true)}, "silu", true));
    Node down = linear(residual, gated, {matrix(hidden_, inner)});
    down.inputs["residual"] = residual;
    program_.add_node(down);
  }

  // Two experts of three.
  void add_experts(int x, int width, int residual) {
    const int scores = program_.add_slot(3);
    program_.add_node(linear(scores, residual, {matrix(3, hidden_)}));
    const int routes = program_.add_slot(4);
    program_.add_node({"route", routes, {{"logits", scores}}, {{"top_k", 2}, {"normalized", round_ % 2}}});
    const int results = program_.add_slot(hidden_, false, 2);
    Node experts =
        linear(results, x, {matrix(hidden_, width), matrix(hidden_, width), matrix(hidden_, width)}, "gelu");
    experts.inputs["routes"] = routes;
    program_.add_node(experts);
    program_.add_node(
        {"mix_experts", residual, {{"results", results}, {"routes", routes}, {"residual", residual}}});
  }

  // Two experts of six, chosen by sigmoids, and a shared one. The six differ only in their biases.
  void add_biased_experts(int x) {
    constexpr int kExperts = 6;
    const int routes = program_.add_slot(4);
    Node route{"route", routes, {{"logits", x}}};
    route.attributes = {{"experts", kExperts}, {"top_k", 2},  {"normalized", 1},
                        {"sigmoid", 1},        {"groups", 3}, {"top_groups", 2}};
    route.attributes["choice_bias"] = random_.floats(kExperts);
    program_.add_node(route);

    const int results = program_.add_slot(hidden_, false, 2);
    const MatrixView expert = matrix(hidden_, hidden_, true);
    Node experts = linear(results, x, std::vector(kExperts, expert), "silu", true);
    experts.inputs["routes"] = routes;
    experts.attributes["expert_biases"] = random_.floats(kExperts * expert.outputs);
    experts.attributes["limit"] = 0.4f;
    experts.attributes["alpha"] = 1.7f;
    program_.add_node(experts);

    const int shared = program_.add_slot(hidden_);
    program_.add_node(linear(shared, x, {expert}, "relu2", true));
    Node mix{"mix_experts", x};
    mix.inputs = {
        {"results", results}, {"routes", routes}, {"residual", x}, {"shared", shared}, {"gate", shared}};
    program_.add_node(mix);
  }

  void sample(int logits, int position) {
    const uint64_t seed = random_.state();
    const SampleRequest requests[] = {
        {.top_logprobs = 2},
        {.temperature = 9, .seed = seed, .position = position, .top_logprobs = 0, .processed_logprobs = true},
        {.temperature = 4,
         .top_k = 30,
         .top_p = 0.9f,
         .seed = seed,
         .top_logprobs = 0,
         .processed_logprobs = true},
    };
    for (const SampleResult& result : program_.sample(logits, requests)) {
      digest_.add(result.token);
      digest_.add_float(result.logprob);
    }
  }

  static Node linear(int out, int x, std::vector<MatrixView> matrices, std::string activation = "none",
                     bool gated = false) {
    return {
        "linear", out, {{"x", x}}, {{"matrices", matrices}, {"activation", activation}, {"gated", gated}}};
  }

  int whole_blocks(int size) const {
    return quantizes(format_) ? size : round_up(size, format_.source.weights);
  }

  const WeightFormat& pick_source_format() {
    if (!quantizes(format_)) return format_;
    std::vector<const WeightFormat*> floats;
    for (const WeightFormat& format : weight_formats(device_.isa)) {
      if (is_float(format)) floats.push_back(&format);
    }
    return *floats[random_.below(floats.size())];
  }

  // Packs random weights, and adds the packed bytes to the digest.
  MatrixView matrix(int outputs, int inputs, bool gated = false) {
    const WeightFormat& source_format = pick_source_format();
    const size_t part_count = gated ? 2 : 1;
    const size_t part_bytes = outputs * source_bytes(source_format.source, inputs);
    const std::vector<uint8_t> weights = random_.weights(source_format.source, part_count * part_bytes);
    const SourcePart parts[] = {{weights.data(), outputs}, {weights.data() + part_bytes, outputs}};
    const SourceMatrix source{{parts, part_count}, source_format, inputs, gated};

    MatrixView view{nullptr, &format_, packed_outputs(source), inputs};
    std::vector<uint8_t>& packed = packed_.emplace_back(matrix_bytes(view));
    pack_matrix(device_, source, source.parts, format_, packed);
    for (uint8_t byte : packed) digest_.add(byte);
    view.data = packed.data();
    return view;
  }

  Device& device_;
  const WeightFormat& format_;
  const int round_;
  const bool plain_;  // Without the parts that only some families have.
  const KvFormat kv_format_;
  const bool is_integer_;  // Of the first attention.
  Random& random_;
  Digest& digest_;
  int heads_ = 0, hidden_ = 0;
  std::vector<uint8_t> cache_, variant_cache_;
  std::deque<std::vector<uint8_t>> packed_;
  Program program_;
};

}  // namespace

uint64_t arithmetic_digest(Isa isa, int rounds) {
  const StandardFloatMode mode;
  Device device(isa, 1);
  Random random;
  Digest digest;
  for (int round = 0; round < rounds; ++round) {
    int variant = 0;
    for (const WeightFormat& format : weight_formats(isa)) {
      Trial trial(device, format, round, variant++, random, digest);
      // A whole model would be slow in blocks of 256, and would check only the same products again.
      if (format.tile_inputs == format.source.weights) {
        trial.run_one_matrix();
      } else {
        trial.run();
      }
    }
    check_state(device, round, random, digest);
    check_encoder(device, round, random, digest);
    check_adapter(isa, random, digest);
    check_attention_parts(isa, random, digest);
  }
  return digest.value;
}

}  // namespace elinvar
