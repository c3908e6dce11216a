#include "latenta/tensor.hpp"

#include <algorithm>
#include <utility>

#include "core/index.hpp"
#include "core/message.hpp"
#include "latenta/error.hpp"

namespace latenta {
namespace {

template <typename... Parts>
void require(bool holds, const Parts&... parts) {
  if (!holds) throw Error(Error::Kind::kValue, message("TensorView::", parts...));
}

void require_axis(const TensorView& view, std::string_view method, int axis) {
  require(axis >= 0 && axis < view.rank, method, ": axis must be in [0, ", view.rank, "), got ",
          axis);
}

}  // namespace

std::string_view name_of(DType dtype) {
  constexpr std::array kNames{"float32",     "bfloat16",    "float16",         "int32",
                              "int64",       "float64",     "int16",           "int8",
                              "uint8",       "bool",        "another dtype",   "float8_e4m3fn",
                              "float8_e8m0", "float4_e2m1", "float8_e4m3fnuz", "int4"};
  return kNames.at(static_cast<std::size_t>(dtype));
}

std::string_view name_of(Device device) {
  constexpr std::array kNames{"cpu", "cuda", "another device", "rocm"};
  return kNames.at(static_cast<std::size_t>(device));
}

TensorView TensorView::dense(const void* data, DType dtype, std::initializer_list<Index> shape) {
  require(shape.size() <= kMaxRank, "dense: shape must have at most ", kMaxRank, " axes, got ",
          shape.size());
  TensorView view{
      .data = const_cast<void*>(data), .dtype = dtype, .rank = static_cast<int>(shape.size())};
  std::ranges::copy(shape, view.shape.begin());
  Index stride = 1;
  for (int axis = view.rank - 1; axis >= 0; --axis) {
    view.strides[axis] = stride;
    stride *= view.shape[axis];
  }
  return view;
}

TensorView TensorView::on_cuda(int index) const {
  TensorView view = *this;
  view.device = Device::kCuda;
  view.device_index = index;
  return view;
}

TensorView TensorView::narrow(int axis, Index start, Index length) const {
  require_axis(*this, "narrow", axis);
  require(start >= 0 && length >= 0 && length <= shape[axis] - start,
          "narrow: start and length must lie within ", shape[axis], " entries, got ", start,
          " and ", length);
  TensorView view = *this;
  view.shape[axis] = length;
  if (view.size() > 0) view.data = at(0) + start * strides[axis] * size_of(dtype);
  return view;
}

TensorView TensorView::transpose(int first, int second) const {
  require_axis(*this, "transpose", first);
  require_axis(*this, "transpose", second);
  TensorView view = *this;
  std::swap(view.shape[first], view.shape[second]);
  std::swap(view.strides[first], view.strides[second]);
  return view;
}

TensorView TensorView::split(int axis, Index outer) const {
  require_axis(*this, "split", axis);
  require(rank < kMaxRank, "split: the view already has ", kMaxRank, " axes");
  require(outer > 0 && shape[axis] % outer == 0, "split: outer must divide ", shape[axis], ", got ",
          outer);
  TensorView view = *this;
  for (int moved = rank; moved > axis; --moved) {
    view.shape[moved] = shape[moved - 1];
    view.strides[moved] = strides[moved - 1];
  }
  ++view.rank;
  view.shape[axis] = outer;
  view.shape[axis + 1] = shape[axis] / outer;
  view.strides[axis] = strides[axis] * view.shape[axis + 1];
  return view;
}

Index TensorView::size() const {
  Index count = 1;
  for (int axis = 0; axis < rank; ++axis) count *= shape[axis];
  return count;
}

}  // namespace latenta
