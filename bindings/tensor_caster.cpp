#include "tensor_caster.hpp"

#include <nanobind/ndarray.h>

#include <algorithm>
#include <cstdint>

namespace latenta {
namespace {

namespace nb = nanobind;
namespace dlpack = nb::dlpack;

/// The start of the function table in version 1 of DLPack's C exchange API.
struct ExchangeApi {
  std::uint32_t major;
  std::uint32_t minor;
  const void* older_table;
  const void* allocate;
  const void* export_owning;
  const void* import_owning;
  int (*export_view)(void* tensor, dlpack::dltensor* view);
};

DType dtype_of(dlpack::dtype dtype) {
  using Code = dlpack::dtype_code;
  const auto is = [&](Code code, int bits) {
    return dtype.code == static_cast<std::uint8_t>(code) && dtype.bits == bits && dtype.lanes == 1;
  };
  if (is(Code::Bfloat, 16)) return DType::kBFloat16;
  if (is(Code::Float, 32)) return DType::kFloat32;
  if (is(Code::Float, 16)) return DType::kFloat16;
  if (is(Code::Int, 32)) return DType::kInt32;
  if (is(Code::Int, 64)) return DType::kInt64;
  if (is(Code::Float, 64)) return DType::kFloat64;
  if (is(Code::Int, 16)) return DType::kInt16;
  if (is(Code::Int, 8)) return DType::kInt8;
  if (is(Code::Float8_E4M3FN, 8)) return DType::kFloat8E4M3;
  if (is(Code::Float8_E4M3FNUZ, 8)) return DType::kFloat8E4M3Fnuz;
  if (is(Code::UInt, 8)) return DType::kUInt8;
  return is(Code::Bool, 8) ? DType::kBool : DType::kOther;
}

Device device_of(int type) {
  if (type == nb::device::cpu::value) return Device::kCpu;
  if (type == nb::device::cuda::value) return Device::kCuda;
  return type == nb::device::rocm::value ? Device::kRocm : Device::kOther;
}

TensorView make_view(void* data, dlpack::dtype dtype, int device, int device_index, int rank,
                     const std::int64_t* shape, const std::int64_t* strides) {
  TensorView view{.data = data,
                  .dtype = dtype_of(dtype),
                  .rank = rank,
                  .device = device_of(device),
                  .device_index = device_index};
  // A rank past the limit is kept, so that the operator refuses it by the argument's name.
  std::copy_n(shape, std::min(rank, TensorView::kMaxRank), view.shape.begin());
  std::copy_n(strides, std::min(rank, TensorView::kMaxRank), view.strides.begin());
  return view;
}

const ExchangeApi* exchange_api_of(nb::handle tensor) {
  static PyObject* const name = PyUnicode_InternFromString("__dlpack_c_exchange_api__");
  const nb::object capsule = nb::getattr(tensor.type(), name, nb::none());
  if (PyCapsule_IsValid(capsule.ptr(), "dlpack_exchange_api") == 0) return nullptr;
  const auto* api =
      static_cast<const ExchangeApi*>(PyCapsule_GetPointer(capsule.ptr(), "dlpack_exchange_api"));
  return api->major == 1 && api->export_view != nullptr ? api : nullptr;
}

}  // namespace

bool view_of(nb::handle tensor, TensorView& view) noexcept {
  if (const ExchangeApi* api = exchange_api_of(tensor)) {
    dlpack::dltensor exported;
    if (api->export_view(tensor.ptr(), &exported) != 0) {
      PyErr_Clear();
      return false;
    }
    view = make_view(static_cast<std::byte*>(exported.data) + exported.byte_offset, exported.dtype,
                     exported.device.device_type, exported.device.device_id, exported.ndim,
                     exported.shape, exported.strides);
    return true;
  }
  // __dlpack__ costs about 30 times as much.
  nb::ndarray<> array;
  if (!nb::try_cast(tensor, array, false) || !array.is_valid()) return false;
  view = make_view(array.data(), array.dtype(), array.device_type(), array.device_id(),
                   static_cast<int>(array.ndim()), array.shape_ptr(), array.stride_ptr());
  return true;
}

}  // namespace latenta
