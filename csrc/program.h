// A forward pass, recorded once as a list of operations on numbered slots and then run for any
// batch in one call. Recording checks every shape and running checks every index, so no sequence
// of calls can reach outside the buffers that it was given.
#pragma once

#include <deque>
#include <functional>
#include <optional>

#include "attention.h"
#include "sampler.h"

namespace elinvar {

class Program {
 public:
  // The device, the cache and all matrices must outlive the program.
  Program(Device& device, const KvCache& cache);

  int add_slot(int width, bool outputs_only);

  void embed(int out, const MatrixView& table);
  void rms_norm(int out, int x, std::vector<float> gain, float epsilon);
  // `bias` is in the matrix's order, or empty.
  void linear(int out, int x, const MatrixView& matrix, std::vector<float> bias, bool gated,
              std::optional<int> residual);
  void rotary_angles(int out, std::vector<float> frequencies, float scale);
  void attention(int out, int qkv, int angles, const AttentionLayer& layer);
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
  void check(std::span<const Span> spans) const;
  template <class Body> void for_each_row(const Rows& rows, const Body& body);

  Device& device_;
  const KvCache cache_;
  std::deque<Rows> slots_;
  std::vector<std::function<void()>> operations_;  // An empty one is a pause.
  std::optional<size_t> paused_at_;  // Cleared by any change that the paused run was not checked for.
  int vocabulary_ = kMaxDimension;

  std::vector<Span> spans_;
  std::vector<int> tokens_, positions_, output_rows_;
  std::vector<uint8_t> faults_;
  Scratch packed_values_, packed_scales_;
};

}  // namespace elinvar
