// A forward pass, recorded once as a list of operations on numbered slots and then run for any
// batch in one call. Recording checks every shape and running checks every index, so no sequence
// of calls can reach outside the buffers that it was given.
#pragma once

#include <deque>
#include <functional>
#include <optional>

#include "attention.h"
#include "linear.h"
#include "sampler.h"

namespace elinvar {

class Program {
 public:
  // The device, the caches and all matrices must outlive the program.
  explicit Program(Device& device);

  void add_cache(const KvCache& cache);
  int add_slot(int width, bool outputs_only, int fanout = 1);

  // backend/base.py describes the operations, and operations.cpp records them.
  void embed(int out, const MatrixView& table, float scale, const MatrixView* positions);
  // A bias makes it a layer norm.
  void norm(int out, int x, std::vector<float> gain, std::vector<float> bias, float epsilon,
            std::optional<int> residual);
  void linear(int out, int x, LinearLayer layer, std::optional<int> routes, std::optional<int> residual);
  void soft_cap(int out, int x, float cap);
  void route(int out, int logits, bool normalized);
  void mix_experts(int out, int results, int routes, std::optional<int> residual);
  void rotary_angles(int out, std::vector<float> frequencies, float scale);
  void attention(int out, int qkv, std::optional<int> angles, AttentionLayer layer);
  void output_rows(int out, int x);
  // A run stops here, so that its caller can exchange rows with other machines.
  void pause();

  // These run until the next pause or the end, and return the rows whose keys or values have not
  // been finite so far.
  std::vector<int> run(std::vector<Span> spans);
  std::vector<int> resume();
  // With `resize`, the slot takes any number of rows, and a paused run is over.
  void write(int slot, std::span<const float> values, bool resize);

  // These read a slot as the last run left it.
  std::vector<Choice> sample(int logits, std::span<const Draw> draws);
  std::vector<float> read(int slot, int& width);

 private:
  Rows& slot(int index);
  std::vector<int> proceed();
  void check(std::span<Span> spans) const;
  const Rows* residual_for(const Rows& out, std::optional<int> index);

  Device& device_;
  std::deque<KvCache> caches_;
  std::deque<Rows> slots_;
  std::vector<std::function<void()>> operations_;  // An empty one is a pause.
  std::optional<size_t> paused_at_;  // Cleared by any change that the paused run was not checked for.
  int vocabulary_ = kMaxDimension, context_ = kMaxDimension;

  std::vector<Span> spans_;
  std::vector<int> tokens_, positions_, output_rows_;
  std::vector<uint8_t> faults_;
  LinearRunner linear_;
};

}  // namespace elinvar
