#include "runtime/self_check_encoder.h"

#include "kernels/encoder_attention.h"
#include "runtime/program.h"

namespace elinvar {

void check_encoder(Device& device, int round, Random& random, Digest& digest) {
  constexpr int kVocabulary = 8, kHeads = 2;
  const int head_dim = round == 0 ? 6 : 2 + 2 * random.below(40);
  const int qkv_width = (kHeads + 2) * head_dim;
  const int width = kHeads * head_dim;
  std::vector<uint8_t> table_bytes, matrix_bytes;
  Program program(device);

  const int qkv = program.add_slot(qkv_width);
  const MatrixView table = random.matrix(device, kVocabulary, qkv_width, table_bytes);
  program.add_node({"embed", qkv, {}, {{"table", table}, {"scale", 4.0f}}});
  const int mixed = program.add_slot(width);
  Node attention{"encoder_attention", mixed, {{"qkv", qkv}}};
  attention.attributes = {
      {"heads", kHeads}, {"kv_heads", 1}, {"head_dim", head_dim}, {"scale", 0.5f}, {"epsilon", 1e-6f}};
  if (round % 2 == 0) {
    const int angles = program.add_slot(head_dim);
    program.add_node(
        {"rotary_angles", angles, {}, {{"frequencies", random.floats(head_dim / 2)}, {"scale", 1.0f}}});
    attention.inputs["angles"] = angles;
    attention.attributes["reach"] = round == 0 ? kEncoderKeys - kEncoderQueries + 1 : random.below(100);
    attention.attributes["relative_bias"] = random.floats(kHeads * (3 + 2 * round));
    attention.attributes["key_weight"] = random.floats(head_dim);
  }
  program.add_node(attention);

  std::vector<int> results;
  const std::vector matrices{random.matrix(device, 5, width, matrix_bytes)};
  for (const auto& [activation, mode] :
       {std::pair("gelu_erf", "mean"), std::pair("tanh", "max"), std::pair("relu", "weighted_mean")}) {
    const int activated = program.add_slot(5);
    program.add_node({"linear",
                      activated,
                      {{"x", mixed}},
                      {{"matrices", matrices}, {"activation", activation}, {"gated", 0}}});
    results.push_back(program.add_slot(5, true));
    program.add_node({"pool", results.back(), {{"x", activated}}, {{"mode", mode}}});
  }

  Span span{{}, 0, 1, {}};
  for (int length = round == 0 ? kEncoderKeys + 3 : 1 + random.below(200); length > 0; --length)
    span.tokens.push_back(random.below(kVocabulary));
  program.run({span});
  results.push_back(mixed);
  for (const int result : results) {
    int read_width;
    for (const float value : program.read(result, read_width)) digest.add_float(value);
  }
}

}  // namespace elinvar
