#include "ops/checks/check.hpp"

#include <algorithm>
#include <cmath>
#include <span>

#include "core/matmul.hpp"
#include "core/overlap.hpp"
#include "cuda/backend.hpp"
#include "format/strips.hpp"

namespace latenta {
namespace {

std::string describe(Shape shape) {
  std::string text;
  for (const Dim& dim : shape) {
    text += message(text.empty() ? "" : ", ", dim.letter);
    if (dim.size) text += message("=", *dim.size);
  }
  return "[" + text + "]";
}

std::string describe(const std::array<Index, TensorView::kMaxRank>& sizes, int rank) {
  if (rank < 0 || rank > TensorView::kMaxRank) return message(rank, " axes");
  std::string text;
  for (int axis = 0; axis < rank; ++axis) text += message(axis == 0 ? "" : ", ", sizes[axis]);
  return "[" + text + "]";
}

bool matches(const TensorView& view, Shape shape) {
  return view.rank == std::ssize(shape) &&
         std::ranges::equal(shape, std::span(view.shape).first(shape.size()),
                            [](const Dim& dim, Index size) {
                              return size >= 0 && dim.size.value_or(size) == size;
                            });
}

bool dense_along(const TensorView& view, int axis) {
  return view.strides[axis] == 1 || view.shape[axis] == 1 || view.size() == 0;
}

bool is_gpu(Device device) { return device == Device::kCuda || device == Device::kRocm; }

std::string place_of(const TensorView& view) {
  return is_gpu(view.device) ? message(name_of(view.device), ":", view.device_index)
                             : message(name_of(view.device));
}

}  // namespace

const KernelTable& Check::kernels() const {
  const bool on_cuda = lead().device == Device::kCuda && cuda::kernels() != nullptr;
  if (lead().device != Device::kCpu && !on_cuda) refuse_device();
  return kernels_for(op_, lead().device);
}

void Check::refuse_device() const {
  refuse(lead_.name, " must be on ", devices_built(), ", got ", place_of(lead()));
}

void Check::fail(Error::Kind kind, const std::string& text) const {
  throw Error(kind, message(op_, ": ", text));
}

void Check::layout(Named tensor, Shape shape) const {
  const TensorView& view = *tensor.view;
  const bool gpu = is_gpu(lead().device);
  if (view.device != lead().device || (gpu && view.device_index != lead().device_index)) {
    refuse(tensor.name, " must be on ", place_of(lead()), " like ", lead_.name, ", got ",
           place_of(view));
  }
  if (!matches(view, shape)) {
    refuse(tensor.name, " must have shape ", describe(shape), ", got ",
           describe(view.shape, view.rank));
  }
  that(view.data != nullptr || view.size() == 0, tensor.name, " must have data, got null");
  if (gpu) fits_gpu(tensor);
}

void Check::fits_gpu(Named tensor) const {
  const TensorView& view = *tensor.view;
  for (int axis = 0; axis < view.rank; ++axis) {
    that(view.shape[axis] <= cuda::kMaxCount, tensor.name,
         " must have at most 2^30 entries along an axis on a GPU, got ", view.shape[axis]);
  }
  const auto past = reinterpret_cast<std::uintptr_t>(view.data) % size_of(view.dtype);
  that(past == 0, tensor.name, " must start at a multiple of its element size on a GPU, got ", past,
       " bytes past one");
}

void Check::attention_rows(Named queries) const {
  if (!is_gpu(lead().device)) return;
  const Index rows = queries.view->shape[0] * queries.view->shape[1];
  that(rows <= cuda::kMaxCount, queries.name,
       " must have at most 2^30 tokens times heads on a GPU, got ", rows);
}

void Check::value_dtype(Named tensor) const {
  const DType dtype = tensor.view->dtype;
  if (dtype == DType::kFloat32 || dtype == DType::kBFloat16 || dtype == DType::kFloat16) return;
  fail(Error::Kind::kType,
       message(tensor.name, " must be float32, bfloat16 or float16, got ", name_of(dtype)));
}

void Check::same_dtype(Named tensor, Named like) const {
  if (tensor.view->dtype == like.view->dtype) return;
  fail(Error::Kind::kType, message(tensor.name, " must be ", name_of(like.view->dtype), " like ",
                                   like.name, ", got ", name_of(tensor.view->dtype)));
}

void Check::values(Named tensor, Shape shape) const {
  if (tensor.view == nullptr) return;
  value_dtype(tensor);
  rows(tensor, shape);
}

void Check::rows(Named tensor, Shape shape) const {
  const TensorView& view = *tensor.view;
  layout(tensor, shape);
  that(dense_along(view, view.rank - 1), tensor.name,
       " must have stride 1 along its last axis, got ", view.strides[view.rank - 1]);
}

void Check::values(Named tensor, Shape shape, Named like) const {
  if (tensor.view == nullptr) return;
  values(tensor, shape);
  same_dtype(tensor, like);
}

void Check::activations(Named tensor, Shape shape, const Cache& cache) const {
  if (tensor.view == nullptr) return;
  values(tensor, shape);
  const DType dtype = tensor.view->dtype;
  if (dtype == cache.format.dtype || dtype == DType::kFloat32) return;
  fail(Error::Kind::kType,
       message(tensor.name, " must be ", name_of(cache.format.dtype), " like the cache",
               cache.format.dtype == DType::kFloat32 ? "" : " or float32", ", got ",
               name_of(dtype)));
}

void Check::matrix(Named tensor, Shape shape, Named like) const {
  const TensorView& view = *tensor.view;
  same_dtype(tensor, like);
  layout(tensor, shape);
  if (dense_along(view, view.rank - 1) || dense_along(view, view.rank - 2)) return;
  refuse(tensor.name, " must have stride 1 along one of its last two axes, got strides ",
         describe(view.strides, view.rank));
}

void Check::indices(Named tensor, Shape shape) const {
  if (tensor.view == nullptr) return;
  const DType dtype = tensor.view->dtype;
  if (dtype != DType::kInt32 && dtype != DType::kInt64) {
    fail(Error::Kind::kType, message(tensor.name, " must be int32 or int64, got ", name_of(dtype)));
  }
  layout(tensor, shape);
}

void Check::exactly(DType dtype, Named tensor, Shape shape) const {
  if (tensor.view == nullptr) return;
  if (tensor.view->dtype != dtype) {
    fail(Error::Kind::kType,
         message(tensor.name, " must be ", name_of(dtype), ", got ", name_of(tensor.view->dtype)));
  }
  layout(tensor, shape);
}

void Check::finite(std::string_view name, float value) const {
  that(std::isfinite(value), name, " must be finite in float32, got ", value);
}

void Check::count(std::string_view name, Index value, Index least) const {
  that(value >= least, name, " must be at least ", least, ", got ", value);
  that(value < Index{1} << 31, name, " must be below 2^31, got ", value);
}

void Check::codes(DType dtype, Named tensor, Shape shape) const {
  exactly(dtype, tensor, shape);
  rows(tensor, shape);
}

void Check::strips(Named pages) const {
  if (pages.view == nullptr || pages.view->size() == 0) return;
  const TensorView& view = *pages.view;
  const Index width = view.shape[view.rank - 1];
  that(width * size_of(view.dtype) % kStrip == 0, pages.name,
       " must have rows of whole 32-byte strips in the NZ layout, got ", width, " of ",
       name_of(view.dtype));
  that(view.shape[1] == 1 || view.strides[1] == width, pages.name,
       " must have dense pages in the NZ layout, got strides ", describe(view.strides, view.rank));
}

void Check::disjoint(Named result, Named other) const {
  if (result.view == nullptr || other.view == nullptr) return;
  if (result.view->device == Device::kOther) return;  // Its address may be a handle
  that(!overlap(*result.view, *other.view), result.name,
       " is written, so it must not share memory with ", other.name, ", but it does");
}

void Check::results(std::initializer_list<Named> results,
                    std::initializer_list<Named> inputs) const {
  for (const Named* result = results.begin(); result != results.end(); ++result) {
    if (result->view == nullptr) continue;
    if (overlaps_itself(*result->view)) {
      refuse(result->name, " is written, so its elements must not share memory, got strides ",
             describe(result->view->strides, result->view->rank));
    }
    for (const Named* earlier = results.begin(); earlier != result; ++earlier) {
      disjoint(*result, *earlier);
    }
    for (const Named& input : inputs) disjoint(*result, input);
  }
}

void Check::cumulative(Named offsets, Index total, std::string_view of) const {
  if (offsets.view == nullptr) return;
  Index previous = index_at(*offsets.view, 0);
  that(previous == 0, offsets.name, " must start at 0, got ", previous);
  for (Index i = 1; i < offsets.view->shape[0]; ++i) {
    const Index offset = index_at(*offsets.view, i);
    that(offset >= previous, offsets.name, "[", i, "] must be at least the entry before it, ",
         previous, ", got ", offset);
    previous = offset;
  }
  that(previous == total, offsets.name, " must end at ", total, ", the length of ", of, ", got ",
       previous);
}

void Check::lengths(Named lengths, Index most) const {
  for (Index i = 0; lengths.view != nullptr && i < lengths.view->shape[0]; ++i) {
    const Index length = index_at(*lengths.view, i);
    that(length >= 0 && length <= most, lengths.name, "[", i, "] must be in [0, ", most, "], got ",
         length);
  }
}

void Check::slots(const TensorView& slots, const LatentCache& cache) const {
  const Index capacity = cache.latent.shape[0] * cache.latent.shape[1];
  for (Index t = 0; t < slots.shape[0]; ++t) {
    const Index slot = index_at(slots, t);
    that(slot < capacity, "slots[", t, "] must be below the cache's ", capacity, " slots, got ",
         slot);
  }
}

}  // namespace latenta
