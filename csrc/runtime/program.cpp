#include "runtime/program.h"

#include <algorithm>

namespace elinvar {
namespace {

constexpr int kMaxBatch = 1 << 16;
constexpr int kMaxFanout = 256;

// Checks the entries that the span can see, and points the earlier ones at a live block: attention
// scores whole chunks of keys, so it may read one block before the first that it uses.
void prepare_table(const KvCache& cache, const Span& span, std::vector<int32_t>& table) {
  if (cache.window == 0) return;
  const int64_t end = span.position + span.tokens.size();
  require(end <= static_cast<int64_t>(table.size()) * kBlock, "a span has too few blocks");
  const int64_t pool = cache.memory.size() / cache.shape.block_bytes();
  const size_t first = greater(0, span.position + 1 - cache.window) / kBlock;
  for (size_t i = first; i < table.size(); ++i)
    require(table[i] >= 0 && table[i] < pool, "a block index is outside the cache");
  std::fill_n(table.begin(), first, table[first]);
}

// Checks [source, *snapshots, target]. At position 0 the source is not read, and becomes the target.
void prepare_table(const StateCache& cache, const Span& span, std::vector<int32_t>& table) {
  if (cache.shape.layers == 0) return;
  require(table.size() == span.checkpoints.size() + 2,
          "a span needs a block of state to read, one for each checkpoint, and one to write");
  require(span.drafts <= cache.shape.max_drafts, "a span has more drafts than its state can take back");
  if (span.position == 0) table.front() = table.back();
  const int64_t pool = cache.memory.size() / block_bytes(cache.shape);
  for (const int32_t block : table) require(block >= 0 && block < pool, "a block index is outside the cache");
}

void check_checkpoints(const Span& span) {
  const int count = span.tokens.size();
  require(span.drafts >= 0 && span.drafts < count, "a span needs a token that is not a draft");
  int previous = span.position;
  for (const int checkpoint : span.checkpoints) {
    require(checkpoint > previous && checkpoint <= span.position + count - span.drafts,
            "a span's checkpoints must rise within it, and cover no draft");
    previous = checkpoint;
  }
}

void check_whole_text(const Span& span) {
  require(span.position == 0 && span.outputs == 1, "an encoder takes whole texts, with one output each");
  require(span.unpooled >= 0 && span.unpooled < std::ssize(span.tokens), "a text needs a token to pool");
}

void require_pool(std::span<const uint8_t> memory, size_t block_bytes) {
  require(block_bytes == 0 || memory.size() % block_bytes == 0, "the cache must be a whole number of blocks");
  require(reinterpret_cast<uintptr_t>(memory.data()) % alignof(float) == 0, "the cache is not aligned");
}

Batch make_batch(std::vector<Span> spans) {
  Batch batch;
  const bool has_adapters = std::ranges::any_of(spans, &Span::adapter);
  for (const Span& span : spans) {
    const int count = span.tokens.size();
    for (int i = 0; i < count; ++i) {
      if (i >= count - span.outputs) batch.output_rows.push_back(batch.tokens.size());
      batch.tokens.push_back(span.tokens[i]);
      batch.positions.push_back(span.position + i);
      if (has_adapters) batch.adapters.push_back(span.adapter);
    }
  }
  batch.faults.resize(batch.tokens.size());
  batch.spans = std::move(spans);
  return batch;
}

}  // namespace

void Program::add_cache(const KvCache& cache) {
  const Device::Lock lock(context_.device);
  require_pool(cache.memory, cache.shape.block_bytes());
  paused_at_.reset();
  context_.caches.push_back(cache);
}

void Program::add_state(const StateCache& cache) {
  const Device::Lock lock(context_.device);
  require_pool(cache.memory, block_bytes(cache.shape));
  paused_at_.reset();
  context_.caches.push_back(cache);
}

int Program::add_slot(int width, bool outputs_only, int fanout) {
  const Device::Lock lock(context_.device);
  require(is_dimension(width), "a slot's width must be from 1 to 2^24");
  require(fanout > 0 && fanout <= kMaxFanout, "a token may have from 1 to 256 experts");
  paused_at_.reset();
  context_.slots.push_back({width, outputs_only, fanout});
  return context_.slots.size() - 1;
}

void Program::add_node(Node node, bool joins) {
  const Device::Lock lock(context_.device);
  paused_at_.reset();
  std::unique_ptr<Op> op = make_op(context_, std::move(node));
  if (!joins) return ops_.push_back(std::move(op));
  require(!ops_.empty() && ops_.back(), "there is no operation to join");
  ops_.back()->join(std::move(op));
}

void Program::add_pause() {
  const Device::Lock lock(context_.device);
  ops_.emplace_back();
}

// Checks the spans, and makes their block tables safe to read.
void Program::prepare(std::span<Span> spans) const {
  int64_t rows = 0;
  for (Span& span : spans) {
    const int64_t count = span.tokens.size();
    const int64_t end = span.position + count;
    require(count > 0 && span.position >= 0 && end <= context_.max_positions,
            "a span needs tokens, at positions that the model has");
    require(span.outputs >= 0 && span.outputs <= count, "a span has more outputs than tokens");
    require(span.tables.size() == context_.caches.size(),
            "a span needs one block table for each cache group");
    check_checkpoints(span);
    if (context_.takes_whole_texts) check_whole_text(span);
    for (size_t group = 0; group < span.tables.size(); ++group) {
      const auto prepare = [&](const auto& cache) { prepare_table(cache, span, span.tables[group]); };
      std::visit(prepare, context_.caches[group]);
    }
    for (int token : span.tokens)
      require(token >= 0 && token < context_.vocabulary, "a token id is outside the vocabulary");
    rows += count;
  }
  require(rows > 0 && rows <= kMaxBatch, "a batch must have from 1 to 65536 tokens");
}

std::vector<int> Program::run(std::vector<Span> spans) {
  const Device::Lock lock(context_.device);
  prepare(spans);
  paused_at_.reset();
  context_.batch = make_batch(std::move(spans));
  const Batch& batch = context_.batch;
  for (Rows& rows : context_.slots) {
    const size_t tokens = rows.outputs_only ? batch.output_rows.size() : batch.tokens.size();
    rows.resize(tokens * rows.fanout);
  }
  return proceed();
}

std::vector<int> Program::resume() {
  const Device::Lock lock(context_.device);
  require(paused_at_.has_value(), "no run is paused");
  return proceed();
}

std::vector<int> Program::proceed() {
  size_t next = paused_at_ ? *paused_at_ + 1 : 0;
  paused_at_.reset();
  std::optional<Profile>& profile = context_.device.pool.profile;
  const auto started = std::chrono::steady_clock::now();
  for (; next < ops_.size() && ops_[next]; ++next) {
    if (profile) profile->enter(ops_[next]->name, next);
    ops_[next]->run(context_);
    if (time_slice_ && std::chrono::steady_clock::now() - started >= *time_slice_) break;
  }
  if (next < ops_.size()) paused_at_ = next;

  const std::vector<uint8_t>& faults = context_.batch.faults;
  std::vector<int> faulty;
  for (size_t row = 0; row < faults.size(); ++row) {
    if (faults[row]) faulty.push_back(row);
  }
  return faulty;
}

std::vector<SampleResult> Program::sample(int logits, std::span<const SampleRequest> requests) {
  const Device::Lock lock(context_.device);
  if (auto& profile = context_.device.pool.profile) profile->enter("sample", -1);
  return sample_rows(context_.device, context_.slot(logits), requests);
}

void Program::write(int slot, std::span<const float> values, bool resize) {
  const Device::Lock lock(context_.device);
  Rows& rows = context_.slot(slot);
  const size_t width = rows.width;
  if (resize) {
    require(values.size() / width <= kMaxBatch, "too many rows");
    paused_at_.reset();
    rows.resize(values.size() / width);
  }
  require(values.size() == rows.count * width, "the values do not fill the slot");
  for (int row = 0; row < rows.count; ++row) std::copy_n(&values[row * width], width, rows.row(row));
}

std::vector<float> Program::read(int slot, int& width) {
  const Device::Lock lock(context_.device);
  const Rows& rows = context_.slot(slot);
  width = rows.width;
  std::vector<float> values;
  values.reserve(static_cast<size_t>(rows.count) * width);
  for (int row = 0; row < rows.count; ++row)
    values.insert(values.end(), rows.row(row), rows.row(row) + width);
  return values;
}

}  // namespace elinvar
