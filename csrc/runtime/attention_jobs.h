// Runs one layer's attention tasks on the thread pool, and cuts up those that are too long for one thread.
#pragma once

#include <span>

#include "kernels/attention.h"
#include "runtime/device.h"

namespace elinvar {

struct AttentionJob {
  AttentionTask task;
  uint8_t* faults;  // Of its first token.
  bool stores;      // Its tokens' keys and values.
  bool attends;     // Not for tokens whose result is not needed.
};

struct AttentionJobs {
  std::span<const AttentionJob> jobs;
  bool is_integer;
  bool read_each_other;             // Whether one reads what another stores.
  uint64_t key_bytes, value_bytes;  // What they read from the cache, for a profile.
};

void run_attention(Device& device, Scratch& workspace, const AttentionJobs& all);

}  // namespace elinvar
