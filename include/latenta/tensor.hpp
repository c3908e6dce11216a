#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <string_view>

namespace latenta {

/// Values are kFloat32, kBFloat16 or kFloat16; quantised ones kFloat8E4M3 or kInt8; indices kInt32
/// or kInt64. The other types exist so that an error can name what came.
enum class DType : std::uint8_t {
  kFloat32,
  kBFloat16,
  kFloat16,
  kInt32,
  kInt64,
  kFloat64,
  kInt16,
  kInt8,
  kUInt8,
  kBool,
  kOther,
  kFloat8E4M3,      ///< Without infinities: PyTorch's float8_e4m3fn
  kFloat8E8M0,      ///< Only in a RowPart: byte b is 2^(b - 127), and 255 is NaN
  kFloat4E2M1,      ///< Only in a RowPart: two to a byte, the even channel in the low bits
  kFloat8E4M3Fnuz,  ///< Only in bmm_transpose_fp8: AMD's float8_e4m3fnuz
  kInt4,  ///< Only in a RowPart: a nibble minus 8; a group's first half is in the low bits
};

/// The library's kernels run on the first two. It can check calls on the others.
enum class Device : std::uint8_t { kCpu, kCuda, kOther, kRocm };

[[nodiscard]] std::string_view name_of(DType dtype);
[[nodiscard]] std::string_view name_of(Device device);

/// Bytes in one element.
[[nodiscard]] constexpr std::int64_t size_of(DType dtype) {
  switch (dtype) {
    case DType::kInt64:
    case DType::kFloat64:
      return 8;
    case DType::kFloat32:
    case DType::kInt32:
      return 4;
    case DType::kBFloat16:
    case DType::kFloat16:
    case DType::kInt16:
      return 2;
    default:
      return 1;
  }
}

/// A strided view of memory that the caller owns. Strides count elements.
struct TensorView {
  static constexpr int kMaxRank = 6;

  void* data = nullptr;
  DType dtype = DType::kFloat32;
  int rank = 0;
  std::array<std::int64_t, kMaxRank> shape{};
  std::array<std::int64_t, kMaxRank> strides{};
  Device device = Device::kCpu;
  int device_index = 0;  ///< Which GPU

  /// A row-major view. Operators write only through the arguments documented as results.
  [[nodiscard]] static TensorView dense(const void* data, DType dtype,
                                        std::initializer_list<std::int64_t> shape);

  /// The same view, of memory that lies on a GPU.
  [[nodiscard]] TensorView on_cuda(int index = 0) const;

  /// Entries [start, start + length) of one axis.
  [[nodiscard]] TensorView narrow(int axis, std::int64_t start, std::int64_t length) const;
  /// The same memory with two axes swapped.
  [[nodiscard]] TensorView transpose(int first, int second) const;
  /// One axis cut in two, of sizes `outer` and shape[axis] / outer.
  [[nodiscard]] TensorView split(int axis, std::int64_t outer) const;

  [[nodiscard]] std::int64_t size() const;

  /// The address of an element; indices left out are zero. Not checked.
  /// It is always inlined, so that no copy for a wide instruction set can serve other callers.
  [[nodiscard, gnu::always_inline]] std::byte* at(std::int64_t i, std::int64_t j = 0,
                                                  std::int64_t k = 0) const {
    return static_cast<std::byte*>(data) +
           (i * strides[0] + j * strides[1] + k * strides[2]) * size_of(dtype);
  }
};

}  // namespace latenta
