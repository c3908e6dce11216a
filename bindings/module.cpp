// latenta._native: tensors in, views out, exceptions translated.
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "core/instruction_sets.hpp"
#include "core/scoped_value.hpp"
#include "cpu/probe.hpp"
#include "operators.hpp"
#include "shortcut.hpp"
#include "tensor_caster.hpp"

namespace latenta::bindings {
namespace {

using Tensor = const TensorView&;

void translate(const std::exception_ptr& thrown, void* wrong_kernel) {
  try {
    std::rethrow_exception(thrown);
  } catch (const Error& error) {
    const std::array types{PyExc_ValueError, PyExc_TypeError, PyExc_RuntimeError,
                           static_cast<PyObject*>(wrong_kernel)};
    PyErr_SetString(types.at(static_cast<std::size_t>(error.kind())), error.what());
  }
}

/// Visits up to `most` evenly spaced places along each axis from `axis` on.
template <typename Visit>
void sample(const TensorView& view, int axis, Index most, const std::byte* first,
            const Visit& visit) {
  if (axis == view.rank) return visit(first);
  const Index count = view.shape.at(axis);
  for (Index i = 0; i < count; i += count / most + 1)
    sample(view, axis + 1, most, first + i * view.strides.at(axis) * size_of(view.dtype), visit);
}

/// Whether a corner of `mask`, whose last two axes hold bytes, is set exactly above its diagonal.
bool is_upper_triangle(Tensor mask, Index side) {
  const Index step = mask.strides.at(mask.rank - 1);
  bool is_wrong = false;
  for (Index i = 0; i < side && !is_wrong; ++i) {
    const auto* row =
        static_cast<const std::uint8_t*>(mask.data) + i * mask.strides.at(mask.rank - 2);
    std::uint8_t largest = 0;
    std::uint8_t least = 1;
    for (Index j = 0; j <= i; ++j) largest = std::max(largest, row[j * step]);
    for (Index j = i + 1; j < side; ++j) least = std::min(least, row[j * step]);
    is_wrong = largest != 0 || least == 0;
  }
  return !is_wrong;
}

void define_all(nb::module_& module) {
  PyObject* wrong_kernel =
      PyErr_NewException("latenta._native.WrongKernelError", PyExc_RuntimeError, nullptr);
  module.attr("WrongKernelError") = nb::handle(wrong_kernel);
  nb::register_exception_translator(translate, wrong_kernel);

  module.attr("operators") = nb::list();
  define_operators(module);
  define_layers(module);
  define_shortcut(module);

  // Error flags live as long as the process, since a captured graph may point to them.
  nb::set_leak_warnings(false);
  nb::class_<ErrorFlag>(module, "ErrorFlag").def(nb::init<int>()).def("check", &ErrorFlag::check);
  module.def("cuda_architectures", cuda_architectures);

  module.def("pack_weight", [](Tensor weight, Tensor packed, int threads) {
    pack_weight(weight, packed, {.threads = threads});
  });

  module.def("sample_of", [](Tensor on_cpu, Index most) {
    std::string bytes;
    // Each place is a miss of the cache and of the TLB, so all are asked for first.
    sample(on_cpu, 0, most, on_cpu.at(0),
           [](const std::byte* place) { __builtin_prefetch(place); });
    sample(on_cpu, 0, most, on_cpu.at(0), [&](const std::byte* place) {
      bytes.append(reinterpret_cast<const char*>(place), size_of(on_cpu.dtype));
    });
    return nb::bytes(bytes.data(), bytes.size());
  });

  module.def("is_upper_triangle", is_upper_triangle);
  module.def("version", version);
  module.def("compiler", compiler);
  module.def("active_isa", active_isa);
  module.def("has_run_on_hardware", has_run_on_hardware);
  module.def("select_isa", select_isa);
  module.def("with_portable_kernels", [](nb::handle call) {
    const ScopedValue portable(only_portable, true);
    call();
  });
  module.def("instruction_sets", [] {
    std::vector<std::tuple<std::string, std::string, bool>> sets;
    for (const auto& set : instruction_sets())
      sets.emplace_back(set.name, set.features, set.supported);
    return sets;
  });

  module.def("run_multiply_adds", [](Tensor like, Index rounds, int threads) {
    return cpu::run_multiply_adds(like.dtype, rounds, threads);
  });
  module.def("read_memory", [](Tensor dense, int streams, int level, int threads) {
    cpu::read_memory(dense.at(0), dense.size() * size_of(dense.dtype), streams, level, threads);
  });
}

}  // namespace
}  // namespace latenta::bindings

NB_MODULE(_native, module) { latenta::bindings::define_all(module); }
