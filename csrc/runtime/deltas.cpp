#include "runtime/deltas.h"

#include <algorithm>
#include <bitset>

namespace elinvar {
namespace {

// A is summed over runs of so many inputs, which are then added in order. One row of a thin matrix would
// otherwise be work for only one thread. This decides bits, so it never changes.
constexpr int kInputRun = 512;

int runs_of(const Factors& factors) { return ceil_div(factors.inputs, kInputRun); }

struct ShrinkItem {
  int term, tile, run;
};

}  // namespace

void Deltas::add_block(std::span<const Row> rows, std::span<const Site> sites, int inputs) {
  const int first_term = terms_.size();
  std::bitset<kRowBlock> is_taken;
  for (size_t first = 0; first < rows.size(); ++first) {
    const Adapter* adapter = rows[first].adapter;
    if (!adapter || is_taken[first]) continue;
    const int first_member = members_.size();
    for (size_t row = first; row < rows.size(); ++row) {
      if (rows[row].adapter != adapter) continue;
      is_taken[row] = true;
      members_.push_back({static_cast<int>(row), rows[row].x});
    }
    const int count = members_.size() - first_member;
    for (int index = 0; index < std::ssize(sites); ++index) {
      const Site& site = sites[index];
      const Factors* factors = adapter->at(site.id);
      if (!factors) continue;
      require(factors->inputs == inputs && factors->outputs == site.outputs,
              "an adapter does not fit its matrix");
      terms_.push_back({factors, site.first_output, index, first_member, count});
    }
  }
  blocks_.push_back(
      {static_cast<int>(rows.size()), first_term, static_cast<int>(terms_.size()) - first_term});
}

void Deltas::shrink(Device& device, Scratch& workspace) {
  const auto floats_of = [](const Term& term) {
    return static_cast<size_t>(runs_of(*term.factors)) * term.rows * term.factors->padded_rank();
  };
  size_t floats = 0;
  for (const Term& term : terms_) floats += floats_of(term);
  float* next = workspace.reserve<float>(floats);

  std::vector<ShrinkItem> items;
  for (int index = 0; index < std::ssize(terms_); ++index) {
    Term& term = terms_[index];
    term.shrunk = next;
    next += floats_of(term);
    for (int tile = 0; tile * kRankTile < term.factors->rank; ++tile) {
      for (int run = 0; run < runs_of(*term.factors); ++run, ++term.unfinished)
        items.push_back({index, tile, run});
    }
  }
  device.pool.for_each(items.size(), [&](int item, int) {
    shrink_run(device.isa, terms_[items[item].term], items[item].tile, items[item].run);
  });
}

void Deltas::shrink_run(Isa isa, Term& term, int tile, int run) const {
  const Factors& factors = *term.factors;
  const int first_input = run * kInputRun;
  const float* x[kRowBlock];
  float* out[kRowBlock];
  for (int row = 0; row < term.rows; ++row) {
    x[row] = members_[term.first_member + row].x + first_input;
    out[row] = term.row(run, row) + tile * kRankTile;
  }
  const uint8_t* weights = factors.data + factors.a_offset(tile, first_input);
  const int count = lesser(kInputRun, factors.inputs - first_input);
  kernels::shrink(isa, {x, out, term.rows, weights, count, factors.is_bf16});

  // Whichever thread finishes a term adds up its runs, so that no further loop is needed.
  if (__atomic_fetch_sub(&term.unfinished, 1, __ATOMIC_ACQ_REL) > 1) return;
  float* total = term.shrunk;
  const int size = term.rows * factors.padded_rank();
  for (int later = 1; later < runs_of(factors); ++later) {
    const float* part = term.row(later, 0);
    for (int at = 0; at < size; ++at) total[at] += part[at];
  }
  for (int at = 0; at < size; ++at) total[at] *= factors.scale;
}

void Deltas::expand(Isa isa, int block, int panel, bool gated, float (*out)[kPanel]) const {
  const Block& own = blocks_[block];
  for (int row = 0; row < own.rows; ++row) std::fill_n(out[row], kPanel, -0.0f);
  const int width = gated ? kPanel / 2 : kPanel;
  for (const Term& term : std::span(terms_).subspan(own.first_term, own.terms)) {
    const int start = panel * width - term.first_output;  // The site's output at the panel's edge.
    const int begin = greater(0, start);
    const int end = lesser(term.factors->outputs, start + width);
    if (begin < end)
      expand_term(isa, term, begin, end, (gated ? term.site_index * width : 0) + begin - start, out);
  }
}

// Writes the site's outputs from `begin` to `end`, the first of them at `column`.
void Deltas::expand_term(Isa isa, const Term& term, int begin, int end, int column,
                         float (*out)[kPanel]) const {
  const Factors& factors = *term.factors;
  const Member* members = &members_[term.first_member];
  const float* x[kRowBlock];
  float* places[kRowBlock];
  float partial[kRowBlock][kOutputTile];
  for (int row = 0; row < term.rows; ++row) x[row] = term.row(0, row);
  while (begin < end) {
    const int skipped = begin % kOutputTile;
    const int count = lesser(kOutputTile - skipped, end - begin);
    const bool is_whole = count == kOutputTile;
    for (int row = 0; row < term.rows; ++row)
      places[row] = is_whole ? out[members[row].row] + column : partial[row];
    const uint8_t* weights = factors.data + factors.b_offset(begin / kOutputTile);
    kernels::expand(isa, {x, places, term.rows, weights, factors.rank, factors.is_bf16});
    if (!is_whole) {
      for (int row = 0; row < term.rows; ++row)
        std::copy_n(partial[row] + skipped, count, out[members[row].row] + column);
    }
    begin += count;
    column += count;
  }
}

}  // namespace elinvar
