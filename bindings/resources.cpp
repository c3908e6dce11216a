#include <nanobind/stl/string_view.h>
#include <nanobind/stl/tuple.h>
#include <sys/mman.h>

#include <algorithm>

#include "operators.hpp"
#include "tensor_caster.hpp"

namespace latenta::bindings {
namespace {

void* pointer(std::uintptr_t address) {
  return reinterpret_cast<void*>(address);  // NOLINT(performance-no-int-to-ptr)
}

Context checking(nb::handle read) {
  Context context{.check_only = true};
  if (read.is_none()) return context;
  context.copy_to_host = [read](const std::byte* source, std::span<std::byte> target) {
    const nb::object bytes = read(reinterpret_cast<std::uintptr_t>(source), target.size());
    std::copy_n(nb::cast<TensorView>(bytes).at(0), target.size(), target.data());
  };
  return context;
}

/// `found` keeps cuBLAS's workspace until the call has launched all its work.
void use_gpu(Context& context, const nb::tuple& gpu, nb::object& found) {
  context.stream = pointer(nb::cast<std::uintptr_t>(gpu[0]));
  context.error_flag = nb::cast<ErrorFlag*>(gpu[1]);
  context.cublas = [&found, find = nb::handle(gpu[2])] {
    const nb::gil_scoped_acquire locked;
    if (!found.is_valid()) found = find();
    const auto [handle, library, workspace] =
        nb::cast<std::tuple<std::uintptr_t, std::uintptr_t, nb::handle>>(found);
    if (handle == 0) return Cublas{};
    const auto bytes = nb::cast<TensorView>(workspace);
    return Cublas{pointer(handle), pointer(library), bytes.data,
                  static_cast<std::size_t>(bytes.size())};
  };
}

}  // namespace

void prefer_huge_pages(const TensorView& tensor) {
  constexpr Index kPage = Index{2} << 20;
  if (tensor.device != Device::kCpu || tensor.rank < 1 || tensor.rank > 3) return;
  const Index bytes = tensor.size() * size_of(tensor.dtype);
  if (bytes < 8 * kPage) return;
  Index dense = 1;
  for (int axis = tensor.rank - 1; axis >= 0; dense *= tensor.shape.at(axis--)) {
    if (tensor.shape.at(axis) > 1 && tensor.strides.at(axis) != dense) return;
  }
  const auto skipped = static_cast<Index>(-reinterpret_cast<std::uintptr_t>(tensor.data) % kPage);
  madvise(tensor.at(0) + skipped, (bytes - skipped) / kPage * kPage, MADV_HUGEPAGE);  // Only a hint
}

void with_context(nb::handle resources, const std::function<void(const Context&)>& body) {
  if (!nb::isinstance<nb::tuple>(resources)) return body(checking(resources));
  const auto given = nb::borrow<nb::tuple>(resources);
  nb::object workspace;
  nb::object cublas;
  Context context{.threads = nb::cast<int>(given[1])};
  context.allocate = [&workspace, allocate = nb::handle(given[0])](std::size_t bytes) {
    const nb::gil_scoped_acquire locked;
    workspace = allocate(bytes);
    const auto view = nb::cast<TensorView>(workspace);
    prefer_huge_pages(view);
    return view.data;
  };
  if (!given[2].is_none()) use_gpu(context, nb::cast<nb::tuple>(given[2]), cublas);
  if (!given[3].is_none()) {
    context.on_launch = [tell = nb::handle(given[3])](std::string_view kernel) {
      const nb::gil_scoped_acquire locked;
      tell(kernel);
    };
  }
  const nb::gil_scoped_release unlocked;
  body(context);
}

}  // namespace latenta::bindings
