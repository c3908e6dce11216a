// What all back ends know about rows that are made of parts.
#pragma once

#include <algorithm>
#include <bit>
#include <limits>
#include <span>

#include "core/matmul.hpp"
#include "latenta/cache.hpp"

namespace latenta {

inline constexpr float kLargestFloat4 = 6;

constexpr bool is_code(DType storage) {
  return is_quantised(storage) || storage == DType::kFloat4E2M1;
}

/// Of so many channels, or to the byte that holds this one.
constexpr Index bytes_of(DType storage, Index channels) {
  return storage == DType::kFloat4E2M1 ? channels / 2 : channels * size_of(storage);
}

constexpr Index channels_in(DType storage, Index bytes) {
  return storage == DType::kFloat4E2M1 ? 2 * bytes : bytes / size_of(storage);
}

/// From a page's start to the first byte of a row's run.
constexpr Index start_of(const BytePlace& place, Index page_size, Index row) {
  return place.plane * page_size + row * place.pitch + place.offset;
}

/// From there to the code of a channel.
constexpr Index code_offset(const RowPart& part, Index page_size, Index channel) {
  const Index byte = bytes_of(part.storage, channel);
  return byte + (part.codes.offset + byte) / part.codes.pitch * part.codes.pitch * (page_size - 1);
}

/// Or to the scale of a group.
constexpr Index scale_offset(const RowPart& part, Index group) {
  const Index n = part.scale_interleave;
  return (n == 1 ? group : group % n * (part.groups / n) + group / n) * size_of(part.scale);
}

constexpr float from_e8m0(std::uint32_t byte) {
  if (byte == 0xFF) return std::numeric_limits<float>::quiet_NaN();
  return std::bit_cast<float>(byte == 0 ? 1U << 22 : byte << 23);
}

/// The scale for a group's `largest` magnitude, still to be rounded if it is stored as kFloat8E4M3.
/// NaN stays NaN, and infinity becomes it in kFloat8E8M0.
constexpr float scale_for(const RowPart& part, float largest) {
  const float by_float = part.storage == DType::kFloat4E2M1 ? kLargestFloat4 : kLargestFloat8;
  const float ratio = largest / (part.storage == DType::kInt8 ? kLargestInt8 : by_float);
  if (part.scale == DType::kFloat32) return ratio;
  if (part.scale == DType::kFloat8E4M3) return ratio < 0x1p-9F ? 0x1p-9F : ratio;
  if (!(ratio <= std::numeric_limits<float>::max())) return std::numeric_limits<float>::quiet_NaN();
  const auto bits = std::bit_cast<std::uint32_t>(ratio < 1e-4F ? 1e-4F : ratio);
  return std::bit_cast<float>((bits + 0x7FFFFF) & 0x7F800000);
}

inline Index width_of(std::span<const RowPart> parts, bool rope) {
  Index width = 0;
  for (const RowPart& part : parts) width += part.is_rope == rope ? part.width : 0;
  return width;
}

/// The tensor whose pages hold the rope parts.
inline const TensorView& rope_pages_of(const LatentCache& cache) {
  return cache.rope.shape[2] > 0 ? cache.rope : cache.latent;
}

}  // namespace latenta
