#include "program.h"

#include <algorithm>

namespace elinvar {
namespace {

constexpr int kMaxBatch = 1 << 16, kMaxFanout = 256;

// Checks the entries that the span can see, and points the earlier ones at a live block: attention
// scores whole chunks of keys, so it may read one block before the first that it uses.
void prepare_table(const KvCache& cache, int position, int64_t end, std::vector<int32_t>& table) {
  if (cache.window == 0) return;
  require(end <= static_cast<int64_t>(table.size()) * kBlock, "a span has too few blocks");
  const int64_t pool = cache.memory.size() / cache.shape.block_bytes();
  const size_t first = greater(0, position + 1 - cache.window) / kBlock;
  for (size_t i = first; i < table.size(); ++i)
    require(table[i] >= 0 && table[i] < pool, "a block index is outside the cache");
  std::fill_n(table.begin(), first, table[first]);
}

}  // namespace

Program::Program(Device& device) : device_(device), linear_(device) {}

void Program::add_cache(const KvCache& cache) {
  const Device::Turn turn(device_);
  const size_t block_bytes = cache.shape.block_bytes();
  require(block_bytes == 0 || cache.memory.size() % block_bytes == 0,
          "the cache must be a whole number of blocks");
  require(reinterpret_cast<uintptr_t>(cache.memory.data()) % alignof(float) == 0, "the cache is not aligned");
  paused_at_.reset();
  caches_.push_back(cache);
}

int Program::add_slot(int width, bool outputs_only, int fanout) {
  const Device::Turn turn(device_);
  require(is_dimension(width), "a slot's width must be from 1 to 2^24");
  require(fanout > 0 && fanout <= kMaxFanout, "a token may have from 1 to 256 experts");
  paused_at_.reset();
  slots_.push_back({width, outputs_only, fanout});
  return slots_.size() - 1;
}

Rows& Program::slot(int index) {
  require(index >= 0 && static_cast<size_t>(index) < slots_.size(), "no such slot");
  return slots_[index];
}

void Program::pause() {
  const Device::Turn turn(device_);
  operations_.emplace_back();
}

void Program::check(std::span<Span> spans) const {
  int64_t rows = 0;
  for (Span& span : spans) {
    const int64_t count = span.tokens.size(), end = span.position + count;
    require(count > 0 && span.position >= 0 && end <= context_,
            "a span needs tokens, at positions that the model has");
    require(span.outputs >= 0 && span.outputs <= count, "a span has more outputs than tokens");
    require(span.tables.size() == caches_.size(), "a span needs one block table for each cache group");
    for (size_t group = 0; group < caches_.size(); ++group)
      prepare_table(caches_[group], span.position, end, span.tables[group]);
    for (int token : span.tokens)
      require(token >= 0 && token < vocabulary_, "a token id is outside the vocabulary");
    rows += count;
  }
  require(rows > 0 && rows <= kMaxBatch, "a batch must have from 1 to 65536 tokens");
}

std::vector<int> Program::run(std::vector<Span> spans) {
  const Device::Turn turn(device_);
  check(spans);
  paused_at_.reset();
  spans_ = std::move(spans);
  tokens_.clear(), positions_.clear(), output_rows_.clear();
  for (const Span& span : spans_) {
    const int count = span.tokens.size();
    for (int i = 0; i < count; ++i) {
      if (i >= count - span.outputs) output_rows_.push_back(tokens_.size());
      tokens_.push_back(span.tokens[i]);
      positions_.push_back(span.position + i);
    }
  }
  faults_.assign(tokens_.size(), 0);
  for (Rows& rows : slots_) rows.resize((rows.outputs_only ? output_rows_ : tokens_).size() * rows.fanout);
  return proceed();
}

std::vector<int> Program::resume() {
  const Device::Turn turn(device_);
  require(paused_at_.has_value(), "no run is paused");
  return proceed();
}

std::vector<int> Program::proceed() {
  size_t next = paused_at_ ? *paused_at_ + 1 : 0;
  paused_at_.reset();
  for (; next < operations_.size() && operations_[next]; ++next) operations_[next]();
  if (next < operations_.size()) paused_at_ = next;

  std::vector<int> faulty;
  for (size_t row = 0; row < faults_.size(); ++row) {
    if (faults_[row]) faulty.push_back(row);
  }
  return faulty;
}

std::vector<Choice> Program::sample(int logits, std::span<const Draw> draws) {
  const Device::Turn turn(device_);
  return sample_rows(device_, slot(logits), draws);
}

void Program::write(int index, std::span<const float> values, bool resize) {
  const Device::Turn turn(device_);
  Rows& rows = slot(index);
  const size_t width = rows.width;
  if (resize) {
    require(values.size() / width <= kMaxBatch, "too many rows");
    paused_at_.reset();
    rows.resize(values.size() / width);
  }
  require(values.size() == rows.count * width, "the values do not fill the slot");
  for (int row = 0; row < rows.count; ++row) std::copy_n(&values[row * width], width, rows.row(row));
}

std::vector<float> Program::read(int index, int& width) {
  const Device::Turn turn(device_);
  const Rows& rows = slot(index);
  width = rows.width;
  std::vector<float> values;
  values.reserve(static_cast<size_t>(rows.count) * width);
  for (int row = 0; row < rows.count; ++row)
    values.insert(values.end(), rows.row(row), rows.row(row) + width);
  return values;
}

}  // namespace elinvar
