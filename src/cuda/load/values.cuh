// Tensors as kernels see them, and their elements in a dtype that is known only at run time.
#pragma once

#include <limits>
#include <optional>

#include "cuda/threads.cuh"
#include "format/strips.hpp"

namespace latenta::cuda {

inline constexpr float kInfinity = std::numeric_limits<float>::infinity();
inline constexpr float kNaN = std::numeric_limits<float>::quiet_NaN();

/// The first three axes of a tensor, with strides in bytes.
struct Strided {
  Strided() = default;

  /// An axis of one entry gets stride 0: any index along it then finds that entry. An
  /// empty tensor becomes null throughout, so that it is aligned whatever its strides were.
  explicit Strided(const TensorView& view) : dtype(view.dtype), present(true) {
    if (view.size() == 0) return;
    data = static_cast<std::byte*>(view.data);
    for (int axis = 0; axis < 3 && axis < view.rank; ++axis) {
      strides[axis] = view.shape[axis] > 1 ? view.strides[axis] * size_of(dtype) : 0;
    }
  }

  explicit Strided(const std::optional<TensorView>& view)
      : Strided(view ? Strided(*view) : Strided()) {}

  [[nodiscard]] LATENTA_DEVICE std::byte* at(Index i, Index j = 0, Index k = 0) const {
    return data + (i * strides[0] + j * strides[1] + k * strides[2]);
  }

  /// An entry of an int32 or int64 tensor.
  [[nodiscard]] LATENTA_DEVICE Index index(Index i, Index j = 0) const {
    const std::byte* entry = at(i, j);
    return dtype == DType::kInt32 ? *reinterpret_cast<const std::int32_t*>(entry)
                                  : *reinterpret_cast<const Index*>(entry);
  }

  /// An entry of a float32 tensor.
  [[nodiscard]] LATENTA_DEVICE float& number(Index i, Index j = 0) const {
    return *reinterpret_cast<float*>(at(i, j));
  }

  std::byte* data = nullptr;
  Index strides[3] = {};
  DType dtype = DType::kFloat32;
  bool present = false;
};

/// An entry of an int64 tensor.
LATENTA_DEVICE void store_index(const Strided& indices, Index i, Index value) {
  *reinterpret_cast<Index*>(indices.at(i)) = value;
}

/// Whether the rows along `dense_axis` are whole runs of `bytes`, which all start at multiples.
inline bool rows_are_aligned(const TensorView& view, int dense_axis, Index bytes) {
  const Index size = size_of(view.dtype);
  bool aligned = reinterpret_cast<std::uintptr_t>(view.data) % bytes == 0 &&
                 view.shape[dense_axis] * size % bytes == 0;
  for (int axis = 0; axis < view.rank; ++axis) {
    aligned &=
        axis == dense_axis || view.shape[axis] == 1 || view.strides[axis] * size % bytes == 0;
  }
  return aligned || view.size() == 0;
}

struct alignas(kChunk) Words {
  std::uint32_t at[4];
};

template <int kCount>
struct alignas(kCount < 4 ? 4 * kCount : kChunk) Floats {
  float at[kCount];
};

LATENTA_DEVICE bool is_aligned(const std::byte* address) {
  return reinterpret_cast<std::uintptr_t>(address) % kChunk == 0;
}

LATENTA_DEVICE int value_size(DType dtype) { return dtype == DType::kFloat32 ? 4 : 2; }

template <DType kType>
LATENTA_DEVICE Floats<2> widen_pair(std::uint32_t pair) {
  return {{widen<kType>(static_cast<std::uint16_t>(pair)),
           widen<kType>(static_cast<std::uint16_t>(pair >> 16))}};
}

LATENTA_DEVICE std::uint32_t round_pair(DType dtype, float first, float second) {
  return dtype == DType::kBFloat16 ? round_pair<DType::kBFloat16>(first, second)
                                   : round_pair<DType::kFloat16>(first, second);
}

/// The nearest value of a value dtype.
LATENTA_DEVICE float rounded_to(DType dtype, float value) {
  if (dtype == DType::kFloat32) return value;
  const auto bits = static_cast<std::uint16_t>(round_pair(dtype, value, 0));
  return dtype == DType::kBFloat16 ? widen<DType::kBFloat16>(bits) : widen<DType::kFloat16>(bits);
}

struct TypedRow {
  /// Where the dense run of values starts that begins with entry i. It holds 32 bytes or the rest
  /// of them.
  [[nodiscard]] LATENTA_DEVICE std::byte* at(int i) const {
    return data + across_strips(Index{i} * value_size(dtype), gap);
  }

  DType dtype;
  std::byte* data;
  Index gap = 0;  ///< Between strips, in the NZ layout
};

/// Entry i of a dense row.
LATENTA_DEVICE float load_value(DType dtype, const std::byte* row, int i) {
  if (dtype == DType::kFloat32) return reinterpret_cast<const float*>(row)[i];
  const std::uint16_t bits = reinterpret_cast<const std::uint16_t*>(row)[i];
  return dtype == DType::kBFloat16 ? widen<DType::kBFloat16>(bits) : widen<DType::kFloat16>(bits);
}

LATENTA_DEVICE void store_value(DType dtype, std::byte* row, int i, float value) {
  if (dtype == DType::kFloat32) {
    reinterpret_cast<float*>(row)[i] = value;
  } else {
    reinterpret_cast<std::uint16_t*>(row)[i] =
        static_cast<std::uint16_t>(round_pair(dtype, value, 0));
  }
}

/// Entries from `first` on, of a row of `width`; zeros follow its end.
LATENTA_DEVICE Floats<8> load_eight(DType dtype, const std::byte* row, int first, int width) {
  const std::byte* source = row + Index{first} * value_size(dtype);
  Floats<8> values;
  if (first + 8 > width || !is_aligned(source)) {
#pragma unroll
    for (int i = 0; i < 8; ++i) values.at[i] = first + i < width ? load_value(dtype, source, i) : 0;
  } else if (dtype == DType::kFloat32) {
    values = *reinterpret_cast<const Floats<8>*>(source);
  } else {
    const Words words = *reinterpret_cast<const Words*>(source);
#pragma unroll
    for (int i = 0; i < 8; i += 2) {
      const std::uint32_t word = words.at[i / 2];
      const Floats<2> pair = dtype == DType::kBFloat16 ? widen_pair<DType::kBFloat16>(word)
                                                       : widen_pair<DType::kFloat16>(word);
      values.at[i] = pair.at[0];
      values.at[i + 1] = pair.at[1];
    }
  }
  return values;
}

/// Stores nothing past the row's end.
LATENTA_DEVICE void store_eight(DType dtype, std::byte* row, int first, int width,
                                const Floats<8>& values) {
  std::byte* target = row + Index{first} * value_size(dtype);
  if (first + 8 > width || !is_aligned(target)) {
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      if (first + i < width) store_value(dtype, target, i, values.at[i]);
    }
  } else if (dtype == DType::kFloat32) {
    *reinterpret_cast<Floats<8>*>(target) = values;
  } else {
    Words words;
#pragma unroll
    for (int i = 0; i < 8; i += 2)
      words.at[i / 2] = round_pair(dtype, values.at[i], values.at[i + 1]);
    *reinterpret_cast<Words*>(target) = words;
  }
}

}  // namespace latenta::cuda
