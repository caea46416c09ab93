#include "attention.h"

#include <cmath>

namespace elinvar {
namespace {

// Query rows that share one pass over a head's keys and values: four of the tallest tiles. More
// would push their scores out of the L2 cache at long contexts.
constexpr int kTaskRows = 24;

struct Job {
  AttentionTask task;
  int row;
  bool stores;
};

// Taylor series after reduction to a quarter turn, in doubles: far more precise than the result.
void sine_and_cosine(double angle, double& sine, double& cosine) {
  constexpr double kHalfPiHigh = 0x1.921fb54p0, kHalfPiLow = 0x1.10b4611a62633p-30;
  const double quarters = std::floor(angle * 0x1.45f306dc9c883p-1 + 0.5);
  const double x = angle - quarters * kHalfPiHigh - quarters * kHalfPiLow;
  double s = 1, c = 1;
  for (int n = 12; n > 0; n -= 2) {
    s = 1 - s * (x * x * (1.0 / (n * (n + 1))));
    c = 1 - c * (x * x * (1.0 / (n * (n - 1))));
  }
  s *= x;
  const double turn = quarters - 4 * std::floor(quarters / 4);
  sine = turn == 0 ? s : turn == 1 ? c : turn == 2 ? -s : -c;
  cosine = turn == 0 ? c : turn == 1 ? -s : turn == 2 ? -c : s;
}

}  // namespace

void rotary_angles(int position, std::span<const float> frequencies, float scale, float* out) {
  for (size_t i = 0; i < frequencies.size(); ++i) {
    double sine, cosine;
    // The product is rounded to a float, as it was in training.
    sine_and_cosine(static_cast<float>(position) * frequencies[i], sine, cosine);
    out[i] = static_cast<float>(cosine * scale);
    out[frequencies.size() + i] = static_cast<float>(sine * scale);
  }
}

void run_attention(Device& device, const KvCache& cache, const AttentionLayer& layer,
                   std::span<const Span> spans, const Rows& qkv, const Rows* angles, Rows& out,
                   uint8_t* faults) {
  const int kv_heads = cache.shape.kv_heads, head_dim = cache.shape.head_dim, group = layer.heads / kv_heads;
  const PageLayout layout = page_layout(cache.shape.format, head_dim);
  const size_t block_bytes = cache.shape.block_bytes();
  // Heads that share keys go together, unless that would leave threads without work.
  const int splits = ceil_div<int64_t>(device.pool.size(), int64_t{qkv.count} * kv_heads);
  const int task_heads = ceil_div(group, splits), task_tokens = greater(1, kTaskRows / task_heads);

  std::vector<Job> jobs;
  size_t scratch = 0;
  int first_row = 0;
  for (const Span& span : spans) {
    const int count = span.tokens.size();
    for (int kv_head = 0; kv_head < kv_heads; ++kv_head) {
      for (int token = 0; token < count; token += task_tokens) {
        for (int head = 0; head < group; head += task_heads) {
          const int row = first_row + token, query_at = (kv_head * group + head) * head_dim;
          const AttentionTask task{
              .layout = layout,
              .pages = cache.memory.data() + (layer.layer * kv_heads + kv_head) * layout.bytes,
              .block_bytes = block_bytes,
              .blocks = span.tables[layer.group].data(),
              .position = span.position + token,
              .tokens = lesser(task_tokens, count - token),
              .heads = lesser(task_heads, group - head),
              .queries = qkv.row(row) + query_at,
              .keys = qkv.row(row) + (layer.heads + kv_head) * head_dim,
              .values = qkv.row(row) + (layer.heads + kv_heads + kv_head) * head_dim,
              .qkv_stride = qkv.stride(),
              .angles = angles ? angles->row(row) : nullptr,
              .angle_stride = angles ? angles->stride() : 0,
              .rotated = angles ? angles->width : 0,
              .query_weight = data_or_null(layer.query_weight),
              .key_weight = data_or_null(layer.key_weight),
              .epsilon = layer.epsilon,
              .scale = layer.scale,
              .cap = layer.cap,
              .window = layer.window > 0 ? layer.window : kMaxDimension,
              .out = out.row(row) + query_at,
              .out_stride = out.stride(),
          };
          jobs.push_back({task, row, head == 0});
          scratch = greater(scratch, attention_scratch_floats(task));
        }
      }
    }
    first_row += count;
  }
  device.reserve_scratch(scratch);

  const auto run = [&](bool store, bool attend) {
    device.pool.for_each(jobs.size(), [&](int index, int thread) {
      const Job& job = jobs[index];
      float* own = device.scratch[thread].data<float>();
      if (store && job.stores) device.kernels.store_kv(job.task, own, faults + job.row);
      if (attend) device.kernels.attend(job.task, own);
    });
  };
  // When each head of each span is one job, as in decoding, no job reads what another stores.
  if (jobs.size() == spans.size() * kv_heads) return run(true, true);
  run(true, false);
  run(false, true);
}

}  // namespace elinvar
