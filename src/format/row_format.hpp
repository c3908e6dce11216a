// The format of a cache's rows, and the classifier that picks a reader for it.
#pragma once

#include <array>
#include <bit>
#include <limits>

#include "core/matmul.hpp"
#include "format/blocks.hpp"
#include "format/strips.hpp"
#include "latenta/row_parts.hpp"

namespace latenta {

inline constexpr float kLargestFloat4 = 6;

constexpr bool is_nibble(DType storage) {
  return storage == DType::kFloat4E2M1 || storage == DType::kInt4;
}

constexpr bool is_code(DType storage) { return is_quantised(storage) || is_nibble(storage); }

/// Returns the size of so many channels, which is also the byte that holds the next channel.
constexpr Index bytes_of(DType storage, Index channels) {
  return is_nibble(storage) ? channels / 2 : channels * size_of(storage);
}

constexpr Index channels_in(DType storage, Index bytes) {
  return is_nibble(storage) ? 2 * bytes : bytes / size_of(storage);
}

constexpr float from_e8m0(std::uint32_t byte) {
  if (byte == 0xFF) return std::numeric_limits<float>::quiet_NaN();
  return std::bit_cast<float>(byte == 0 ? 1U << 22 : byte << 23);
}

/// Says where each row stores one run of bytes. With a gap, the run is cut into strips of `pitch`
/// bytes, and the other rows of the page are stored between them.
struct Place {
  std::byte* data = nullptr;  ///< The run of row 0 in page 0
  Index page_bytes = 0;
  Index pitch = 0;  ///< Bytes from one row's run to the next row's
  Index gap = 0;    ///< Bytes between two strips of one run
  Index lead = 0;   ///< Bytes of the first strip that come before the run

  [[nodiscard]] constexpr std::byte* at(Index page, Index row) const {
    return data + (page * page_bytes + row * pitch);
  }

  /// Returns the distance from the start of a run to its byte `byte`.
  [[nodiscard]] constexpr Index offset_of(Index byte) const {
    return gap == 0 ? byte : byte + (lead + byte) / pitch * gap;
  }
};

/// The latent is a row's key, its value or both, as the operator decides. Rope is only ever a key.
enum class Role : std::uint8_t { kLatent, kRope };

/// Consecutive channels that are stored alike: value = code * scale[group].
struct Part {
  Role role = Role::kLatent;
  DType storage = DType::kFloat32;
  DType scale = DType::kFloat32;
  Index width = 0;
  Place codes{};
  Index groups = 0;  ///< The number of scales in a row; 0 if the part has none
  Place scales{};
  Index scale_step = 0;        ///< Bytes from one stored scale to the next
  Index scale_interleave = 1;  ///< With n, scales are stored in the order 0, n, 2n, ..., 1, ...
  Index block_step = 0;        ///< Bytes from one block's codes to the next; 0 unless `has_blocks`

  /// Says whether the groups are ggml's blocks.
  [[nodiscard]] constexpr bool has_blocks() const { return block_step > 0; }

  /// Returns the distance from a row's first code to the code of `channel`.
  [[nodiscard]] constexpr Index code_offset(Index channel) const {
    if (!has_blocks()) return codes.offset_of(bytes_of(storage, channel));
    return channel / kBlock * block_step + channel % bytes_of(storage, kBlock);
  }

  /// Returns the distance from a row's first scale to the scale of `group`.
  [[nodiscard]] constexpr Index scale_offset(Index group) const {
    const Index n = scale_interleave;
    return (n == 1 ? group : group % n * (groups / n) + group / n) * scale_step;
  }

  /// Returns the scale for a group whose largest magnitude is `largest`. A kFloat8E4M3 scale is
  /// still to be rounded. NaN stays NaN, and infinity becomes NaN in kFloat8E8M0.
  [[nodiscard]] constexpr float scale_for(float largest) const {
    const float by_float = storage == DType::kFloat4E2M1 ? kLargestFloat4 : kLargestFloat8;
    const float ratio = largest / (storage == DType::kInt8 ? kLargestInt8 : by_float);
    if (scale == DType::kFloat32) return ratio;
    if (scale == DType::kFloat8E4M3) return ratio < 0x1p-9F ? 0x1p-9F : ratio;
    if (!(ratio <= std::numeric_limits<float>::max()))
      return std::numeric_limits<float>::quiet_NaN();
    const auto bits = std::bit_cast<std::uint32_t>(ratio < 1e-4F ? 1e-4F : ratio);
    return std::bit_cast<float>((bits + 0x7FFFFF) & 0x7F800000);
  }
};

/// The two fast readers take one latent part, and one rope part in the cache's dtype. Either both
/// parts are unbroken, or both are cut into strips of kStrip bytes.
enum class Reader : std::uint8_t {
  kValues,       ///< The latent has the cache's dtype
  kScaledCodes,  ///< The latent is 8-bit, with float32 scales in order
  kParts,        ///< The general reader, which can also read the two formats above
};

/// A row's parts, with those of the latent first. A part may have no channels.
struct RowFormat {
  std::array<Part, RowPart::kMostInRow> parts{};
  int count = 0;
  DType dtype = DType::kFloat32;  ///< The cache's dtype, which 16-bit activations must match
  bool static_scale = false;      ///< Writes read the scales instead of choosing them

  [[nodiscard]] constexpr const Part* begin() const { return parts.data(); }
  [[nodiscard]] constexpr const Part* end() const { return parts.data() + count; }
};

/// Picks the fastest reader that fits. All readers that fit a format write the same bytes.
[[nodiscard]] Reader classify(const RowFormat& format);

/// Says whether a row's latent, and its rope if it has one, are each a run of blocks as ggml stores
/// them, with codes of one type. The CPU's attention reads those in place.
[[nodiscard]] bool is_in_ggml_blocks(const RowFormat& format);

/// Returns bfloat16 if that is the format's dtype and holds each of its values, or else float32.
[[nodiscard]] DType exact_dtype_of(const RowFormat& format);

}  // namespace latenta
