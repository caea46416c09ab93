#include "runtime/self_check_parts.h"

#include <numeric>

#include "kernels/attention.h"

namespace elinvar {
namespace {

constexpr int kDim = 80, kTokens = kKeyChunk + 5, kFirst = kSegment - kKeyChunk;

void check_recipe(Isa isa, KvFormat format, bool is_integer, Random& random, Digest& digest) {
  const int heads = 1 + random.below(7);
  const PageLayout layout = page_layout(format, kDim, 0);
  std::vector<int32_t> table(ceil_div(kFirst + kTokens, kBlock));
  std::iota(table.begin(), table.end(), 0);
  const std::vector<float> inputs = random.floats((kTokens + heads) * kDim);
  std::vector<float> out(heads * kDim);
  std::vector<uint8_t> faults(kTokens);
  Scratch pages, own, shared;

  // A token's value is the next one's key.
  AttentionTask task{};
  task.layout = layout;
  task.pages = pages.reserve<uint8_t>(table.size() * layout.bytes);
  task.block_bytes = layout.bytes;
  task.table = table.data();
  task.position = kFirst;
  task.tokens = kTokens;
  task.heads = heads;
  task.queries = task.keys = inputs.data();
  task.values = inputs.data() + kDim;
  task.qkv_stride = task.query_stride = kDim;
  task.scale = 1.0f;
  task.window = 20;
  task.out = out.data();
  (is_integer ? kernels::store_integer_kv : kernels::store_kv)(isa, task, own.reserve<float>(3 * kDim),
                                                               faults.data());

  task.position += kTokens - 1;
  task.tokens = 1;
  float* scratch =
      own.reserve<float>((is_integer ? integer_attention_scratch_floats : attention_part_floats)(task));
  const size_t floats = (is_integer ? integer_attention_shared_floats : attention_shared_floats)(task);
  const AttentionPart all = whole_of(task, shared.reserve<float>(floats));
  const AttentionPart parts[] = {
      {Phase::score, {all.positions.begin, kSegment}, all.rows, all.dims, all.shared},
      {Phase::score, {kSegment, all.positions.end}, all.rows, all.dims, all.shared},
      {Phase::weigh, all.positions, all.rows, all.dims, all.shared},
      {Phase::mix, all.positions, all.rows, {0, kSumLanes}, all.shared},
      {Phase::mix, all.positions, all.rows, {kSumLanes, kDim}, all.shared},
  };
  for (const AttentionPart& part : parts)
    (is_integer ? kernels::attend_with_integers_in_part : kernels::attend_in_part)(isa, task, part, scratch);
  for (const float value : out) digest.add_float(value);
}

}  // namespace

void check_attention_parts(Isa isa, Random& random, Digest& digest) {
  check_recipe(isa, KvFormat::f16, false, random, digest);
  check_recipe(isa, KvFormat::int8, false, random, digest);
  check_recipe(isa, KvFormat::int8, true, random, digest);
}

}  // namespace elinvar
