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
struct BytePlace {
  std::int64_t plane = 0;  ///< The bytes that a row has in earlier planes
  std::int64_t pitch = 0;
  std::int64_t offset = 0;
};

/// Consecutive channels of a cache's rows that are stored alike: value = code * scale[group].
///
/// Writes choose a scale from m = max|group| / the largest code: m itself in kFloat32; the power of
/// two at or above max(m, 1e-4) in kFloat8E8M0; the nearest to m from 2^-9 on in kFloat8E4M3.
struct RowPart {
  static constexpr int kMostInRow = 4;

  std::int64_t width = 0;
  DType storage = DType::kBFloat16;  ///< A value dtype, kFloat8E4M3, kInt8 or kFloat4E2M1
  BytePlace codes{};
  /// Scales of a row, which split `width` evenly. Values have none, and kFloat4E2M1 needs some.
  std::int64_t groups = 0;
  DType scale = DType::kFloat32;
  BytePlace scales{};
  /// With n, a row's scales are stored in the order 0, n, 2n, ..., 1, n + 1, ...
  std::int64_t scale_interleave = 1;
  bool is_rope = false;  ///< Otherwise the channels are the latent's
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
