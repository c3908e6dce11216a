#include "ops/checks/host_indices.hpp"

#include <string_view>

#include "cuda/backend.hpp"
#include "ops/launch.hpp"

namespace latenta {
namespace {

bool asked_to_check(const Check& check) {
  const std::string_view text = environment("LATENTA_CHECK");
  check.that(text.empty() || text == "0" || text == "1", "LATENTA_CHECK must be 0 or 1, got '",
             text, "'");
  return text == "1";
}

bool can_copy(const Launch& launch, Device device) {
  if (launch.context->check_only) return launch.context->copy_to_host != nullptr;
  return device == Device::kCuda && cuda::kernels() != nullptr && !cuda::is_capturing(launch);
}

}  // namespace

HostIndices::HostIndices(const Check& check, const Context& context)
    : launch_(launch_of(check, context)),
      readable_(check.lead().device == Device::kCpu ||
                (asked_to_check(check) && can_copy(launch_, check.lead().device))) {}

TensorView HostIndices::operator()(const TensorView& indices) {
  if (indices.device == Device::kCpu || indices.size() == 0) return indices;
  const Index size = size_of(indices.dtype);
  Range bytes{0, size};  // Around the first element
  for (int axis = 0; axis < indices.rank; ++axis) {
    const Index reach = (indices.shape[axis] - 1) * indices.strides[axis] * size;
    (reach < 0 ? bytes.begin : bytes.end) += reach;
  }
  std::vector<std::byte>& copy = copies_.emplace_back(bytes.size());
  const std::byte* source = indices.at(0) + bytes.begin;
  if (launch_.context->check_only) {
    launch_.context->copy_to_host(source, copy);
  } else {
    cuda::copy_to_host(launch_, source, copy);
  }
  TensorView view = indices;
  view.data = copy.data() - bytes.begin;
  view.device = Device::kCpu;
  return view;
}

}  // namespace latenta
