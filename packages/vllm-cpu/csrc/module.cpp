// The boundary with Python. Tensors cross it through DLPack, so nothing here knows of PyTorch.

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/array.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#if defined(__GLIBC__)
#include <malloc.h>
#endif

#include "ops.h"

namespace nb = nanobind;
using namespace vllm;

namespace {

using Tensor = nb::ndarray<nb::device::cpu>;

Type type_of(nb::dlpack::dtype dtype) {
  using Code = nb::dlpack::dtype_code;
  if (dtype == nb::dtype<float>()) return Type::f32;
  if (dtype == nb::dtype<std::int32_t>()) return Type::i32;
  if (dtype == nb::dlpack::dtype{std::uint8_t(Code::Float), 16, 1}) return Type::f16;
  if (dtype == nb::dlpack::dtype{std::uint8_t(Code::Bfloat), 16, 1}) return Type::bf16;
  if (dtype == nb::dlpack::dtype{std::uint8_t(Code::Float8_E4M3FN), 8, 1}) return Type::e4m3;
  if (dtype == nb::dlpack::dtype{std::uint8_t(Code::Float8_E5M2), 8, 1}) return Type::e5m2;
  throw std::invalid_argument("A tensor must be float32, float16, bfloat16, float8 or int32.");
}

// The axes before `first_dense` may have any stride.
Array checked(const Tensor& tensor, int first_dense = 0) {
  require(tensor.ndim() >= 1 && tensor.ndim() <= 4, "A tensor must have from 1 to 4 axes.");
  Array array{std::make_shared<Tensor>(tensor), static_cast<char*>(tensor.data()),
              type_of(tensor.dtype()), int(tensor.ndim()), {}};
  const bool empty = tensor.size() == 0;
  Size stride = 1;
  for (int axis = array.ndim - 1; axis >= 0; axis--) {
    const Size extent = array.shape[axis] = tensor.shape(axis);
    require(extent < kMaxExtent, "A tensor's axes must each be shorter than 2**30.");
    if (empty || axis < first_dense) continue;
    require(extent == 1 || tensor.stride(axis) == stride, "A tensor must be contiguous.");
    stride *= extent;
  }
  require(empty || array.data, "A tensor must have memory.");
  require(reinterpret_cast<std::uintptr_t>(array.data) % array.itemsize() == 0,
          "A tensor must be aligned for its type.");
  return array;
}

// An op takes a Tensor from Python wherever it takes an Array.
template <class T>
struct Argument {
  using From = T;
  static T convert(T value) { return value; }
};
template <>
struct Argument<Array> {
  using From = const Tensor&;
  static Array convert(From tensor) { return checked(tensor); }
};
template <>
struct Argument<Rows> {
  using From = const Tensor&;
  static Rows convert(From tensor) {
    require(tensor.ndim() == 2, "Rows must have two axes.");
    return {checked(tensor, 1), tensor.size() ? tensor.stride(0) : 0};
  }
};
template <>
struct Argument<OptionalArray> {
  using From = const std::optional<Tensor>&;
  static OptionalArray convert(From tensor) {
    return tensor ? OptionalArray(checked(*tensor)) : std::nullopt;
  }
};
template <>
struct Argument<Packed> {
  using Maybe = std::optional<Tensor>;
  using From = const std::tuple<Tensor, Maybe, Maybe, Maybe, Maybe, Maybe, Maybe>&;
  static Packed convert(From tensors) {
    const auto& [panels, scales, order, factors, levels, codebooks, tables] = tensors;
    const auto maybe = Argument<OptionalArray>::convert;
    return {checked(panels), maybe(scales), maybe(order), maybe(factors),
            maybe(levels), maybe(codebooks), maybe(tables)};
  }
};

template <class Result, class... Arguments>
auto bound(Result (*op)(Arguments...)) {
  return [op](typename Argument<Arguments>::From... arguments) {
    return op(Argument<Arguments>::convert(arguments)...);
  };
}

// Calls in order, as one.
Call chain(std::vector<Call> calls) {
  return {[calls = std::move(calls)](Machine& machine) {
    for (const Call& call : calls) call.run(machine);
  }};
}

// The C library keeps freed memory for itself, such as the weights as they were before packing.
void trim_heap() {
#if defined(__GLIBC__)
  malloc_trim(0);
#endif
}

}  // namespace

NB_MODULE(_native, m) {
  nb::set_leak_warnings(false);  // An engine may well live until the interpreter exits.
  using Unlocked = nb::call_guard<nb::gil_scoped_release>;

  nb::enum_<Activation>(m, "Activation")
      .value("none", Activation::none)
      .value("silu", Activation::silu)
      .value("relu", Activation::relu)
      .value("gelu", Activation::gelu)
      .value("gelu_tanh", Activation::gelu_tanh)
      .value("quick_gelu", Activation::quick_gelu)
      .value("relu2", Activation::relu2)
      .value("clamped_swiglu", Activation::clamped_swiglu);
  nb::class_<Call>(m, "Call");
  nb::class_<Machine>(m, "Machine")
      .def(nb::init<const std::string&, int, std::vector<int>>())
      .def("run", [](Machine& self, const Call& call) { call.run(self); }, Unlocked())
      .def("stop", [](Machine& self) { self.pool.stop(); }, Unlocked())
      .def("packed_shape", bound(packed_shape));

  m.def("instruction_sets", instruction_sets);
  m.def("trim_heap", trim_heap);
  m.def("chain", chain);

  m.def("pack", bound(pack));
  m.def("split_planes", bound(split_planes));
  m.def("unpack_rows", bound(unpack_rows));
  m.def("linear", bound(linear));
  m.def("route", bound(route));
  m.def("run_experts", bound(run_experts));
  m.def("add_lora", bound(add_lora));
  m.def("scale", bound(scale));
  m.def("fill_pending", bound(fill_pending));
  m.def("gather", bound(gather));
  m.def("activate", bound(activate));
  m.def("norm", bound(norm));
  m.def("sigmoid_gate", bound(sigmoid_gate));
  m.def("multiply", bound(multiply));
  m.def("split_gates", bound(split_gates));
  m.def("gated_norm", bound(gated_norm));
  m.def("convolve", bound(convolve));
  m.def("delta_rule", bound(delta_rule));
  m.def("delta_scan", bound(delta_scan));
  m.def("ssd", bound(ssd));
  m.def("attend", bound(attend));
  m.def("penalize", bound(penalize));
  m.def("mask", bound(mask));
  m.def("cutoff", bound(cutoff));
  m.def("sample", bound(sample));
  m.def("score", bound(score));
  m.def("likeliest", bound(likeliest));
}
