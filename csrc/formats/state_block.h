// The layout of recurrent state. A block has all layers of one group for one sequence, and a layer is
//   the convolution's last inputs: [run of channels][position % ring_rows][channel]
//   for each head: a header, the matrix [strip][key][16 values], and a log of rows that may be rejected.
// Everything is f32.
#pragma once

#include "formats/sizes.h"

namespace elinvar {

// Values of a head's matrix that are stored together: one cache line for each key.
constexpr int kStrip = 16;

// Channels of a convolution that are stored and run together. With four taps, their weights and their
// ring take 14 KiB, and stay in the L1 cache through a span.
constexpr int kConvRun = 512;
constexpr int kMaxTaps = 64;

struct StateShape {
  int layers, channels, taps, heads, key_dim, value_dim, max_drafts;
};

// The matrix has seen `position` tokens. The log has the updates of the `logged` tokens after them.
struct StateHeader {
  int32_t position, logged;
};

// Offsets and sizes in floats. All are whole cache lines.
struct StateLayout {
  int ring_rows;
  size_t padded_channels, padded_keys, padded_values;
  size_t matrix_at, log_at;  // Within a head.
  size_t update;             // One row of the log: the decay, the key and the change of the values.
  size_t key_at, change_at;  // Within such a row.
  size_t heads_at, head;     // Within a layer.
  size_t layer;
};

static constexpr StateLayout state_layout(const StateShape& shape) {
  StateLayout layout{};
  layout.ring_rows = shape.taps - 1 + shape.max_drafts;
  layout.padded_channels = round_up(shape.channels, kStrip);
  layout.padded_keys = round_up(shape.key_dim, kStrip);
  layout.padded_values = round_up(shape.value_dim, kStrip);
  layout.matrix_at = kStrip;
  layout.log_at = layout.matrix_at + shape.key_dim * layout.padded_values;
  layout.key_at = kStrip;
  layout.change_at = layout.key_at + layout.padded_keys;
  layout.update = layout.change_at + layout.padded_values;
  layout.heads_at = layout.ring_rows * layout.padded_channels;
  layout.head = layout.log_at + shape.max_drafts * layout.update;
  layout.layer = layout.heads_at + shape.heads * layout.head;
  return layout;
}

}  // namespace elinvar
