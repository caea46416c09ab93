// What an operation is. Each file in ops/ defines one and registers it under its name.
//
// Its constructor takes its arguments from a node of the graph and checks every shape, so that its
// `run` need not. An operation with a kernel of its own keeps that in the same file, under
// `#ifdef ELINVAR_ISA`, and the build then compiles that part for each instruction set.
#pragma once

#include <deque>
#include <map>
#include <memory>
#include <string>
#include <variant>

#include "formats/weight_format.h"
#include "runtime/batch.h"
#include "runtime/device.h"

namespace elinvar {

using Attribute =
    std::variant<int, float, std::string, std::vector<float>, MatrixView, std::vector<MatrixView>>;

// One node of the graph that backend/ops/ records, on numbered slots.
struct Node {
  std::string op;
  int out;
  std::map<std::string, int> inputs = {};
  std::map<std::string, Attribute> attributes = {};
};

// What the operations of one program share.
struct Context {
  Device& device;
  std::deque<Rows> slots = {};
  std::deque<Cache> caches = {};
  // Every run's tokens and positions are checked against these, which an operation may lower.
  int vocabulary = kMaxDimension;
  int max_positions = kMaxDimension;
  bool takes_whole_texts = false;  // If an operation sets it, each span must be one, with one output.
  Batch batch = {};
  Scratch workspace[3] = {};  // For any operation, until its `run` returns.

  Rows& slot(int index);

  template <class Kind> Kind& cache(int group) {
    require(group >= 0 && static_cast<size_t>(group) < caches.size(), "no such cache group");
    require(std::holds_alternative<Kind>(caches[group]), "the cache group is for another kind of layer");
    return std::get<Kind>(caches[group]);
  }
};

// Hands a node's arguments to its operation, each once. It throws for one that is absent, unless that
// is optional, and for one of another type.
class Arguments {
 public:
  Arguments(Context& context, Node node) : context(context), node_(std::move(node)) {}

  Rows& output() { return context.slot(node_.out); }
  const Rows& input(const char* name);
  const Rows* optional_input(const char* name);

  bool has(const char* name) const { return node_.attributes.contains(name); }

  template <class T> T attribute(const char* name) {
    auto entry = node_.attributes.extract(name);
    T* value = entry ? std::get_if<T>(&entry.mapped()) : nullptr;
    if (!value) refuse("needs, in the right type, the attribute", name);
    return std::move(*value);
  }

  template <class T> T attribute_or(const char* name, T fallback) {
    return has(name) ? attribute<T>(name) : fallback;
  }

  // An array of `width` floats, padded as rows are. An optional one that is absent is empty.
  std::vector<float> row(const char* name, int width);
  std::vector<float> optional_row(const char* name, int width);

  // Throws if the operation has left an argument, which would otherwise be silently ignored.
  void require_all_taken() const;

  Context& context;

 private:
  [[noreturn]] void refuse(const char* problem, const std::string& name) const;

  Node node_;
};

// The most operations that can run together.
constexpr int kMostJoined = 4;

class Op {
 public:
  virtual ~Op() = default;
  virtual void run(Context& context) const = 0;

  // Takes a later operation, to run both in the same loops of the thread pool. Neither may write a slot
  // that the other reads or writes.
  virtual void join(std::unique_ptr<Op>) {
    throw std::invalid_argument("the operation " + name + " runs alone");
  }

  std::string name;  // As it is registered.
};

using OpFactory = std::unique_ptr<Op> (*)(Arguments&);

void register_op(const char* name, OpFactory factory);

// Throws unless the node's operation exists and its arguments pass the check.
std::unique_ptr<Op> make_op(Context& context, Node node);

// A constant of this type registers the operation when the module is loaded.
template <class Type> struct RegisterOp {
  explicit RegisterOp(const char* name) {
    register_op(name, [](Arguments& node) -> std::unique_ptr<Op> { return std::make_unique<Type>(node); });
  }
};

inline bool has_every_token(const Rows& rows) { return !rows.outputs_only && rows.fanout == 1; }

inline void require_same_tokens(const Rows& a, const Rows& b) {
  require(a.outputs_only == b.outputs_only, "one slot has all rows, and the other only the output rows");
}

inline void require_same_shape(const Rows& a, const Rows& b) {
  require_same_tokens(a, b);
  require(a.width == b.width && a.fanout == b.fanout, "two slots differ in shape");
}

// `routes` is what ops/route.cpp gives, and `routed` has a row for each of a token's experts.
inline void require_routes(const Rows& routes, const Rows& routed) {
  require_same_tokens(routes, routed);
  require(routes.fanout == 1 && routes.width == 2 * routed.fanout, "the routes do not fit the slot");
}

template <class T> const T* data_or_null(const std::vector<T>& items) {
  return items.empty() ? nullptr : items.data();
}

}  // namespace elinvar
