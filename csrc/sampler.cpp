#include "sampler.h"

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

// Probability mass in fixed point, where sums are exact and so have no order.
int64_t mass_of(float weight) { return static_cast<int64_t>(weight * 0x1p38f); }

// One draw, in one thread's scratch memory.
class Sampler {
 public:
  Sampler(const KernelSet& kernels, const float* logits, int count, float* scratch, size_t stride)
      : kernels_(kernels),
        logits_(logits),
        count_(count),
        scores_(scratch),
        weights_(scratch + stride),
        spare_(scratch + 2 * stride),
        ids_(reinterpret_cast<int32_t*>(scratch + 3 * stride)) {}

  void choose(const Draw& draw, Choice& choice) {
    const float raw_peak = kernels_.checked_max(logits_, count_, false);
    if (std::isnan(raw_peak)) return;
    choice.token = draw.token >= 0 ? draw.token : pick(draw, raw_peak);
    if (choice.token < 0 || draw.alternatives < 0) return;
    if (!draw.processed_logprobs || draw.token >= 0)
      return report(logits_, raw_peak, draw.alternatives, choice);
    if (draw.temperature == 0) {
      std::fill_n(scores_, count_, kMasked);
      scores_[choice.token] = 0;
    }
    report(scores_, kernels_.checked_max(scores_, count_, true), draw.alternatives, choice);
  }

 private:
  int pick(const Draw& draw, float peak) {
    const bool edited = !draw.repeated.empty() || !draw.biased.empty() || !draw.allowed.empty();
    if (!edited && draw.temperature == 0) return kernels_.find_first(logits_, count_, peak);
    std::copy_n(logits_, count_, scores_);
    if (edited) {
      edit(draw);
      peak = kernels_.checked_max(scores_, count_, true);
      if (!std::isfinite(peak)) return peak == kMasked ? kAllMasked : kNotFinite;
    }
    if (draw.temperature == 0) return kernels_.find_first(scores_, count_, peak);
    filter(draw, peak);
    kernels_.add_gumbel_noise(scores_, count_, noise_key(draw.seed, draw.position), spare_);
    return kernels_.find_first(spare_, count_, kernels_.checked_max(spare_, count_, true));
  }

  void edit(const Draw& draw) {
    for (int id : draw.repeated) {
      const float logit = logits_[id];
      scores_[id] =
          lesser(logit > 0 ? logit / draw.repetition_penalty : logit * draw.repetition_penalty, 1e30f);
    }
    for (size_t i = 0; i < draw.biased.size(); ++i) scores_[draw.biased[i]] += draw.biases[i];
    for (int first = 0; !draw.allowed.empty() && first < count_; first += 8) {
      const int bits = draw.allowed[first / 8];
      for (int i = 0; bits != 0xff && i < 8; ++i)
        scores_[first + i] = bits >> i & 1 ? scores_[first + i] : kMasked;
    }
  }

  // Each filter sees the distribution that the one before it left.
  void filter(const Draw& draw, float peak) {
    const bool by_count = draw.top_k > 0 && draw.top_k < count_;
    const bool any = by_count || draw.top_p < 1 || draw.min_p > 0 || draw.typical_p < 1;
    kernels_.temper(scores_, count_, peak, draw.temperature, any ? weights_ : nullptr);
    if (!any) return;
    kept_ = 0;
    for (int id = 0; id < count_; ++id) {
      ids_[kept_] = id;
      kept_ += scores_[id] != kMasked;
    }
    if (by_count)
      keep_leading(scores_, [](int) { return int64_t{1}; }, [&](int64_t) { return int64_t{draw.top_k}; });
    if (draw.top_p < 1) keep_mass(scores_, draw.top_p);
    if (draw.min_p > 0) keep_if([&](int id) { return weights_[id] >= draw.min_p; });
    if (draw.typical_p < 1) keep_typical(draw.typical_p);
  }

  // Ranks tokens by how close their surprise is to the entropy.
  void keep_typical(float fraction) {
    double total = 0, moment = 0;
    for (int id : kept()) total += weights_[id], moment += double{weights_[id]} * scores_[id];
    const float mean = static_cast<float>(moment / total);
    for (int id : kept()) spare_[id] = -std::fabs(scores_[id] - mean);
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
  // highest first) and then by id. A histogram finds the cut, so only its bucket is sorted.
  template <class Size, class Goal> void keep_leading(const float* ranks, Size size, Goal goal) {
    constexpr int kBuckets = 1024, kPerUnit = 32;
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
    int32_t *const end = ids_ + kept_,
                   *next = std::partition(ids_, end, [&](int id) { return bucket(id) < cut; });
    std::sort(next, end, [&](int a, int b) { return ranks[a] != ranks[b] ? ranks[a] > ranks[b] : a < b; });
    while (next < end && missing > 0) missing -= size(*next++);
    for (kept_ = next - ids_; next < end; ++next) scores_[*next] = kMasked;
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

  // `choice.alternatives` has room for one more than is wanted, so nothing is allocated here.
  void report(const float* scores, float peak, size_t wanted, Choice& choice) const {
    auto& top = choice.alternatives;
    float floor = kMasked;
    for (int id = 0; wanted && id < count_; ++id) {
      if (scores[id] <= floor) continue;
      top.insert(std::find_if(top.begin(), top.end(), [&](auto& entry) { return entry.second < scores[id]; }),
                 {id, scores[id]});
      if (top.size() > wanted) top.pop_back();
      if (top.size() == wanted) floor = top.back().second;
    }
    const float normalizer = kernels_.log_sum_exp(scores, count_, peak);
    choice.logprob = scores[choice.token] - peak - normalizer;
    for (auto& entry : top) entry.second = entry.second - peak - normalizer;
  }

  const KernelSet& kernels_;
  const float* const logits_;
  const int count_;
  float *const scores_, *const weights_, *const spare_;
  int32_t* const ids_;
  int kept_ = 0;
};

void check(const Draw& draw, const Rows& logits) {
  const auto is_token = [&](int id) { return id >= 0 && id < logits.width; };
  require(draw.row >= 0 && draw.row < logits.count, "the last run has no such row of logits");
  require(draw.token < logits.width && std::ranges::all_of(draw.repeated, is_token) &&
              std::ranges::all_of(draw.biased, is_token),
          "a token id is outside the vocabulary");
  require(draw.allowed.empty() || draw.allowed.size() * 8 >= static_cast<size_t>(logits.width),
          "the mask needs a bit for each token");
  require(draw.biased.size() == draw.biases.size(), "each biased token needs one bias");
  require(std::isfinite(draw.temperature) && draw.temperature >= 0,
          "the temperature must be finite, and not negative");
  require(draw.top_p >= 0 && draw.typical_p >= 0 && draw.min_p <= 1, "a probability is outside 0 to 1");
}

}  // namespace

NoiseKey noise_key(uint64_t seed, int position) {
  constexpr uint64_t kGolden = 0x9e3779b97f4a7c15;
  const uint64_t key = scramble(scramble(seed + kGolden) + kGolden * static_cast<uint64_t>(position));
  return {static_cast<uint32_t>(key), static_cast<uint32_t>(key >> 32)};
}

std::vector<Choice> sample_rows(Device& device, const Rows& logits, std::span<const Draw> draws) {
  std::vector<Choice> choices(draws.size());
  for (size_t i = 0; i < draws.size(); ++i) {
    check(draws[i], logits);
    if (draws[i].alternatives > 0)
      choices[i].alternatives.reserve(lesser(draws[i].alternatives, logits.width) + 1);
  }
  device.reserve_scratch(kScratchRows * logits.stride());
  device.pool.for_each(draws.size(), [&](int i, int thread) {
    Sampler sampler(device.kernels, logits.row(draws[i].row), logits.width,
                    device.scratch[thread].data<float>(), logits.stride());
    sampler.choose(draws[i], choices[i]);
  });
  return choices;
}

}  // namespace elinvar
