// The Python module `emulator`, beside `_native` in the same library.
#include <cuda_runtime.h>
#include <nanobind/nanobind.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/set.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "core/message.hpp"
#include "cuda/first_use.hpp"
#include "cuda/tiles.hpp"
#include "emulator.hpp"
#include "runtime.hpp"
#include "tensor_caster.hpp"

namespace nb = nanobind;

namespace latenta {

/// The bindings' own `view_of`, renamed by the build.
bool host_view_of(nb::handle tensor, TensorView& view) noexcept;

/// Every CPU tensor passes for one on a GPU.
bool view_of(nb::handle tensor, TensorView& view) noexcept {
  if (!host_view_of(tensor, view)) return false;
  if (view.device == Device::kCpu) view = view.on_cuda(emulation::runtime().tensor_device);
  return true;
}

}  // namespace latenta

namespace emulation {
namespace {

/// Those that no launch since the last reset has had. A block's size tells its tile.
std::vector<std::string> unused_tiles() {
  using latenta::message;
  std::vector<std::string> unused;
  const auto ran = [](int threads, int bytes) {
    return runtime().blocks.contains({threads, bytes});
  };
  for (const auto& tile : latenta::cuda::kAttentionTiles) {
    if (tile.hopper && latenta::environment("LATENTA_CUDA_KERNELS").empty()) continue;
    if (!ran(tile.threads(), tile.shared_bytes(2)) && !ran(tile.threads(), tile.shared_bytes(3)))
      unused.push_back(message("attention ", tile.rows(), " x ", tile.depth));
  }
  for (const auto& tile : latenta::cuda::kGemmTiles) {
    for (const bool scaled : {false, true}) {
      if (!ran(tile.threads(), tile.shared_bytes(scaled)))
        unused.push_back(message(scaled ? "scaled " : "", "product ", tile.rows));
    }
  }
  return unused;
}

void define(nb::module_& module) {
  nb::enum_<Order>(module, "Order")
      .value("FORWARD", Order::kForward)
      .value("REVERSE", Order::kReverse)
      .value("SHUFFLED", Order::kShuffled);
  nb::class_<Statistics>(module, "Statistics")
      .def_ro("launches", &Statistics::launches)
      .def_ro("mma", &Statistics::mma)
      .def_ro("wgmma", &Statistics::wgmma)
      .def_ro("bank_conflicts", &Statistics::bank_conflicts)
      .def_ro("copied_bytes", &Statistics::copied_bytes)
      .def_ro("boxed_bytes", &Statistics::boxed_bytes)
      .def_ro("cublas_calls", &Statistics::cublas_calls);
  nb::class_<Settings>(module, "Settings")
      .def_rw("order", &Settings::order)
      .def_ro("statistics", &Settings::statistics)
      .def_rw("tracing", &Settings::tracing)
      .def_ro("traced", &Settings::traced)
      .def_rw("broken", &Settings::broken);
  nb::class_<Device>(module, "Device")
      .def_rw("major", &Device::major)
      .def_rw("multiprocessors", &Device::multiprocessors)
      .def_rw("shared_per_block", &Device::shared_per_block)
      .def_rw("shared_per_multiprocessor", &Device::shared_per_multiprocessor);
  nb::class_<Runtime>(module, "Runtime")
      .def_rw("device", &Runtime::device)
      .def_rw("tensor_device", &Runtime::tensor_device)
      .def_ro("used", &Runtime::used)
      .def_ro("checked", &Runtime::checked)
      .def_ro("launched", &Runtime::launched)
      .def_ro("blocks", &Runtime::blocks)
      .def_ro("checks", &Runtime::checks)
      .def_rw("idle", &Runtime::idle)
      .def_rw("cublas_declines", &Runtime::cublas_declines)
      .def_rw("capturing", &Runtime::capturing);
  module.attr("settings") = nb::cast(settings, nb::rv_policy::reference);
  module.attr("runtime") = nb::cast(runtime(), nb::rv_policy::reference);

  module.def("reset", [] {
    settings = {};
    runtime() = {};
  });
  module.attr("CUBLAS") = kCublas;
  module.def("forget_verdicts", latenta::cuda::forget_verdicts);
  module.def("unused_tiles", unused_tiles);
  module.def("current_device", current_device);
  module.def("set_device", [](int index) { cudaSetDevice(index); });
  module.def("replay", [] {
    for (const auto& work : runtime().graph) {
      if (const std::string problem = work(); !problem.empty()) throw std::runtime_error(problem);
    }
  });
}

}  // namespace
}  // namespace emulation

NB_MODULE(emulator, module) { emulation::define(module); }
