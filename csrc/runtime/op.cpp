#include "runtime/op.h"

#include <algorithm>

namespace elinvar {
namespace {

// A function, so that the table exists before the first file registers in it.
std::map<std::string, OpFactory>& factories() {
  static std::map<std::string, OpFactory> table;
  return table;
}

}  // namespace

Rows& Context::slot(int index) {
  require(index >= 0 && static_cast<size_t>(index) < slots.size(), "no such slot");
  return slots[index];
}

const Rows& Arguments::input(const char* name) {
  const Rows* rows = optional_input(name);
  if (!rows) refuse("needs the input", name);
  return *rows;
}

const Rows* Arguments::optional_input(const char* name) {
  const auto entry = node_.inputs.extract(name);
  return entry ? &context.slot(entry.mapped()) : nullptr;
}

std::vector<float> Arguments::row(const char* name, int width) {
  const auto values = attribute<std::vector<float>>(name);
  if (values.size() != static_cast<size_t>(width)) refuse("was given the wrong size of", name);
  std::vector<float> padded(round_up(width, kPanel));
  std::copy(values.begin(), values.end(), padded.begin());
  return padded;
}

std::vector<float> Arguments::optional_row(const char* name, int width) {
  return has(name) ? row(name, width) : std::vector<float>{};
}

void Arguments::require_all_taken() const {
  if (!node_.inputs.empty()) refuse("has no input", node_.inputs.begin()->first);
  if (!node_.attributes.empty()) refuse("has no attribute", node_.attributes.begin()->first);
}

void Arguments::refuse(const char* problem, const std::string& name) const {
  throw std::invalid_argument("the operation " + node_.op + " " + problem + " " + name);
}

void register_op(const char* name, OpFactory factory) { factories()[name] = factory; }

std::unique_ptr<Op> make_op(Context& context, Node node) {
  const auto found = factories().find(node.op);
  if (found == factories().end()) throw std::invalid_argument("the CPU back end has no operation " + node.op);
  Arguments arguments(context, std::move(node));
  std::unique_ptr<Op> op = found->second(arguments);
  arguments.require_all_taken();
  op->name = found->first;
  return op;
}

}  // namespace elinvar
