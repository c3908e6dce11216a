// How the tensor memory accelerator (TMA) finds the rows of a paged cache.
#pragma once

#include <cuda_runtime.h>

#include <array>
#include <cstdint>
#include <optional>

namespace latenta::cuda {

/// The driver's CUtensorMap.
struct alignas(128) TensorMap {
  std::array<std::uint64_t, 16> opaque;
};

/// One copy takes this many rows of a page, and lays them out as `offset_in_atoms` does.
inline constexpr int kBoxRows = 8;

// Values from cuda.h, which the build does not need. A test compares them.
inline constexpr int kMapOfUInt16 = 1;
inline constexpr int kMapSwizzleOf128 = 3;
inline constexpr int kMapPromotionOf128 = 2;

/// Rows of 16-bit values. The width is a multiple of 64, and the strides count bytes.
struct PagedRows {
  void* data;
  std::uint64_t pages;
  std::uint64_t page_size;
  std::uint64_t width;
  std::uint64_t page_stride;
  std::uint64_t row_stride;
};

/// The map's axes are 64 channels, rows, a row's atoms, and pages. Returns nothing if the driver
/// refuses it.
inline std::optional<TensorMap> tensor_map_of(const PagedRows& rows) {
  using Encode =
      int(TensorMap*, int, std::uint32_t, void*, const std::uint64_t*, const std::uint64_t*,
          const std::uint32_t*, const std::uint32_t*, int, int, int, int);
  void* encode = nullptr;
  cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &encode, 12000, cudaEnableDefault,
                                   nullptr);
  const auto atoms = static_cast<std::uint32_t>(rows.width / 64);
  const std::array<std::uint64_t, 4> sizes{64, rows.page_size, atoms, rows.pages};
  const std::array<std::uint64_t, 3> strides{
      rows.row_stride, 128, rows.pages > 1 ? rows.page_stride : rows.page_size * rows.row_stride};
  const std::array<std::uint32_t, 4> box{64, kBoxRows, atoms, 1};
  const std::array<std::uint32_t, 4> steps{1, 1, 1, 1};
  TensorMap map{};
  if (encode == nullptr ||
      reinterpret_cast<Encode*>(encode)(&map, kMapOfUInt16, 4, rows.data, sizes.data(),
                                        strides.data(), box.data(), steps.data(), 0,
                                        kMapSwizzleOf128, kMapPromotionOf128, 0) != 0)
    return std::nullopt;
  return map;
}

}  // namespace latenta::cuda
