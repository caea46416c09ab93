#include "runtime/self_check_state.h"

#include "runtime/program.h"

namespace elinvar {
namespace {

constexpr int kVocabulary = 8;
constexpr int kMaxDrafts = 3;
constexpr int kBlocks = 2;
constexpr int kKeyHeads = 1, kHeads = 2;

// One recurrent layer with random sizes, whose input is a random table's rows.
class StateTrial {
 public:
  StateTrial(Device& device, int round, bool is_delta, Random& random, Digest& digest)
      : device_(device), is_delta_(is_delta), random_(random), digest_(digest), program_(device) {
    const int key_dim = round == 0 ? 18 : 1 + random.below(70);
    const int value_dim = round == 0 ? 35 : 1 + random.below(70);
    const int channels = 2 * kKeyHeads * key_dim + kHeads * value_dim;
    const int taps = 2 + (round + 1 + is_delta) % 6;
    shape_ = {1, channels, taps, kHeads, key_dim, value_dim, kMaxDrafts};
  }

  void run() {
    const int result = build();
    // The second span accepts one of the first's drafts, and the third branches from the snapshot.
    run_span(result, 21, {{}, 0, 0, {{0, 1, 0}}, {5}, kMaxDrafts});
    run_span(result, 1, {{}, 22 - kMaxDrafts, 0, {{0, 0}}});
    run_span(result, 2, {{}, 5, 0, {{1, 0}}});
  }

 private:
  // Returns the slot of the result.
  int build() {
    state_.assign(kBlocks * block_bytes(shape_), 0xff);
    program_.add_state({shape_, state_});

    const int width = 3 * shape_.channels;
    const int x = program_.add_slot(width);
    const MatrixView table = random_.matrix(device_, kVocabulary, width, table_);
    program_.add_node({"embed", x, {}, {{"table", table}, {"scale", 4.0f}}});

    const int mixed = program_.add_slot(shape_.channels);
    Node convolution{"causal_conv", mixed, {{"x", x}}};
    convolution.attributes = {{"group", 0}, {"layer", 0}, {"kind", is_delta_ ? "silu" : "gated"}};
    convolution.attributes["weight"] = random_.floats(shape_.taps * shape_.channels);
    convolution.attributes["bias"] = random_.floats(shape_.channels);
    program_.add_node(convolution);

    const int values = kHeads * shape_.value_dim;
    const int read = program_.add_slot(values);
    Node heads{is_delta_ ? "delta_rule" : "selective_scan", read, {{"x", mixed}, {"gates", x}}};
    heads.attributes = {{"group", 0}, {"layer", 0}, {"key_heads", kKeyHeads}, {"gate_start", 1}};
    heads.attributes["rates"] = std::vector{-0.1f, -2.5f};
    heads.attributes["step_bias"] = random_.floats(kHeads);
    if (!is_delta_) {
      heads.attributes["skip"] = random_.floats(kHeads);
      heads.attributes["min_step"] = 0.3f;
      heads.attributes["max_step"] = 1.5f;
    }
    program_.add_node(heads);

    const int normed = program_.add_slot(values);
    Node norm{"gated_norm", normed, {{"x", read}, {"gate", x}}};
    norm.attributes = {
        {"gate_start", 2}, {"size", shape_.value_dim}, {"epsilon", 1e-6f}, {"gate_first", !is_delta_}};
    norm.attributes["weight"] = random_.floats(values);
    program_.add_node(norm);
    return normed;
  }

  void run_span(int result, int tokens, Span span) {
    for (int i = 0; i < tokens; ++i) span.tokens.push_back(random_.below(kVocabulary));
    digest_.add(program_.run({span}).size());
    int width;
    for (float value : program_.read(result, width)) digest_.add_float(value);
  }

  Device& device_;
  const bool is_delta_;  // With a SiLU convolution. Otherwise Mamba-2's scan follows a gated one.
  Random& random_;
  Digest& digest_;
  StateShape shape_;
  std::vector<uint8_t> state_, table_;
  Program program_;
};

}  // namespace

void check_state(Device& device, int round, Random& random, Digest& digest) {
  for (const bool is_delta : {true, false}) StateTrial(device, round, is_delta, random, digest).run();
}

}  // namespace elinvar
