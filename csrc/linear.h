// Divides a linear layer among threads.
#pragma once

#include "batch.h"

namespace elinvar {

struct LinearLayer {
  std::vector<MatrixView> matrices;  // One, or one for each expert, all of one shape.
  bool gated;
  Activation activation;
  std::vector<float> bias = {};  // In the matrix's order, or empty.
};

class LinearRunner {
 public:
  explicit LinearRunner(Device& device) : device_(device) {}

  // With `routes` (experts.h), each row of `out` comes from its expert's matrix, and all of an
  // expert's rows pass over that matrix together.
  void run(const LinearLayer& layer, const Rows& x, const Rows* routes, const Rows* residual, Rows& out);

 private:
  // Some packed rows that one matrix multiplies.
  struct Block {
    const MatrixView* matrix;
    int first_row, rows;
  };

  void add_blocks(const MatrixView& matrix, int first_row, int rows);
  void sort_by_expert(const LinearLayer& layer, const Rows& routes, int rows);

  Device& device_;
  std::vector<Block> blocks_;
  std::vector<int> experts_, out_rows_;
  Scratch values_, scales_;
};

}  // namespace elinvar
