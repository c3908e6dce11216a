#include "cuda/load/tile_parts.hpp"

#include <algorithm>
#include <bit>

#include "cuda/tiles.hpp"

namespace latenta::cuda {
namespace {

int log2_of(Index power) { return std::countr_zero(static_cast<std::uint64_t>(power)); }
bool is_power_of_two(Index n) { return std::has_single_bit(static_cast<std::uint64_t>(n)); }

bool is_aligned(const Place& place, Index bytes) {
  const auto start = static_cast<Index>(reinterpret_cast<std::uintptr_t>(place.data));
  const bool in_strips = place.pitch == kStrip && place.lead == 0;
  return (start | place.page_bytes | place.pitch) % bytes == 0 && (place.gap == 0 || in_strips);
}

/// float16 lacks the range for a scale, unless the codes are e2m1.
bool is_exact(const Part& part, DType dtype) {
  if (!is_code(part.storage)) return part.storage == dtype;
  if (part.groups == 0) return part.storage == DType::kFloat8E4M3;
  if (part.scale == DType::kFloat8E8M0) return dtype == DType::kBFloat16;
  return part.scale == DType::kFloat8E4M3 &&
         (part.storage == DType::kFloat4E2M1 ||
          (part.storage == DType::kFloat8E4M3 && dtype == DType::kBFloat16));
}

bool has_readable_scales(const Part& part) {
  const Index group = part.width / part.groups;
  return (part.groups == 1 || (group >= kCodeRun && is_power_of_two(group))) &&
         part.scale_step == 1 && is_power_of_two(part.scale_interleave) &&
         is_aligned(part.scales, 4);
}

bool is_readable(const Part& part, DType dtype) {
  return is_exact(part, dtype) && part.width % kCodeRun == 0 &&
         is_aligned(part.codes, std::min<Index>(bytes_of(part.storage, kCodeRun), kChunk)) &&
         (part.groups == 0 || has_readable_scales(part));
}

TilePart tile_part(const Part& part, Index first) {
  const Index group = part.groups > 1 ? part.width / part.groups / kCodeRun : Index{1} << 30;
  return {.codes = part.codes,
          .scales = part.scales,
          .storage = part.storage,
          .scale = part.scale,
          .first_run = static_cast<int>(first / kCodeRun),
          .runs = static_cast<int>(part.width / kCodeRun),
          .group_shift = part.groups == 0 ? -1 : log2_of(group),
          .interleave_shift = log2_of(part.scale_interleave),
          .interleave_step = static_cast<int>(part.groups / part.scale_interleave)};
}

}  // namespace

std::optional<TileParts> tile_parts(const RowFormat& format, DType dtype, int width, int depth) {
  TileParts all{};
  Index channel = 0;
  for (const auto& [role, end] : {std::pair(Role::kLatent, width), std::pair(Role::kRope, depth)}) {
    for (const Part& part : format) {
      if (part.role != role || part.width == 0) continue;
      if (!is_readable(part, dtype) || channel + part.width > end) return std::nullopt;
      all.parts[all.count++] = tile_part(part, channel);
      channel += part.width;
    }
    if (channel < end)
      all.parts[all.count++] = tile_part({.storage = dtype, .width = end - channel}, channel);
    channel = end;
  }
  return all;
}

}  // namespace latenta::cuda
