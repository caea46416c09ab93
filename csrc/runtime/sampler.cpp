#include "runtime/sampler.h"

#include <algorithm>
#include <array>
#include <cmath>

namespace elinvar {
namespace {

constexpr float kMasked = -INFINITY;
constexpr int kScratchRows = 5;
// Of a filter's histogram of ranks.
constexpr int kBuckets = 1024, kBucketsPerUnit = 32;
// A pass over fewer tokens would take no longer than its loop's start and end.
constexpr int kLeastPiece = 4096;
// One thread adds up the pieces' histograms.
constexpr int kMostPieces = 32;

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

// As std::partition, whose order differs between libraries. Typical-p adds floats in this one.
template <class Test> int32_t* partition_ids(int32_t* first, int32_t* last, Test test) {
  for (;; ++first) {
    while (first < last && test(*first)) ++first;
    while (first < last && !test(last[-1])) --last;
    if (first == last) return first;
    std::swap(*first, *--last);
  }
}

// A run of the vocabulary, which one thread takes in each pass.
struct alignas(kCacheLine) Piece {
  int begin, count;
  int kept;      // Its tokens that the filters have left, which are listed from `begin` on.
  int doubtful;  // Listed after those: the tokens in the bucket where a filter cuts.
  float peak;
  int64_t sizes[kBuckets];
};

constexpr size_t scratch_floats(size_t stride, int pieces) {
  return kScratchRows * stride + pieces * sizeof(Piece) / sizeof(float);
}

// Serves one request, in one thread's scratch memory. With several pieces, the whole pool works on it.
// Every result that is joined from pieces is a maximum or an integer sum, so they change no bit.
class Sampler {
 public:
  Sampler(Device& device, const Rows& logits, int row, int thread, int pieces)
      : pool_(device.pool),
        isa_(device.isa),
        logits_(logits.row(row)),
        count_(logits.width),
        piece_size_(round_up(ceil_div(count_, pieces), kPanel)),
        scores_(device.scratch[thread].data<float>()),
        weights_(scores_ + logits.stride()),
        spare_(weights_ + logits.stride()),
        ids_(reinterpret_cast<int32_t*>(spare_ + logits.stride())),
        doubtful_(ids_ + logits.stride()),
        pieces_(reinterpret_cast<Piece*>(doubtful_ + logits.stride()), ceil_div(count_, piece_size_)) {
    int begin = 0;
    for (Piece& piece : pieces_) {
      piece.begin = begin;
      piece.count = lesser(piece_size_, count_ - begin);
      begin += piece_size_;
    }
  }

  void sample(const SampleRequest& request, SampleResult& result) {
    const float raw_peak = find_peak(logits_, false);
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
    report(scores_, find_peak(scores_, true), request.top_logprobs, result);
  }

 private:
  template <class Body> void each_piece(const Body& body) {
    if (pieces_.size() == 1) return body(pieces_[0]);
    pool_.for_each(pieces_.size(), [&](int index, int) { body(pieces_[index]); });
  }

  // As `checked_max`, after `prepare` has had each piece.
  template <class Prepare> float find_peak(const float* x, bool masks_allowed, const Prepare& prepare) {
    each_piece([&](Piece& piece) {
      prepare(piece);
      piece.peak = kernels::checked_max(isa_, x + piece.begin, piece.count, masks_allowed);
    });
    float peak = kMasked;
    for (const Piece& piece : pieces_) {
      if (std::isnan(piece.peak)) return piece.peak;
      peak = greater(peak, piece.peak);
    }
    return peak;
  }

  float find_peak(const float* x, bool masks_allowed) {
    return find_peak(x, masks_allowed, [](const Piece&) {});
  }

  // The first token that has the peak which `find_peak` has just found.
  int first_at_peak(const float* x, float peak) const {
    const Piece* piece = pieces_.data();
    while (piece < &pieces_.back() && piece->peak != peak) ++piece;
    return piece->begin + kernels::find_first(isa_, x + piece->begin, piece->count, peak);
  }

  // The next token, or kAllMasked or kNotFinite.
  int pick(const SampleRequest& request, float peak) {
    const bool edited = !request.repeated.empty() || !request.biased.empty() || !request.allowed.empty();
    if (!edited && request.temperature == 0) return first_at_peak(logits_, peak);
    each_piece(
        [&](const Piece& piece) { std::copy_n(logits_ + piece.begin, piece.count, scores_ + piece.begin); });
    if (edited) {
      penalize_and_bias(request);
      peak = find_peak(scores_, true, [&](const Piece& piece) { mask(request.allowed, piece); });
      if (!std::isfinite(peak)) return peak == kMasked ? kAllMasked : kNotFinite;
    }
    if (request.temperature == 0) return first_at_peak(scores_, peak);
    filter(request, peak);
    const NoiseKey key = noise_key(request.seed, request.position);
    const auto add_noise = [&](const Piece& piece) {
      kernels::add_gumbel_noise(isa_, scores_ + piece.begin, piece.begin, piece.count, key,
                                spare_ + piece.begin);
    };
    return first_at_peak(spare_, find_peak(spare_, true, add_noise));
  }

  void penalize_and_bias(const SampleRequest& request) {
    for (int id : request.repeated) {
      const float logit = logits_[id];
      scores_[id] =
          lesser(logit > 0 ? logit / request.repetition_penalty : logit * request.repetition_penalty, 1e30f);
    }
    for (size_t i = 0; i < request.biased.size(); ++i) scores_[request.biased[i]] += request.biases[i];
  }

  void mask(const std::vector<uint8_t>& allowed, const Piece& piece) {
    for (int first = piece.begin; !allowed.empty() && first < piece.begin + piece.count; first += 8) {
      const int bits = allowed[first / 8];
      for (int i = 0; bits != 0xff && i < 8; ++i)
        scores_[first + i] = bits >> i & 1 ? scores_[first + i] : kMasked;
    }
  }

  // Each filter sees the distribution that the one before it left.
  void filter(const SampleRequest& request, float peak) {
    const bool by_count = request.top_k > 0 && request.top_k < count_;
    const bool any = by_count || request.top_p < 1 || request.min_p > 0 || request.typical_p < 1;
    each_piece([&](Piece& piece) {
      kernels::temper(isa_, scores_ + piece.begin, piece.count, peak, request.temperature,
                      any ? weights_ + piece.begin : nullptr);
      if (any) list_unmasked(piece);
    });
    in_rank_order_ = request.typical_p < 1;
    if (by_count)
      keep_leading(scores_, [](int) { return int64_t{1}; }, [&](int64_t) { return int64_t{request.top_k}; });
    if (request.top_p < 1) keep_mass(scores_, request.top_p);
    if (request.min_p > 0)
      each_piece(
          [&](Piece& piece) { keep_if(piece, [&](int id) { return weights_[id] >= request.min_p; }); });
    if (request.typical_p < 1) keep_typical(request.typical_p);
  }

  void list_unmasked(Piece& piece) {
    int32_t* next = ids_ + piece.begin;
    for (int id = piece.begin, end = id + piece.count; id < end; ++id) {
      // Without a branch, which a random mask would defeat.
      *next = id;
      next += scores_[id] != kMasked ? 1 : 0;
    }
    piece.kept = next - (ids_ + piece.begin);
  }

  // Ranks tokens by how close their surprise is to the entropy. There is one piece, since it adds floats.
  void keep_typical(float fraction) {
    double total = 0, moment = 0;
    for (int id : kept(pieces_[0])) {
      total += weights_[id];
      moment += double{weights_[id]} * scores_[id];
    }
    const float mean = static_cast<float>(moment / total);
    for (int id : kept(pieces_[0])) spare_[id] = -std::fabs(scores_[id] - mean);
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
    const auto bucket = [&](int id) {
      return static_cast<int>(lesser<float>(kBuckets - 1, -ranks[id] * kBucketsPerUnit));
    };
    each_piece([&](Piece& piece) {
      std::fill_n(piece.sizes, kBuckets, 0);
      for (int id : kept(piece)) piece.sizes[bucket(id)] += size(id);
    });
    std::array<int64_t, kBuckets> sizes{};
    for (const Piece& piece : pieces_) {
      for (int index = 0; index < kBuckets; ++index) sizes[index] += piece.sizes[index];
    }
    int64_t total = 0;
    for (int64_t part : sizes) total += part;
    int64_t missing = goal(total);
    int cut = 0;
    for (; cut < kBuckets && sizes[cut] < missing; ++cut) missing -= sizes[cut];

    each_piece([&](Piece& piece) {
      keep_if(piece, [&](int id) { return bucket(id) <= cut; });
      int32_t* const first = ids_ + piece.begin;
      const int sure =
          partition_ids(first, first + piece.kept, [&](int id) { return bucket(id) < cut; }) - first;
      piece.doubtful = piece.kept - sure;
      piece.kept = sure;
    });
    keep_doubtful(ranks, size, missing);
  }

  // Keeps the fewest leading tokens of the cut's bucket whose sizes add up to what is `missing`.
  template <class Size> void keep_doubtful(const float* ranks, Size size, int64_t missing) {
    constexpr int kFewEnoughToSort = 64;
    int32_t* end = doubtful_;
    for (const Piece& piece : pieces_)
      end = std::copy_n(ids_ + piece.begin + piece.kept, piece.doubtful, end);
    int32_t* next = doubtful_;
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
    for (const int32_t* id = doubtful_; id < next; ++id) {
      Piece& piece = pieces_[*id / piece_size_];
      ids_[piece.begin + piece.kept++] = *id;
    }
    for (; next < end; ++next) scores_[*next] = kMasked;
  }

  template <class Test> void keep_if(Piece& piece, Test test) {
    int32_t* next = ids_ + piece.begin;
    for (int id : kept(piece)) {
      if (test(id)) {
        *next++ = id;
      } else {
        scores_[id] = kMasked;
      }
    }
    piece.kept = next - (ids_ + piece.begin);
  }

  std::span<int32_t> kept(const Piece& piece) const {
    return {ids_ + piece.begin, static_cast<size_t>(piece.kept)};
  }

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
    for (int id : find_best(scores, lesser(wanted, count_)))
      result.top_logprobs.emplace_back(id, scores[id] - peak - normalizer);
  }

  // The best tokens that are not masked, in order. Whenever twice as many as are wanted have been
  // gathered, the better half stays, and its worst is the score to beat.
  std::span<const int32_t> find_best(const float* scores, int wanted) {
    float floor = kMasked;
    int found = 0;
    for (int id = 0; id < count_; ++id) {
      if (!(scores[id] > floor)) continue;
      ids_[found++] = id;
      if (found < 2 * wanted) continue;
      std::nth_element(ids_, ids_ + wanted - 1, ids_ + found, ByRank{scores});
      found = wanted;
      floor = scores[ids_[wanted - 1]];
    }
    std::sort(ids_, ids_ + found, ByRank{scores});
    return {ids_, static_cast<size_t>(lesser(found, wanted))};
  }

  ThreadPool& pool_;
  const Isa isa_;
  const float* const logits_;
  const int count_, piece_size_;
  float* const scores_;      // [count_]: the logits, as edits and filters leave them.
  float* const weights_;     // [count_]: exp(scores_)
  float* const spare_;       // [count_]
  int32_t* const ids_;       // [count_]: each piece's list of tokens.
  int32_t* const doubtful_;  // [count_]: all pieces' doubtful tokens.
  const std::span<Piece> pieces_;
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

// A few requests take turns on all threads. More go side by side, each in one piece.
int count_pieces(std::span<const SampleRequest> requests, int tokens, int threads) {
  const int pieces = lesser(lesser(2 * threads, kMostPieces), tokens / kLeastPiece);
  // Log-probabilities and typical-p add floats in order, which is one thread's work.
  const auto is_serial = [](const SampleRequest& request) { return request.top_logprobs >= 0; };
  const auto is_typical = [](const SampleRequest& request) { return request.typical_p < 1; };
  if (threads == 1 || std::ranges::any_of(requests, is_typical)) return 1;
  if (requests.size() == 1) return pieces;
  return 4 * std::ssize(requests) <= lesser(threads, pieces) && std::ranges::none_of(requests, is_serial)
             ? pieces
             : 1;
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
  const auto sample = [&](int i, int thread, int pieces) {
    Sampler(device, logits, requests[i].row, thread, pieces).sample(requests[i], results[i]);
  };
  if (const int pieces = count_pieces(requests, logits.width, device.pool.planned_size()); pieces > 1) {
    device.scratch[0].reserve<float>(scratch_floats(logits.stride(), pieces));
    for (size_t i = 0; i < requests.size(); ++i) sample(i, 0, pieces);
  } else if (!requests.empty()) {
    device.reserve_scratch(scratch_floats(logits.stride(), 1));
    device.pool.for_each(requests.size(), [&](int i, int thread) { sample(i, thread, 1); });
  }
  return results;
}

}  // namespace elinvar
