#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <initializer_list>

#include "latenta/tensor.hpp"

namespace latenta {

/// Says where a page stores a run of each row's bytes. A page is a series of planes, and a plane
/// has `pitch` bytes of every row, one row after the other. So row r's run starts at byte
///
///   plane * page_size + r * pitch + offset.
///
/// Codes that reach past the pitch go on in the planes that follow, as in Ascend's NZ layout.
/// Pages must be dense, unless every run is in plane 0 and has the bytes of a whole row as its
/// pitch. Rows may then have any stride.
struct BytePlace {
  std::int64_t plane = 0;  ///< The bytes that a row has in earlier planes
  std::int64_t pitch = 0;
  std::int64_t offset = 0;
};

/// Consecutive channels of a cache's rows that are stored alike: value = code * scale[group].
///
/// Writes choose a scale from m = max|group| / the largest code: m itself in kFloat32; the power of
/// two at or above max(m, 1e-4) in kFloat8E8M0; the nearest to m from 2^-9 on in kFloat8E4M3.
///
/// kFloat16 scales are for ggml's blocks, which are groups of 32 codes in kInt8 or kInt4. Writes
/// give ggml's bytes. Its q8_0 is
///
///   {width, kInt8, {0, row_bytes, 2}, width / 32, kFloat16, {0, row_bytes, 0}, 1, false, 34},
///
/// and q4_0 is the same with kInt4 and 18.
struct RowPart {
  static constexpr int kMostInRow = 4;

  std::int64_t width = 0;
  DType storage = DType::kBFloat16;  ///< A value dtype, kFloat8E4M3, kInt8, kInt4 or kFloat4E2M1
  BytePlace codes{};
  /// Scales of a row, which split `width` evenly. Values have none, and 4-bit codes need some.
  std::int64_t groups = 0;
  DType scale = DType::kFloat32;
  BytePlace scales{};
  /// With n, a row's scales are stored in the order 0, n, 2n, ..., 1, n + 1, ...
  std::int64_t scale_interleave = 1;
  bool is_rope = false;  ///< Otherwise the channels are the latent's
  /// Only with kFloat16 scales: the bytes from one group's codes, and from its scale, to the next
  /// group's. With 0, the codes are dense, and so are the scales.
  std::int64_t group_pitch = 0;
};

/// A row's parts, held by value like a view. Operators refuse a list that was given too many.
class RowPartList {
 public:
  constexpr RowPartList() = default;
  constexpr RowPartList(std::initializer_list<RowPart> parts) {
    for (const RowPart& part : parts) push_back(part);
  }

  constexpr void push_back(const RowPart& part) {
    if (size_ < parts_.size()) parts_[size_++] = part;
    ++given_;
  }

  [[nodiscard]] constexpr std::size_t given() const { return given_; }
  [[nodiscard]] constexpr std::size_t size() const { return size_; }
  [[nodiscard]] constexpr bool empty() const { return size_ == 0; }
  [[nodiscard]] constexpr const RowPart* begin() const { return parts_.data(); }
  [[nodiscard]] constexpr const RowPart* end() const { return parts_.data() + size_; }
  constexpr const RowPart& operator[](std::size_t i) const { return parts_[i]; }

 private:
  std::array<RowPart, RowPart::kMostInRow> parts_{};
  std::size_t size_ = 0;
  std::size_t given_ = 0;
};

}  // namespace latenta
