#include "runtime/sampler.h"

#include <algorithm>
#include <array>
#include <cmath>

namespace elinvar {
namespace {

constexpr float kMasked = -INFINITY;
constexpr int kScratchRows = 4;

// SplitMix64's output function.
uint64_t scramble(uint64_t x) {
  x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9;
  x = (x ^ x >> 27) * 0x94d049bb133111eb;
  return x ^ x >> 31;
}

NoiseKey noise_key(uint64_t seed, int position) {
  constexpr uint64_t kGolden = 0x9e3779b97f4a7c15;
  const uint64_t key = scramble(scramble(seed + kGolden) + kGolden * static_cast<uint64_t>(position));
  return {static_cast<uint32_t>(key), static_cast<uint32_t>(key >> 32)};
}

// Probability mass in fixed point, where sums are exact and so have no order.
int64_t mass_of(float weight) { return static_cast<int64_t>(weight * 0x1p38f); }

// Orders token ids by rank, highest first, and then by id.
struct ByRank {
  const float* ranks;

  bool operator()(int a, int b) const { return ranks[a] != ranks[b] ? ranks[a] > ranks[b] : a < b; }
};

// Serves one request, in one thread's scratch memory.
class Sampler {
 public:
  Sampler(Isa isa, const float* logits, int count, float* scratch, size_t stride)
      : isa_(isa),
        logits_(logits),
        count_(count),
        scores_(scratch),
        weights_(scratch + stride),
        spare_(scratch + 2 * stride),
        ids_(reinterpret_cast<int32_t*>(scratch + 3 * stride)) {}

  void sample(const SampleRequest& request, SampleResult& result) {
    const float raw_peak = kernels::checked_max(isa_, logits_, count_, false);
    if (std::isnan(raw_peak)) return;
    result.token = request.token >= 0 ? request.token : pick(request, raw_peak);
    if (result.token < 0 || request.top_logprobs < 0) return;
    if (request.token >= 0) result.rank = rank_of(request.token);
    if (!request.processed_logprobs || request.token >= 0)
      return report(logits_, raw_peak, request.top_logprobs, result);
    if (request.temperature == 0) {
      std::fill_n(scores_, count_, kMasked);
      scores_[result.token] = 0;
    }
    report(scores_, kernels::checked_max(isa_, scores_, count_, true), request.top_logprobs, result);
  }

 private:
  // The next token, or kAllMasked or kNotFinite.
  int pick(const SampleRequest& request, float peak) {
    const bool edited = !request.repeated.empty() || !request.biased.empty() || !request.allowed.empty();
    if (!edited && request.temperature == 0) return kernels::find_first(isa_, logits_, count_, peak);
    std::copy_n(logits_, count_, scores_);
    if (edited) {
      edit(request);
      peak = kernels::checked_max(isa_, scores_, count_, true);
      if (!std::isfinite(peak)) return peak == kMasked ? kAllMasked : kNotFinite;
    }
    if (request.temperature == 0) return kernels::find_first(isa_, scores_, count_, peak);
    filter(request, peak);
    kernels::add_gumbel_noise(isa_, scores_, count_, noise_key(request.seed, request.position), spare_);
    return kernels::find_first(isa_, spare_, count_, kernels::checked_max(isa_, spare_, count_, true));
  }

  // Applies the repetition penalty, the biases and the mask.
  void edit(const SampleRequest& request) {
    for (int id : request.repeated) {
      const float logit = logits_[id];
      scores_[id] =
          lesser(logit > 0 ? logit / request.repetition_penalty : logit * request.repetition_penalty, 1e30f);
    }
    for (size_t i = 0; i < request.biased.size(); ++i) scores_[request.biased[i]] += request.biases[i];
    for (int first = 0; !request.allowed.empty() && first < count_; first += 8) {
      const int bits = request.allowed[first / 8];
      for (int i = 0; bits != 0xff && i < 8; ++i)
        scores_[first + i] = bits >> i & 1 ? scores_[first + i] : kMasked;
    }
  }

  // Each filter sees the distribution that the one before it left.
  void filter(const SampleRequest& request, float peak) {
    const bool by_count = request.top_k > 0 && request.top_k < count_;
    const bool any = by_count || request.top_p < 1 || request.min_p > 0 || request.typical_p < 1;
    kernels::temper(isa_, scores_, count_, peak, request.temperature, any ? weights_ : nullptr);
    if (!any) return;
    kept_ = 0;
    for (int id = 0; id < count_; ++id) {
      // Without a branch, which a random mask would defeat.
      ids_[kept_] = id;
      kept_ += scores_[id] != kMasked ? 1 : 0;
    }
    in_rank_order_ = request.typical_p < 1;
    if (by_count)
      keep_leading(scores_, [](int) { return int64_t{1}; }, [&](int64_t) { return int64_t{request.top_k}; });
    if (request.top_p < 1) keep_mass(scores_, request.top_p);
    if (request.min_p > 0) keep_if([&](int id) { return weights_[id] >= request.min_p; });
    if (request.typical_p < 1) keep_typical(request.typical_p);
  }

  // Ranks tokens by how close their surprise is to the entropy.
  void keep_typical(float fraction) {
    double total = 0, moment = 0;
    for (int id : kept()) {
      total += weights_[id];
      moment += double{weights_[id]} * scores_[id];
    }
    const float mean = static_cast<float>(moment / total);
    for (int id : kept()) spare_[id] = -std::fabs(scores_[id] - mean);
    in_rank_order_ = false;
    keep_mass(spare_, fraction);
  }

  void keep_mass(const float* ranks, float fraction) {
    keep_leading(
        ranks, [&](int id) { return mass_of(weights_[id]); },
        [&](int64_t total) {
          return greater<int64_t>(1, static_cast<int64_t>(static_cast<double>(total) * fraction));
        });
  }

  // Keeps the fewest leading tokens whose sizes add up to the goal, going by rank (at most 0,
  // highest first) and then by id. A histogram finds the cut's bucket, and halving finds the cut in it.
  template <class Size, class Goal> void keep_leading(const float* ranks, Size size, Goal goal) {
    constexpr int kBuckets = 1024, kPerUnit = 32, kFewEnoughToSort = 64;
    const auto bucket = [&](int id) {
      return static_cast<int>(lesser<float>(kBuckets - 1, -ranks[id] * kPerUnit));
    };
    std::array<int64_t, kBuckets> sizes{};
    for (int id : kept()) sizes[bucket(id)] += size(id);
    int64_t total = 0;
    for (int64_t part : sizes) total += part;
    int64_t missing = goal(total);
    int cut = 0;
    for (; cut < kBuckets && sizes[cut] < missing; ++cut) missing -= sizes[cut];

    keep_if([&](int id) { return bucket(id) <= cut; });
    int32_t* const end = ids_ + kept_;
    int32_t* next = std::partition(ids_, end, [&](int id) { return bucket(id) < cut; });
    int32_t* last = end;  // The cut is between `next` and `last`.
    while (!in_rank_order_ && last - next > kFewEnoughToSort) {
      int32_t* const middle = next + (last - next) / 2;
      std::nth_element(next, middle, last, ByRank{ranks});
      int64_t half = 0;
      for (const int32_t* id = next; id < middle; ++id) half += size(*id);
      if (half < missing) {
        missing -= half;
        next = middle;
      } else {
        last = middle;
      }
    }
    std::sort(next, last, ByRank{ranks});
    while (next < last && missing > 0) missing -= size(*next++);
    kept_ = next - ids_;
    for (; next < end; ++next) scores_[*next] = kMasked;
  }

  template <class Test> void keep_if(Test test) {
    int still = 0;
    for (int id : kept()) {
      if (test(id)) {
        ids_[still++] = id;
      } else {
        scores_[id] = kMasked;
      }
    }
    kept_ = still;
  }

  std::span<int32_t> kept() const { return {ids_, static_cast<size_t>(kept_)}; }

  // A token's place in the order of `ByRank`, from 1.
  int rank_of(int token) const {
    const float own = logits_[token];
    int ahead = 0;
    for (int id = 0; id < token; ++id) ahead += logits_[id] >= own ? 1 : 0;
    for (int id = token; id < count_; ++id) ahead += logits_[id] > own ? 1 : 0;
    return ahead + 1;
  }

  // Fills in the log-probabilities. `result.top_logprobs` has room for them, so nothing is allocated here.
  void report(const float* scores, float peak, int wanted, SampleResult& result) {
    const float normalizer = kernels::log_sum_exp(isa_, scores, count_, peak);
    result.logprob = scores[result.token] - peak - normalizer;
    if (wanted == 0) return;
    keep_best(scores, lesser(wanted, count_));
    for (int id : kept()) result.top_logprobs.emplace_back(id, scores[id] - peak - normalizer);
  }

  // Keeps the best tokens that are not masked, in order. Whenever twice as many as are wanted have been
  // gathered, the better half stays, and its worst is the score to beat.
  void keep_best(const float* scores, int wanted) {
    float floor = kMasked;
    kept_ = 0;
    for (int id = 0; id < count_; ++id) {
      if (!(scores[id] > floor)) continue;
      ids_[kept_++] = id;
      if (kept_ < 2 * wanted) continue;
      std::nth_element(ids_, ids_ + wanted - 1, ids_ + kept_, ByRank{scores});
      kept_ = wanted;
      floor = scores[ids_[wanted - 1]];
    }
    std::sort(ids_, ids_ + kept_, ByRank{scores});
    kept_ = lesser(kept_, wanted);
  }

  const Isa isa_;
  const float* const logits_;
  const int count_;
  float* const scores_;   // [count_]: the logits, as edits and filters leave them.
  float* const weights_;  // [count_]: exp(scores_)
  float* const spare_;    // [count_]
  int32_t* const ids_;    // [kept_]: the tokens that the filters have left.
  int kept_ = 0;
  // Whether a filter must sort the bucket that it cuts: typical-p adds floats in the order of `ids_`.
  bool in_rank_order_ = false;
};

void check(const SampleRequest& request, const Rows& logits) {
  const auto is_token = [&](int id) { return id >= 0 && id < logits.width; };
  require(request.row >= 0 && request.row < logits.count, "the last run has no such row of logits");
  require(request.token < logits.width && std::ranges::all_of(request.repeated, is_token) &&
              std::ranges::all_of(request.biased, is_token),
          "a token id is outside the vocabulary");
  require(request.allowed.empty() || request.allowed.size() * 8 >= static_cast<size_t>(logits.width),
          "the mask needs a bit for each token");
  require(request.biased.size() == request.biases.size(), "each biased token needs one bias");
  require(std::isfinite(request.temperature) && request.temperature >= 0,
          "the temperature must be finite, and not negative");
  require(request.top_p >= 0 && request.typical_p >= 0 && request.min_p <= 1,
          "a probability is outside 0 to 1");
}

}  // namespace

std::vector<SampleResult> sample_rows(Device& device, const Rows& logits,
                                      std::span<const SampleRequest> requests) {
  std::vector<SampleResult> results(requests.size());
  for (size_t i = 0; i < requests.size(); ++i) {
    check(requests[i], logits);
    if (requests[i].top_logprobs > 0)
      results[i].top_logprobs.reserve(lesser(requests[i].top_logprobs, logits.width));
  }
  device.reserve_scratch(kScratchRows * logits.stride());
  device.pool.for_each(requests.size(), [&](int i, int thread) {
    Sampler sampler(device.isa, logits.row(requests[i].row), logits.width,
                    device.scratch[thread].data<float>(), logits.stride());
    sampler.sample(requests[i], results[i]);
  });
  return results;
}

}  // namespace elinvar
