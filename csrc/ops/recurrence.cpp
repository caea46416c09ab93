// The gated delta rule and Mamba-2's selective scan. backend/ops/recurrent.py describes the attributes.
//
// A head's matrix advances only over tokens that are sure. Drafts run on a copy and leave their updates
// in a log, of which the next span applies those that were accepted.
#include "kernels/recurrence.h"

#include <algorithm>
#include <atomic>
#include <cstring>

#include "runtime/state_slot.h"

namespace elinvar {
namespace {

StateHeader read_header(const float* head) {
  StateHeader header;
  std::memcpy(&header, head, sizeof header);
  return header;
}

void write_header(float* head, StateHeader header) { std::memcpy(head, &header, sizeof header); }

template <Recurrence Rule> class RecurrentHeads : public Op {
 public:
  explicit RecurrentHeads(Arguments& node)
      : out_(node.output()),
        x_(node.input("x")),
        gates_(node.input("gates")),
        state_(node),
        shape_(state_.shape()),
        layout_(state_layout(shape_)),
        key_heads_(node.attribute<int>("key_heads")),
        gate_start_(node.attribute<int>("gate_start")),
        rates_(node.row("rates", shape_.heads)),
        step_bias_(node.row("step_bias", shape_.heads)) {
    if (!kIsDelta) {
      skip_ = node.row("skip", shape_.heads);
      min_step_ = node.attribute<float>("min_step");
      max_step_ = node.attribute<float>("max_step");
    }
    require(has_every_token(out_) && has_every_token(x_) && has_every_token(gates_),
            "a recurrence needs every row");
    require(shape_.heads > 0 && key_heads_ > 0 && shape_.heads % key_heads_ == 0,
            "the value heads must be a multiple of the key heads");
    require(out_.width == shape_.heads * shape_.value_dim &&
                x_.width == out_.width + 2 * key_heads_ * shape_.key_dim && gate_start_ >= 0 &&
                gates_.width - gate_start_ >= (kIsDelta ? 2 : 1) * shape_.heads,
            "the slots do not fit the recurrent heads");
  }

  void run(Context& context) const override {
    Device& device = context.device;
    Batch& batch = context.batch;
    const std::vector<int> rows = first_rows(batch);
    device.reserve_scratch(recurrence_scratch_floats(shape_) + matrix_floats());
    device.count_reads(batch.spans.size() * shape_.heads * matrix_floats() * sizeof(float));
    const int width = item_width(batch, device.pool.planned_size());
    const int pieces = ceil_div(shape_.value_dim, width);
    const auto stays_whole = [&](const Span& span) { return pieces == 1 || !can_cut(span); };
    std::atomic<bool> misplaced = false;
    device.pool.for_each(batch.spans.size() * shape_.heads * pieces, [&](int item, int thread) {
      const int index = item / pieces / shape_.heads;
      const int head = item / pieces % shape_.heads;
      const int piece = item % pieces;
      const Span& span = batch.spans[index];
      const bool is_whole = stays_whole(span);
      if (is_whole && piece > 0) return;
      HeadTask task = describe(rows[index], head, batch);
      if (!is_whole) {
        task.first_value = piece * width;
        task.end_value = lesser(task.end_value, task.first_value + width);
      }
      if (!run_head(device.isa, task, span, head, device.scratch[thread].data<float>())) {
        misplaced = true;
      } else if (is_whole) {
        write_headers(span, head);
      }
    });
    require(!misplaced, "a span's source does not have the state at its position");
    // Only now has every piece read its source's header, which may be the target's.
    for (const Span& span : batch.spans) {
      if (stays_whole(span)) continue;
      for (int head = 0; head < shape_.heads; ++head) write_headers(span, head);
    }
  }

 private:
  static constexpr bool kIsDelta = Rule == Recurrence::delta_rule;

  size_t matrix_floats() const { return layout_.log_at - layout_.matrix_at; }

  // Whether threads may share a head, each with some of its values. The log of drafts has only one writer.
  static bool can_cut(const Span& span) { return span.drafts == 0 && span.tokens.size() >= kRecurrenceChunk; }

  // Values to an item: a head's, unless prompts would then leave threads with fewer than two.
  int item_width(const Batch& batch, int threads) const {
    constexpr int kTile = 2 * kStrip;  // The widest of any instruction set.
    const int heads = std::ranges::count_if(batch.spans, can_cut) * shape_.heads;
    const int pieces = heads == 0 || threads == 1 ? 1 : ceil_div(2 * threads, heads);
    return round_up(ceil_div(shape_.value_dim, pieces), kTile);
  }

  // The columns are [queries, keys, values] and [b, a] for the delta rule, and [x, B, C] for Mamba-2.
  HeadTask describe(int row, int head, Batch& batch) const {
    const int all_keys = key_heads_ * shape_.key_dim;
    const int own_keys = head / (shape_.heads / key_heads_) * shape_.key_dim;
    const int own_values = head * shape_.value_dim;
    const float* x = x_.row(row);
    const float* gates = gates_.row(row) + gate_start_ + head;
    return {.rule = Rule,
            .shape = shape_,
            .first_value = 0,
            .end_value = static_cast<int>(layout_.padded_values),
            .queries = x + own_keys + (kIsDelta ? 0 : out_.width + all_keys),
            .keys = x + own_keys + (kIsDelta ? all_keys : out_.width),
            .values = x + own_values + (kIsDelta ? 2 * all_keys : 0),
            .stride = x_.stride(),
            .steps = kIsDelta ? gates + shape_.heads : gates,
            .strengths = kIsDelta ? gates : nullptr,
            .gate_stride = gates_.stride(),
            .out = out_.row(row) + own_values,
            .out_stride = out_.stride(),
            .faults = &batch.faults[row],
            .rate = rates_[head],
            .step_bias = step_bias_[head],
            .skip = kIsDelta ? 0 : skip_[head],
            .min_step = min_step_,
            .max_step = max_step_};
  }

  // Where the task's values begin in a matrix, and their size there.
  size_t piece_at(const HeadTask& task) const {
    return static_cast<size_t>(task.first_value) * shape_.key_dim;
  }
  size_t piece_floats(const HeadTask& task) const {
    return static_cast<size_t>(task.end_value - task.first_value) * shape_.key_dim;
  }

  // The matrix at the span's position, which is `spare` if it had to be made. Null if the source lacks it.
  const float* starting_matrix(Isa isa, const HeadTask& task, const Span& span, const float* source,
                               float* spare) const {
    if (span.position == 0) {
      std::fill_n(spare + piece_at(task), piece_floats(task), 0.0f);
      return spare;
    }
    const StateHeader header = read_header(source);
    const int64_t accepted = int64_t{span.position} - header.position;
    if (accepted == 0) return source + layout_.matrix_at;
    if (accepted < 0 || accepted > lesser(header.logged, shape_.max_drafts)) return nullptr;
    kernels::replay_head(isa, task, source + layout_.log_at, accepted, source + layout_.matrix_at, spare);
    return spare;
  }

  size_t head_at(int head) const { return layout_.heads_at + head * layout_.head; }

  bool run_head(Isa isa, const HeadTask& task, const Span& span, int head, float* scratch) const {
    float* target = state_.target(span) + head_at(head);
    float* matrix = target + layout_.matrix_at;
    const float* current = starting_matrix(isa, task, span, state_.source(span) + head_at(head), matrix);
    if (!current) return false;

    int done = 0;
    for (size_t i = 0; i < span.checkpoints.size(); ++i) {
      const int stop = span.checkpoints[i] - span.position;
      kernels::advance_head(isa, task, done, stop, current, matrix, nullptr, scratch);
      current = matrix;
      done = stop;
      float* snapshot = state_.snapshot(span, i) + head_at(head) + layout_.matrix_at;
      std::memmove(snapshot + piece_at(task), matrix + piece_at(task), piece_floats(task) * sizeof(float));
    }

    const int count = span.tokens.size();
    const int sure = count - span.drafts;
    kernels::advance_head(isa, task, done, sure, current, matrix, nullptr, scratch);
    float* copy = scratch + recurrence_scratch_floats(shape_);
    kernels::advance_head(isa, task, sure, count, matrix, copy, target + layout_.log_at, scratch);
    return true;
  }

  void write_headers(const Span& span, int head) const {
    for (size_t i = 0; i < span.checkpoints.size(); ++i)
      write_header(state_.snapshot(span, i) + head_at(head), {span.checkpoints[i], 0});
    const int sure = span.tokens.size() - span.drafts;
    write_header(state_.target(span) + head_at(head), {span.position + sure, span.drafts});
  }

  Rows& out_;
  const Rows& x_;
  const Rows& gates_;
  const StateSlot state_;
  const StateShape shape_;
  const StateLayout layout_;
  const int key_heads_, gate_start_;
  const std::vector<float> rates_, step_bias_;
  std::vector<float> skip_;
  float min_step_ = 0, max_step_ = 0;
};

const RegisterOp<RecurrentHeads<Recurrence::delta_rule>> delta_rule("delta_rule");
const RegisterOp<RecurrentHeads<Recurrence::selective_scan>> selective_scan("selective_scan");

}  // namespace
}  // namespace elinvar
