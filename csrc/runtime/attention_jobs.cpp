#include "runtime/attention_jobs.h"

#include <algorithm>
#include <cmath>

namespace elinvar {
namespace {

// A job is cut up if it is more than one in so many of a thread's fair share.
constexpr int kWholeJobsPerThread = 2;
// In parts, a job takes about this much longer in all, as measured on two cores of Zen 3: its scores cross
// between them. So jobs that keep a few threads nearly evenly busy stay whole.
constexpr double kCostOfCutting = 1.4;
// More cores are often of two kinds, and whole jobs would then wait for the slower.
constexpr int kFewThreads = 8;
// Reading keys and values from memory takes about as long as the arithmetic of this many rows.
constexpr int kRowsPerRead = 4;
// In rows times positions times dimensions: some 20 microseconds, below which two more loops cost too much.
constexpr double kLeastWorkToCut = 1 << 19;

// Any cut of the positions is free. Narrow dimensions are read from memory less well.
constexpr int kScoringPiecesPerThread = 4, kMixingPiecesPerThread = 2;

struct Kernels {
  const Kernel<void(const AttentionTask&, float*, uint8_t*)>& store;
  const Kernel<void(const AttentionTask&, float*)>& attend;
  const Kernel<void(const AttentionTask&, const AttentionPart&, float*)>& attend_in_part;
  size_t (*whole_floats)(const AttentionTask&);
  size_t (*part_floats)(const AttentionTask&);
  size_t (*shared_floats)(const AttentionTask&);
};

const Kernels kFloatKernels{kernels::store_kv,        kernels::attend,       kernels::attend_in_part,
                            attention_scratch_floats, attention_part_floats, attention_shared_floats};
const Kernels kIntegerKernels{
    kernels::store_integer_kv,        kernels::attend_with_integers,    kernels::attend_with_integers_in_part,
    integer_attention_scratch_floats, integer_attention_scratch_floats, integer_attention_shared_floats};

// A job, or a part of one.
struct Item {
  const AttentionJob* job;
  bool stores, is_whole;
  AttentionPart part;
};

double work_of(const AttentionJob& job) {
  if (!job.attends) return 0;
  const AttentionTask& task = job.task;
  const Range positions = scored_positions(task);
  const double rows = task.tokens * task.heads + kRowsPerRead;
  return rows * (positions.end - positions.begin) * task.layout.padded_dim;
}

// Number `index` of `count` nearly equal pieces, cut only at multiples of `unit`.
Range piece_of(Range range, int unit, int index, int count) {
  const int64_t first = range.begin / unit;
  const int64_t units = ceil_div(range.end, unit) - first;
  const int begin = (first + units * index / count) * unit;
  const int end = (first + units * (index + 1) / count) * unit;
  return {greater(begin, range.begin), lesser(end, range.end)};
}

class Plan {
 public:
  Plan(Device& device, Scratch& workspace, const AttentionJobs& all)
      : device_(device), all_(all), kernels_(all.is_integer ? kIntegerKernels : kFloatKernels) {
    const int threads = device.pool.planned_size();
    double total = 0, largest = 0;
    for (const AttentionJob& job : all.jobs) {
      total += work_of(job);
      largest = greater(largest, work_of(job));
    }
    const size_t rounds = ceil_div<size_t>(all.jobs.size(), threads);
    const bool is_even = threads <= kFewThreads && rounds * threads * largest <= kCostOfCutting * total;
    const auto is_cut = [&](const AttentionJob& job) {
      const double work = work_of(job);
      return threads > 1 && !is_even && work >= kLeastWorkToCut &&
             work * threads * kWholeJobsPerThread > total;
    };

    size_t own_floats = 0, shared_floats = 0, cut_rows = 0;
    for (const AttentionJob& job : all.jobs) {
      if (!is_cut(job)) {
        own_floats = greater(own_floats, kernels_.whole_floats(job.task));
        continue;
      }
      own_floats = greater(own_floats, kernels_.part_floats(job.task));
      shared_floats += kernels_.shared_floats(job.task);
      cut_rows += job.task.tokens * job.task.heads;
      cut_share_ += work_of(job) / total;
    }
    device.reserve_scratch(own_floats);
    // Every other thread waits for this plan, so its lists are allocated once.
    const size_t cut_threads = cut_rows > 0 ? threads : 0;
    first_.reserve(all.jobs.size() + kScoringPiecesPerThread * cut_threads);
    weighing_.reserve(cut_rows);
    mixing_.reserve(cut_rows + kMixingPiecesPerThread * cut_threads);
    float* shared = workspace.reserve<float>(shared_floats);

    for (const AttentionJob& job : all.jobs) {
      const bool stores = job.stores && !all.read_each_other;
      if (is_cut(job)) {
        cut(job, stores, shared, work_of(job) / total / cut_share_ * threads);
        shared += kernels_.shared_floats(job.task);
      } else if (stores || job.attends) {
        first_.push_back({&job, stores, true, {}});
      }
    }
  }

  void run() const {
    if (all_.read_each_other) {
      device_.pool.for_each(all_.jobs.size(), [&](int index, int thread) {
        if (all_.jobs[index].stores) store(all_.jobs[index], thread);
      });
    }
    const uint64_t mixed_bytes = all_.value_bytes * cut_share_;
    device_.count_reads(all_.key_bytes + all_.value_bytes - mixed_bytes);
    run_items(first_);
    if (weighing_.empty()) return;
    run_items(weighing_);
    device_.count_reads(mixed_bytes * value_passes_);
    run_items(mixing_);
  }

 private:
  // `threads` is the job's share of them.
  void cut(const AttentionJob& job, bool stores, float* shared, double threads) {
    const AttentionPart whole = whole_of(job.task, shared);
    cut_scoring(job, stores, whole, threads);
    AttentionPart part = whole;
    part.phase = Phase::weigh;
    for (int row = 0; row < whole.rows.end; ++row) {
      part.rows = {row, row + 1};
      weighing_.push_back({&job, false, false, part});
    }
    cut_mixing(job, whole, threads);
  }

  // The last piece has all of the job's own tokens, and stores them.
  void cut_scoring(const AttentionJob& job, bool stores, AttentionPart part, double threads) {
    const Range all = part.positions;
    const Range earlier{all.begin, job.task.position + 1};
    const int segments = ceil_div(earlier.end, kSegment) - earlier.begin / kSegment;
    const int pieces = lesser<int>(segments, std::ceil(kScoringPiecesPerThread * threads));
    for (int index = 0; index < pieces; ++index) {
      const bool is_last = index == pieces - 1;
      part.positions = piece_of(earlier, kSegment, index, pieces);
      if (is_last) part.positions.end = all.end;
      first_.push_back({&job, stores && is_last, false, part});
    }
  }

  // Dimensions are cut first, down to a cache line, so that each value is read once. Rows are cut only for
  // threads that would otherwise have nothing.
  void cut_mixing(const AttentionJob& job, const AttentionPart& whole, double threads) {
    constexpr int kLeastRows = 4;  // Fewer sums would wait for each other.
    const bool is_f16 = job.task.layout.format == KvFormat::f16;
    // Integer attention stores four positions together, so there it is two lines.
    const int line_dims = is_f16 || all_.is_integer ? kCacheLine / 2 : kCacheLine;
    const int columns =
        lesser<int>(ceil_div(whole.dims.end, line_dims), std::ceil(kMixingPiecesPerThread * threads));
    const int bands = greater(1, lesser<int>(std::lround(threads) / columns, whole.rows.end / kLeastRows));
    value_passes_ = greater(value_passes_, bands);
    AttentionPart part = whole;
    part.phase = Phase::mix;
    for (int column = 0; column < columns; ++column) {
      part.dims = piece_of(whole.dims, line_dims, column, columns);
      for (int band = 0; band < bands; ++band) {
        part.rows = piece_of(whole.rows, 1, band, bands);
        mixing_.push_back({&job, false, false, part});
      }
    }
  }

  void run_items(const std::vector<Item>& items) const {
    device_.pool.for_each(items.size(), [&](int index, int thread) {
      const Item& item = items[index];
      float* scratch = device_.scratch[thread].data<float>();
      if (item.stores) store(*item.job, thread);
      if (!item.is_whole) {
        kernels_.attend_in_part(device_.isa, item.job->task, item.part, scratch);
      } else if (item.job->attends) {
        kernels_.attend(device_.isa, item.job->task, scratch);
      }
    });
  }

  void store(const AttentionJob& job, int thread) const {
    kernels_.store(device_.isa, job.task, device_.scratch[thread].data<float>(), job.faults);
  }

  Device& device_;
  const AttentionJobs all_;
  const Kernels& kernels_;
  int value_passes_ = 1;
  double cut_share_ = 0;     // Of the work.
  std::vector<Item> first_;  // Whole jobs, and the scoring of the others.
  std::vector<Item> weighing_, mixing_;
};

}  // namespace

void run_attention(Device& device, Scratch& workspace, const AttentionJobs& all) {
  Plan(device, workspace, all).run();
}

}  // namespace elinvar
