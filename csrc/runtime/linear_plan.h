// The order in which one run of a linear layer packs and multiplies its rows.
#pragma once

#include <vector>

#include "formats/weight_format.h"
#include "runtime/deltas.h"

namespace elinvar {

// Rows that one matrix multiplies together. Their packed inputs lie side by side, so that a panel reads
// them as one stream, and not at a stride that a large batch would map to few sets of the cache.
struct RowBlock {
  int matrix;
  int first_row;  // In the order of `LinearPlan::out_rows`.
  PackedRows input;
};

struct LinearPlan {
  std::vector<int> out_rows;  // The output's rows, sorted by matrix.
  std::vector<RowBlock> blocks;
  std::vector<PackedRow> places;  // Of each output row's input.
  Deltas deltas;
  int matrices = 0;                        // That have rows.
  int panels = 0;                          // Of each matrix. A panel and a block are one item to multiply.
  bool by_block = false;                   // Whether a block's items are consecutive, and not a panel's.
  int packed_rows = 0, rows_per_item = 1;  // How the packing is divided.
  int pieces_per_row = 1;                  // An item to pack may be only some of its row's columns.

  // Makes `wanted` blocks, or more if they would be too tall, or fewer if they would be too low.
  void add_blocks(int matrix, int first_row, int rows, int wanted) {
    // Below this, decoding the weights and loading the sums would be a large part of a block's time.
    constexpr int kLeastRows = 32;
    if (rows == 0) return;
    const int count = greater(ceil_div(rows, kRowBlock), lesser(wanted, rows / kLeastRows));
    // Whole tiles in every block but the last: 12 is a multiple of each set's tallest tile.
    const int height = round_up(ceil_div(rows, count), 12);
    for (int row = 0; row < rows; row += height)
      blocks.push_back({matrix, first_row + row, {nullptr, nullptr, lesser(height, rows - row)}});
    ++matrices;
  }

  // Divides memory for `stride` inputs a row among the blocks.
  void place_inputs(float* values, InputScale* scales, size_t stride) {
    places.resize(out_rows.size());
    for (RowBlock& block : blocks) {
      block.input.values = values + block.first_row * stride;
      block.input.scales = scales + block.first_row * stride / kMinScaleRun;
      for (int row = 0; row < block.input.rows; ++row)
        places[out_rows[block.first_row + row]] = {&block.input, row};
    }
  }

  int64_t packing_items() const { return ceil_div(packed_rows, rows_per_item) * pieces_per_row; }
  int64_t product_items() const { return int64_t{panels} * std::ssize(blocks); }

  int block_of(int item) const { return by_block ? item / panels : item % blocks.size(); }
  int panel_of(int item) const { return by_block ? item % panels : item / blocks.size(); }
};

}  // namespace elinvar
