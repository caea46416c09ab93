// The Python module. It names no operation and no weight format. Arguments are copied or pinned before
// the GIL is released.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "isa/detect.h"
#include "runtime/adapter.h"
#include "runtime/matrix.h"
#include "runtime/program.h"
#include "runtime/self_check.h"

namespace nb = nanobind;
using namespace nb::literals;
using namespace elinvar;

namespace {

template <class T, int Dimensions = 1>
using Array = nb::ndarray<T, nb::ndim<Dimensions>, nb::c_contig, nb::device::cpu>;
using WithoutGil = nb::gil_scoped_release;

template <class T> std::vector<T> copy_of(const Array<const T>& array) {
  return {array.data(), array.data() + array.size()};
}

template <class T> std::vector<T> copy_if_given(nb::handle array) {
  return array.is_none() ? std::vector<T>{} : copy_of(nb::cast<Array<const T>>(array));
}

// Each part is [rows, bytes of a checkpoint's row].
using Parts = std::vector<Array<const uint8_t, 2>>;

std::vector<SourcePart> view_parts(const Parts& parts, const SourceBlock& block, int inputs) {
  const size_t alignment = block.float_type == FloatType::none ? 1 : block.bytes;
  std::vector<SourcePart> views;
  for (const auto& part : parts) {
    require(is_dimension(part.shape(0)) && part.shape(1) == source_bytes(block, inputs),
            "a part does not have the matrix's inputs");
    require(reinterpret_cast<uintptr_t>(part.data()) % alignment == 0, "a part is not aligned");
    views.push_back({part.data(), static_cast<int>(part.shape(0))});
  }
  return views;
}

void pack(Device& device, const Parts& parts, const Parts& whole, const std::string& source_name, int inputs,
          bool gated, const std::string& format_name, Array<uint8_t> out) {
  const WeightFormat& source = find_format(device.isa, source_name);
  const WeightFormat& format = find_format(device.isa, format_name);
  require(!quantizes(source), "no checkpoint stores this format");
  require(is_dimension(inputs), "a matrix must have from 1 to 2^24 inputs");
  const std::vector<SourcePart> kept = view_parts(parts, source.source, inputs);
  const std::vector<SourcePart> all = view_parts(whole, source.source, inputs);
  const WithoutGil released;
  pack_matrix(device, {kept, source, inputs, gated}, all, format, {out.data(), out.size()});
}

void start_team(Device& device, int team) {
  const Device::Lock lock(device);
  device.pool.start(team);
}

void start_profile(Device& device, int threads) {
  const Device::Lock lock(device);
  device.pool.profile.emplace(Teams({threads}).threads());
}

// The named tuple of backend/cpu/profile.py.
using RegionFields = std::tuple<std::string, int, double, uint64_t, std::vector<float>>;

std::vector<RegionFields> end_profile(Device& device) {
  const Device::Lock lock(device);
  require(device.pool.profile.has_value(), "no profile has been started");
  std::vector<RegionFields> regions;
  for (Region& region : device.pool.profile->regions)
    regions.emplace_back(region.op, region.node, region.serial, region.bytes, std::move(region.tasks));
  device.pool.profile.reset();
  return regions;
}

// A packed matrix, before it is tied to one instruction set's kernels.
struct Matrix {
  Array<const uint8_t> data;
  std::string format;
  int outputs, inputs;

  MatrixView view(Isa isa) const {
    return view_matrix({data.data(), data.size()}, find_format(isa, format), outputs, inputs);
  }
};

Factors factors_of(int rank, int inputs, int outputs, bool is_bf16) {
  const Factors factors{.rank = rank, .inputs = inputs, .outputs = outputs, .is_bf16 = is_bf16};
  check_factors(factors);
  return factors;
}

// An adapter that keeps alive the arrays that it points into. It is filled before any run uses it.
struct BoundAdapter : Adapter {
  std::vector<Array<uint8_t>> memory;

  void add(int site, Factors factors, float scale, Array<const uint8_t> a, Array<const uint8_t> b,
           Array<uint8_t> out) {
    require(site >= 0 && site <= kMaxDimension, "a site is out of range");
    factors.scale = scale;
    {
      const WithoutGil released;
      pack_factors(factors, {a.data(), a.size()}, {b.data(), b.size()}, {out.data(), out.size()});
    }
    memory.push_back(out);
    sites.resize(greater<size_t>(sites.size(), site + 1));
    sites[site] = factors;
  }
};

// The named tuples of backend/spans.py and backend/sampling.py.
using SpanFields = std::tuple<std::vector<int32_t>, int, int, std::vector<std::vector<int32_t>>,
                              std::vector<int32_t>, int, int, int, std::pair<nb::object, nb::str>>;
using RequestFields = std::tuple<int, int, float, int, float, float, float, uint64_t, int, int, bool, float,
                                 nb::object, nb::object, nb::object, nb::object>;
using ResultFields = std::tuple<int, float, std::vector<std::pair<int, float>>, int>;

// A program that keeps alive the arrays that it points into.
class BoundProgram : public Program {
 public:
  using Program::Program;

  void add_cache(Array<uint8_t> pool, KvFormat format, int layers, int kv_heads, int head_dim,
                 int latent_dim) {
    pools_.push_back(pool);
    Program::add_cache({{format, layers, kv_heads, head_dim, latent_dim}, {pool.data(), pool.size()}});
  }

  void add_state(Array<uint8_t> pool, const StateShape& shape) {
    pools_.push_back(pool);
    Program::add_state({shape, {pool.data(), pool.size()}});
  }

  void add_node(std::string op, int out, std::map<std::string, int> inputs, nb::dict attributes, bool joins) {
    Node node{std::move(op), out, std::move(inputs)};
    for (const auto [name, value] : attributes) node.attributes[nb::cast<std::string>(name)] = convert(value);
    Program::add_node(std::move(node), joins);
  }

  // `adapters` has those that the spans name.
  std::vector<int> run(std::vector<SpanFields> fields, nb::dict adapters) {
    std::vector<Span> spans;
    std::vector<nb::object> used;
    for (auto& [tokens, position, outputs, tables, checkpoints, drafts, pair_start, unpooled, variant] :
         fields) {
      spans.push_back({std::move(tokens), position, outputs, std::move(tables), std::move(checkpoints),
                       drafts, pair_start, unpooled});
      if (nb::len(variant.second) == 0) continue;
      require(adapters.contains(variant.second), "a span names an adapter that is not loaded");
      used.push_back(adapters[variant.second]);
      spans.back().adapter = &nb::cast<const BoundAdapter&>(used.back());
    }
    // A paused run goes on if this one is refused, so its adapters stay until then.
    adapters_.insert(adapters_.end(), used.begin(), used.end());
    std::vector<int> faults = run_without_gil(std::move(spans));
    adapters_ = std::move(used);
    return faults;
  }

  std::vector<ResultFields> sample(int logits, const std::vector<RequestFields>& fields) {
    std::vector<SampleRequest> requests;
    for (const auto& [row, token, temperature, top_k, top_p, min_p, typical_p, seed, position, top_logprobs,
                      processed, penalty, repeated, biased, biases, allowed] : fields) {
      requests.push_back({row, token, temperature, top_k, top_p, min_p, typical_p, seed, position,
                          top_logprobs, processed, penalty, copy_if_given<int32_t>(repeated),
                          copy_if_given<int32_t>(biased), copy_if_given<float>(biases),
                          copy_if_given<uint8_t>(allowed)});
    }
    const WithoutGil released;
    std::vector<ResultFields> results;
    for (SampleResult& result : Program::sample(logits, requests))
      results.emplace_back(result.token, result.logprob, std::move(result.top_logprobs), result.rank);
    return results;
  }

  auto read(int slot) {
    int width;
    const std::vector<float> values = Program::read(slot, width);
    const size_t columns = width;
    return nb::ndarray<nb::numpy, const float>(values.data(), {values.size() / columns, columns}).cast();
  }

  void write(int slot, Array<const float, 2> rows) {
    Program::write(slot, {rows.data(), rows.size()}, false);
  }
  void replace(int slot, Array<const float, 2> rows) {
    Program::write(slot, {rows.data(), rows.size()}, true);
  }

 private:
  std::vector<int> run_without_gil(std::vector<Span> spans) {
    const WithoutGil released;
    return Program::run(std::move(spans));
  }

  Attribute convert(nb::handle value) {
    if (PyLong_Check(value.ptr())) {
      const long long integer = PyLong_AsLongLong(value.ptr());
      if (PyErr_Occurred()) throw nb::python_error();
      require(integer >= INT32_MIN && integer <= INT32_MAX, "an attribute does not fit 32 bits");
      return static_cast<int>(integer);
    }
    if (PyFloat_Check(value.ptr())) return nb::cast<float>(value);
    if (nb::isinstance<nb::str>(value)) return nb::cast<std::string>(value);
    if (nb::isinstance<Matrix>(value)) return pin(value);
    if (nb::isinstance<nb::list>(value)) {
      std::vector<MatrixView> matrices;
      for (nb::handle matrix : value) matrices.push_back(pin(matrix));
      return matrices;
    }
    Array<const float> array;
    require(nb::try_cast(value, array), "an attribute must be a number, a string, an array or matrices");
    return copy_of(array);
  }

  MatrixView pin(nb::handle value) {
    const Matrix& matrix = nb::cast<const Matrix&>(value);
    weights_.push_back(matrix.data);
    return matrix.view(isa());
  }

  std::vector<Array<uint8_t>> pools_;
  std::vector<Array<const uint8_t>> weights_;
  std::vector<nb::object> adapters_;  // Of the last run.
};

}  // namespace

NB_MODULE(_kernels, module) {
  // Daemon threads may still hold objects when the interpreter exits.
  nb::set_leak_warnings(false);
  module.attr("BLOCK_SIZE") = kBlock;
  module.attr("MOST_JOINED") = kMostJoined;
  module.attr("PANEL") = kPanel;
  module.attr("STRIPE_BYTES") = kStripeBytes;

  nb::enum_<KvFormat>(module, "KvFormat").value("f16", KvFormat::f16).value("int8", KvFormat::int8);

  module.def("supported_sets", [] {
    std::vector<std::string> names;
    for (const Isa isa : supported_isas()) names.push_back(isa_name(isa));
    return names;
  });
  module.def(
      "arithmetic_digest",
      [](const std::string& isa, int rounds) { return arithmetic_digest(find_isa(isa), rounds); },
      nb::call_guard<WithoutGil>());
  module.def("source_block_weights",
             [](const std::string& format) { return find_format(Isa::scalar, format).source.weights; });
  module.def("matrix_bytes", [](const std::string& format, int outputs, int inputs) {
    require(is_dimension(outputs) && is_dimension(inputs), "a matrix's sizes must be from 1 to 2^24");
    return matrix_bytes({nullptr, &find_format(Isa::scalar, format), outputs, inputs});
  });
  module.def(
      "block_bytes",
      [](KvFormat format, int layers, int kv_heads, int head_dim, int latent_dim) {
        return CacheShape{format, layers, kv_heads, head_dim, latent_dim}.block_bytes();
      },
      "format"_a, "layers"_a, "kv_heads"_a, "head_dim"_a, "latent_dim"_a = 0);

  nb::class_<Device>(module, "Device")
      .def("__init__", [](Device* self, const std::string& isa,
                          int threads) { new (self) Device(find_isa(isa), threads); })
      .def("__init__", [](Device* self, const std::string& isa,
                          const std::vector<int>& teams) { new (self) Device(find_isa(isa), Teams(teams)); })
      .def("start_team", start_team, nb::call_guard<WithoutGil>())
      .def("home_of",
           [](const Device& device, uintptr_t address) { return device.pool.teams.home_of(address); })
      .def("start_profile", start_profile, nb::call_guard<WithoutGil>())
      .def("end_profile", end_profile, nb::call_guard<WithoutGil>())
      .def("pack", pack, "parts"_a, "whole"_a, "source"_a, "inputs"_a, "gated"_a, "format"_a,
           "out"_a.noconvert());

  nb::class_<Matrix>(module, "Matrix")
      .def(
          "__init__",
          [](Matrix* self, Array<const uint8_t> data, const std::string& format, int outputs, int inputs) {
            Matrix matrix{data, format, outputs, inputs};
            matrix.view(Isa::scalar);  // Checks the sizes.
            new (self) Matrix(std::move(matrix));
          },
          "data"_a.noconvert(), "format"_a, "outputs"_a, "inputs"_a);

  nb::class_<Factors>(module, "Factors")
      .def("__init__", [](Factors* self, int rank, int inputs, int outputs,
                          bool is_bf16) { new (self) Factors(factors_of(rank, inputs, outputs, is_bf16)); })
      .def("bytes", &Factors::bytes);

  nb::class_<BoundAdapter>(module, "Adapter")
      .def(nb::init<>())
      .def("add", &BoundAdapter::add, "site"_a, "factors"_a, "scale"_a, "a"_a, "b"_a, "out"_a.noconvert());

  nb::class_<StateShape>(module, "StateShape")
      .def(nb::init<int, int, int, int, int, int, int>())
      .def("block_bytes", [](const StateShape& shape) { return block_bytes(shape); });

  nb::class_<BoundProgram>(module, "Program")
      .def(nb::init<Device&>(), nb::keep_alive<1, 2>())
      .def("add_cache", &BoundProgram::add_cache, "pool"_a.noconvert(), "format"_a, "layers"_a, "kv_heads"_a,
           "head_dim"_a, "latent_dim"_a = 0)
      .def("add_state", &BoundProgram::add_state, "pool"_a.noconvert(), "shape"_a)
      .def("add_slot", &BoundProgram::add_slot)
      .def("add_node", &BoundProgram::add_node, "op"_a, "out"_a, "inputs"_a, "attributes"_a,
           "joins"_a = false)
      .def("add_pause", &BoundProgram::add_pause)
      .def("set_time_slice", &BoundProgram::set_time_slice)
      .def("is_interrupted", &BoundProgram::is_interrupted)
      .def("run", &BoundProgram::run, "spans"_a, "adapters"_a = nb::dict())
      .def("resume", &BoundProgram::resume, nb::call_guard<WithoutGil>())
      .def("write", &BoundProgram::write)
      .def("replace", &BoundProgram::replace)
      .def("sample", &BoundProgram::sample)
      .def("read", &BoundProgram::read);
}
