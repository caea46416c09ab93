// A forward pass, built once as a list of operations on numbered slots and then run for any batch in
// one call. Building checks every shape and running checks every index, so no sequence of calls can
// reach outside the buffers that it was given.
#pragma once

#include <chrono>
#include <optional>

#include "runtime/op.h"
#include "runtime/sampler.h"

namespace elinvar {

class Program {
 public:
  // The device, the caches and all matrices must outlive the program.
  explicit Program(Device& device) : context_{device} {}
  Program(const Program&) = delete;  // Its operations point into its context.

  Isa isa() const { return context_.device.isa; }

  void add_cache(const KvCache& cache);
  void add_state(const StateCache& cache);
  int add_slot(int width, bool outputs_only = false, int fanout = 1);
  // With `joins`, it runs together with the operation before it, as `Op::join` says.
  void add_node(Node node, bool joins = false);
  // A run stops here, so that its caller can exchange rows with other machines.
  void add_pause();
  // A run also stops between any two operations once it has lasted so long, so that its caller can
  // share the cores.
  void set_time_slice(double seconds) { time_slice_ = std::chrono::duration<double>(seconds); }
  // Whether the run has stopped for that reason.
  bool is_interrupted() const { return paused_at_ && ops_[*paused_at_]; }

  // These run until the next pause or the end, and return the rows whose keys or values have not
  // been finite so far.
  std::vector<int> run(std::vector<Span> spans);
  std::vector<int> resume();
  // With `resize`, the slot takes any number of rows, and a paused run is over.
  void write(int slot, std::span<const float> values, bool resize);

  // These read a slot as the last run left it.
  std::vector<SampleResult> sample(int logits, std::span<const SampleRequest> requests);
  std::vector<float> read(int slot, int& width);

 private:
  void prepare(std::span<Span> spans) const;
  std::vector<int> proceed();

  Context context_;
  std::vector<std::unique_ptr<Op>> ops_;  // A null one is a pause.
  std::optional<size_t> paused_at_;       // Cleared by any change that the paused run was not checked for.
  std::optional<std::chrono::duration<double>> time_slice_;
};

}  // namespace elinvar
