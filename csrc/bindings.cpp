// The Python module. Arguments are copied or pinned before the GIL is released.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "matrix.h"
#include "program.h"
#include "self_check.h"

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

struct Matrix {
  Array<const uint8_t> data;
  MatrixView view;
};

// Keeps alive the arrays that its program points into.
struct BoundProgram {
  Program program;
  std::vector<Array<uint8_t>> caches = {};
  std::vector<Array<const uint8_t>> weights = {};

  const MatrixView& pin(const Matrix& matrix) {
    weights.push_back(matrix.data);
    return matrix.view;
  }
};

// Each part is a matrix of bytes: a checkpoint's row to a row.
using Parts = std::vector<Array<const uint8_t, 2>>;

std::vector<SourceMatrix> view_parts(const Parts& parts, WeightFormat source, int inputs) {
  require(is_dimension(inputs), "a matrix must have from 1 to 2^24 inputs");
  std::vector<SourceMatrix> views;
  for (const auto& part : parts) {
    require(is_dimension(part.shape(0)) && part.shape(1) == source_bytes(source, inputs),
            "a part does not have the matrix's inputs");
    require(reinterpret_cast<uintptr_t>(part.data()) % (source == WeightFormat::f32 ? 4 : 2) == 0,
            "a part is not aligned");
    views.push_back({part.data(), static_cast<int>(part.shape(0))});
  }
  return views;
}

void pack(Device& device, const Parts& parts, const Parts& whole, WeightFormat source, int inputs, bool gated,
          WeightFormat format, Array<uint8_t> out) {
  const auto kept = view_parts(parts, source, inputs), all = view_parts(whole, source, inputs);
  const WithoutGil released;
  pack_matrix(device, kept, all, source, inputs, gated, format, {out.data(), out.size()});
}

using OptionalSlot = std::optional<int>;

void embed(BoundProgram& self, int out, const Matrix& table, float scale, const Matrix* positions) {
  self.program.embed(out, self.pin(table), scale, positions ? &self.pin(*positions) : nullptr);
}

void norm(BoundProgram& self, int out, int x, OptionalSlot residual, Array<const float> gain, nb::object bias,
          float epsilon) {
  self.program.norm(out, x, copy_of(gain), copy_if_given<float>(bias), epsilon, residual);
}

void linear(BoundProgram& self, int out, int x, OptionalSlot routes, OptionalSlot residual,
            const std::vector<Matrix>& matrices, nb::object bias, bool gated, Activation activation) {
  LinearLayer layer{{}, gated, activation, copy_if_given<float>(bias)};
  for (const Matrix& matrix : matrices) layer.matrices.push_back(self.pin(matrix));
  self.program.linear(out, x, std::move(layer), routes, residual);
}

using AttentionFields = std::tuple<int, int, int, float, int, float, nb::object, nb::object, float>;

void attention(BoundProgram& self, int out, int qkv, OptionalSlot angles, const AttentionFields& fields) {
  const auto& [group, layer, heads, scale, window, cap, query_weight, key_weight, epsilon] = fields;
  self.program.attention(out, qkv, angles,
                         {group, layer, heads, scale, window, cap, copy_if_given<float>(query_weight),
                          copy_if_given<float>(key_weight), epsilon});
}

using SpanFields = std::tuple<std::vector<int32_t>, int, int, std::vector<std::vector<int32_t>>>;

std::vector<int> run(BoundProgram& self, std::vector<SpanFields> fields) {
  std::vector<Span> spans;
  for (auto& [tokens, position, outputs, tables] : fields)
    spans.push_back({std::move(tokens), position, outputs, std::move(tables)});
  const WithoutGil released;
  return self.program.run(std::move(spans));
}

using DrawFields = std::tuple<int, int, float, int, float, float, float, uint64_t, int, int, bool, float,
                              nb::object, nb::object, nb::object, nb::object>;
using ChoiceFields = std::tuple<int, float, std::vector<std::pair<int, float>>>;

std::vector<ChoiceFields> sample(BoundProgram& self, int logits, const std::vector<DrawFields>& fields) {
  std::vector<Draw> draws;
  for (const auto& [row, token, temperature, top_k, top_p, min_p, typical_p, seed, position, alternatives,
                    processed, penalty, repeated, biased, biases, allowed] : fields) {
    draws.push_back({row, token, temperature, top_k, top_p, min_p, typical_p, seed, position, alternatives,
                     processed, penalty, copy_if_given<int32_t>(repeated), copy_if_given<int32_t>(biased),
                     copy_if_given<float>(biases), copy_if_given<uint8_t>(allowed)});
  }
  const WithoutGil released;
  std::vector<ChoiceFields> choices;
  for (Choice& choice : self.program.sample(logits, draws))
    choices.emplace_back(choice.token, choice.logprob, std::move(choice.alternatives));
  return choices;
}

auto read_slot(BoundProgram& self, int slot) {
  int width;
  const std::vector<float> values = self.program.read(slot, width);
  return nb::ndarray<nb::numpy, const float>(values.data(),
                                             {values.size() / width, static_cast<size_t>(width)})
      .cast();
}

}  // namespace

NB_MODULE(_kernels, module) {
  // Daemon threads may still hold objects when the interpreter exits.
  nb::set_leak_warnings(false);
  module.attr("BLOCK_SIZE") = kBlock;
  module.attr("PANEL") = kPanel;

  nb::enum_<WeightFormat>(module, "WeightFormat")
      .value("f32", WeightFormat::f32)
      .value("f16", WeightFormat::f16)
      .value("bf16", WeightFormat::bf16)
      .value("int8", WeightFormat::int8)
      .value("int4", WeightFormat::int4)
      .value("q8_0", WeightFormat::q8_0)
      .value("q4_0", WeightFormat::q4_0);
  nb::enum_<Activation>(module, "Activation")
      .value("none", Activation::none)
      .value("silu", Activation::silu)
      .value("gelu", Activation::gelu);
  nb::enum_<KvFormat>(module, "KvFormat").value("f16", KvFormat::f16).value("int8", KvFormat::int8);

  module.def("supported_sets", [] {
    std::vector<std::string> names;
    for (const KernelSet* set : supported_kernel_sets()) names.push_back(set->name);
    return names;
  });
  module.def(
      "arithmetic_digest",
      [](const std::string& set, int rounds) { return arithmetic_digest(Device(set, 1).kernels, rounds); },
      nb::call_guard<WithoutGil>());
  module.def("noise_key", [](uint64_t seed, int position) {
    const NoiseKey key = noise_key(seed, position);
    return std::pair(key.first, key.second);
  });
  module.def("matrix_bytes", [](WeightFormat format, int outputs, int inputs) {
    require(is_dimension(outputs) && is_dimension(inputs), "a matrix's sizes must be from 1 to 2^24");
    return matrix_bytes({nullptr, format, outputs, inputs});
  });
  module.def("block_bytes", [](KvFormat format, int layers, int kv_heads, int head_dim) {
    return CacheShape{format, layers, kv_heads, head_dim}.block_bytes();
  });

  nb::class_<Device>(module, "Device")
      .def(nb::init<const std::string&, int>())
      .def("pack", pack, "parts"_a, "whole"_a, "source"_a, "inputs"_a, "gated"_a, "format"_a,
           "out"_a.noconvert());

  nb::class_<Matrix>(module, "Matrix")
      .def(
          "__init__",
          [](Matrix* self, Array<const uint8_t> data, WeightFormat format, int outputs, int inputs) {
            new (self) Matrix{data, view_matrix(data.data(), data.size(), format, outputs, inputs)};
          },
          "data"_a.noconvert(), "format"_a, "outputs"_a, "inputs"_a);

  nb::class_<BoundProgram>(module, "Program")
      .def(
          "__init__", [](BoundProgram* self, Device& device) { new (self) BoundProgram{Program(device)}; },
          nb::keep_alive<1, 2>())
      .def(
          "add_cache",
          [](BoundProgram& self, Array<uint8_t> cache, KvFormat format, int layers, int kv_heads,
             int head_dim) {
            self.caches.push_back(cache);
            self.program.add_cache({{format, layers, kv_heads, head_dim}, {cache.data(), cache.size()}});
          },
          "cache"_a.noconvert(), "format"_a, "layers"_a, "kv_heads"_a, "head_dim"_a)
      .def("add_slot", [](BoundProgram& self, int width, bool outputs_only,
                          int fanout) { return self.program.add_slot(width, outputs_only, fanout); })
      .def("embed", embed, "out"_a, "table"_a, "scale"_a, "positions"_a.none())
      .def("norm", norm, "out"_a, "x"_a, "residual"_a.none(), "gain"_a, "bias"_a.none(), "epsilon"_a)
      .def("linear", linear, "out"_a, "x"_a, "routes"_a.none(), "residual"_a.none(), "matrices"_a,
           "bias"_a.none(), "gated"_a, "activation"_a)
      .def("soft_cap",
           [](BoundProgram& self, int out, int x, float cap) { self.program.soft_cap(out, x, cap); })
      .def("route", [](BoundProgram& self, int out, int logits,
                       bool normalized) { self.program.route(out, logits, normalized); })
      .def(
          "mix_experts",
          [](BoundProgram& self, int out, int results, int routes, OptionalSlot residual) {
            self.program.mix_experts(out, results, routes, residual);
          },
          "out"_a, "results"_a, "routes"_a, "residual"_a.none())
      .def("rotary_angles", [](BoundProgram& self, int out, Array<const float> frequencies,
                               float scale) { self.program.rotary_angles(out, copy_of(frequencies), scale); })
      .def("attention", attention, "out"_a, "qkv"_a, "angles"_a.none(), "layer"_a)
      .def("output_rows", [](BoundProgram& self, int out, int x) { self.program.output_rows(out, x); })
      .def("pause", [](BoundProgram& self) { self.program.pause(); })
      .def("run", run)
      .def(
          "resume", [](BoundProgram& self) { return self.program.resume(); }, nb::call_guard<WithoutGil>())
      .def("write",
           [](BoundProgram& self, int slot, Array<const float, 2> rows) {
             self.program.write(slot, {rows.data(), rows.size()}, false);
           })
      .def("replace",
           [](BoundProgram& self, int slot, Array<const float, 2> rows) {
             self.program.write(slot, {rows.data(), rows.size()}, true);
           })
      .def("sample", sample)
      .def("read", read_slot);
}
