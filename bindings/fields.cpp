#include "fields.hpp"

#include <nanobind/stl/tuple.h>
#include <sys/mman.h>

#include "format/strips.hpp"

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
  const auto given = nb::cast<nb::tuple>(resources);
  if (given.size() == 1) return body(checking(given[0]));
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

LatentCache CacheOperands::cache() const {
  LatentCache cache{latent.value_or(TensorView{}), rope.value_or(TensorView{}),
                    static_scale ? static_scale : scale, static_scale.has_value()};
  if (!entry) return cache;
  const auto dtype = [](Index number) {
    const bool known = number >= 0 && number <= static_cast<Index>(DType::kFloat4E2M1);
    return known ? static_cast<DType>(number) : DType::kOther;
  };
  std::span<const std::int32_t> n = *entry;
  if (n.size() == 1 && n[0] == kStrip) {
    cache.nz = true;
    return cache;
  }
  if (n.size() == 6) {
    return LatentCache::from_entries(cache.latent,
                                     {dtype(n[0]), n[1], n[2], dtype(n[3]), n[4], n[5] != 0});
  }
  if (n.size() % 12 != 0) {
    throw Error(Error::Kind::kValue,
                message("entry must have 6 numbers, or 12 for each part, got ", n.size()));
  }
  for (; !n.empty(); n = n.subspan(12)) {
    cache.parts.push_back({n[0],
                           dtype(n[1]),
                           {n[2], n[3], n[4]},
                           n[5],
                           dtype(n[6]),
                           {n[7], n[8], n[9]},
                           n[10],
                           n[11] != 0});
  }
  return cache;
}

void notice_packing(std::string_view op, Projection& projection) {
  TensorView& weight = projection.weight;
  if (weight.rank != 4) return;
  const Index run = packed_run(weight.dtype);
  const Index inputs = weight.shape[2] * run;
  const std::array strides{inputs * kPackedColumns, run, kPackedColumns * run, Index{1}};
  bool fits = weight.shape[1] == kPackedColumns && weight.shape[3] == run;
  for (int axis = 0; axis < 4; ++axis)
    fits = fits && (weight.shape.at(axis) <= 1 || weight.strides.at(axis) == strides.at(axis));
  if (!fits) {
    throw Error(Error::Kind::kValue,
                message(op,
                        ": a weight must have 2 axes, or the 4 and the strides that "
                        "PreparedWeights gives it for ",
                        name_of(weight.dtype)));
  }
  weight.rank = 2;
  weight.shape = {weight.shape[0] * kPackedColumns, inputs};
  weight.strides = {inputs, 1};
  projection.packed = true;
}

Pairing pairing_named(std::string_view op, std::string_view name) {
  if (name == "halves") return Pairing::kHalves;
  if (name == "adjacent") return Pairing::kAdjacent;
  if (name == "adjacent_to_halves") return Pairing::kAdjacentToHalves;
  if (name == "none") return Pairing::kNone;
  throw Error(Error::Kind::kValue,
              message(op, ": pairing must be halves, adjacent, adjacent_to_halves or none, got '",
                      name, "'"));
}

}  // namespace latenta::bindings
