// What the batch's adapters add to the outputs of one linear layer.
//
// `shrink` multiplies the inputs by A, before the layer's own product. `expand` multiplies that by B for
// one panel. Rows of a block that have the same adapter pass over its matrices together.
#pragma once

#include <span>
#include <vector>

#include "formats/weight_format.h"
#include "runtime/adapter.h"
#include "runtime/device.h"

namespace elinvar {

// Consecutive outputs of a matrix. A gated matrix has two, each of which begins at 0.
struct Site {
  int id;
  int first_output;
  int outputs;
};

class Deltas {
 public:
  struct Row {
    const Adapter* adapter;  // Optional.
    const float* x;
  };

  // Adds the next block of rows, which pass over a matrix with these sites.
  void add_block(std::span<const Row> rows, std::span<const Site> sites, int inputs);

  void shrink(Device& device, Scratch& workspace);

  bool is_empty() const { return terms_.empty(); }
  bool has_block(int block) const { return blocks_[block].terms > 0; }

  // Fills out[row][output]. Where no adapter adds anything it is -0, which changes no float's bits.
  void expand(Isa isa, int block, int panel, bool gated, float (*out)[kPanel]) const;

 private:
  // One adapter's part at one site, for some rows of a block.
  struct Term {
    const Factors* factors;
    int first_output;
    int site_index;  // Among its matrix's.
    int first_member;
    int rows;
    float* shrunk = nullptr;  // [run of inputs][row][padded rank]. The first run ends up with the total.
    int unfinished = 0;       // Items of `shrink`.

    float* row(int run, int index) const {
      return shrunk + (static_cast<size_t>(run) * rows + index) * factors->padded_rank();
    }
  };

  struct Member {
    int row;  // In its block.
    const float* x;
  };

  struct Block {
    int rows;
    int first_term;
    int terms;
  };

  void shrink_run(Isa isa, Term& term, int tile, int run) const;
  void expand_term(Isa isa, const Term& term, int begin, int end, int column, float (*out)[kPanel]) const;

  std::vector<Member> members_;
  std::vector<Term> terms_;
  std::vector<Block> blocks_;
};

}  // namespace elinvar
