#include "format/cache.hpp"

namespace latenta {
namespace {

Place place_of(const TensorView& pages, bool in_strips) {
  const Index size = size_of(pages.dtype);
  const bool is_cut = in_strips && pages.shape[2] > 0;
  return {.data = static_cast<std::byte*>(pages.data),
          .page_bytes = pages.strides[0] * size,
          .pitch = is_cut ? kStrip : pages.strides[1] * size,
          .gap = strip_gap(pages, is_cut)};
}

Place place_of(const TensorView& pages, const BytePlace& place, Index bytes) {
  const Index page_size = pages.shape[1];
  const Index start = pages.size() > 0 ? place.plane * page_size + place.offset : 0;
  return {.data = static_cast<std::byte*>(pages.data) + start,
          .page_bytes = pages.strides[0] * size_of(pages.dtype),
          .pitch = has_dense_pages(pages) ? place.pitch : pages.strides[1] * size_of(pages.dtype),
          .gap = place.offset + bytes > place.pitch ? place.pitch * (page_size - 1) : 0,
          .lead = place.offset};
}

Part part_of(const TensorView& pages, Role role, bool in_strips) {
  return {.role = role,
          .storage = pages.dtype,
          .width = pages.shape[2],
          .codes = place_of(pages, in_strips)};
}

Part part_of(const TensorView& pages, const RowPart& given) {
  const auto step = [&](Index dense) { return given.group_pitch > 0 ? given.group_pitch : dense; };
  return {.role = given.is_rope ? Role::kRope : Role::kLatent,
          .storage = given.storage,
          .scale = given.scale,
          .width = given.width,
          .codes = place_of(pages, given.codes, bytes_of(given.storage, given.width)),
          .groups = given.groups,
          .scales = given.groups > 0 ? place_of(pages, given.scales, 0) : Place{},
          .scale_step = step(size_of(given.scale)),
          .scale_interleave = given.scale_interleave,
          .block_step = has_blocks(given) ? step(bytes_of(given.storage, kBlock)) : 0};
}

RowFormat format_of(const LatentCache& cache) {
  RowFormat format{.dtype = cache.rope.dtype, .static_scale = cache.static_scale};
  for (const RowPart& part : cache.parts)
    format.parts[format.count++] = part_of(pages_of(cache, part), part);
  if (format.count == 0) {
    Part& latent = format.parts[format.count++] = part_of(cache.latent, Role::kLatent, cache.nz);
    if (cache.scale) {
      latent.groups = cache.scale->shape[2];
      latent.scales = place_of(*cache.scale, false);
      latent.scale_step = cache.scale->strides[2] * size_of(latent.scale);
    }
    format.parts[format.count++] = part_of(cache.rope, Role::kRope, cache.nz);
  } else if (format.count == 1 && format.parts[0].role == Role::kLatent) {
    // The fast readers expect a rope part, even if it is empty.
    format.parts[format.count++] = {.role = Role::kRope,
                                    .storage = format.dtype,
                                    .codes = {.data = format.parts[0].codes.data}};
  }
  return format;
}

TensorView view_of(const Cache& cache, const Place& place, DType dtype, Index width, Index step) {
  const Index size = size_of(dtype);
  return {.data = place.data,
          .dtype = dtype,
          .rank = 3,
          .shape = {cache.pages, cache.page_size, width},
          .strides = {place.page_bytes / size, place.pitch / size, step / size},
          .device = cache.device,
          .device_index = cache.device_index};
}

TensorView codes_of(const Cache& cache, const Part& part) {
  return view_of(cache, part.codes, part.storage, part.width, size_of(part.storage));
}

}  // namespace

CacheShape shape_of(const LatentCache& cache) {
  const auto& shape = cache.latent.shape;
  if (cache.parts.empty()) return {shape[0], shape[1], shape[2], cache.rope.shape[2]};
  CacheShape sums{shape[0], shape[1], 0, 0};
  for (const RowPart& part : cache.parts)
    (part.is_rope ? sums.rope_dim : sums.latent_dim) +=
        std::clamp<Index>(part.width, 0, kWidestPart);
  return sums;
}

std::vector<Index> numbers_of_parts(const LatentCache& cache) {
  std::vector<Index> numbers{std::ssize(cache.parts)};
  for (const RowPart& part : cache.parts) {
    numbers.insert(numbers.end(), {part.width, static_cast<Index>(part.storage), part.codes.plane,
                                   part.codes.pitch, part.codes.offset, part.groups,
                                   static_cast<Index>(part.scale), part.scales.plane,
                                   part.scales.pitch, part.scales.offset, part.scale_interleave,
                                   Index{part.is_rope}, part.group_pitch});
  }
  return numbers;
}

Cache::Cache(const LatentCache& given)
    : CacheShape(shape_of(given)),
      format(format_of(given)),
      reader(classify(format)),
      device(given.latent.device),
      device_index(given.latent.device_index) {}

TensorView Cache::latent_rows() const { return codes_of(*this, latent()); }

TensorView Cache::rope_rows() const { return codes_of(*this, rope()); }

std::optional<TensorView> Cache::scale_rows() const {
  if (reader != Reader::kScaledCodes) return std::nullopt;
  const Part& part = latent();
  return view_of(*this, part.scales, part.scale, part.groups, part.scale_step);
}

bool Cache::reads_like(const Cache& other) const {
  if (reader != other.reader) return false;
  return reader == Reader::kParts ||
         (gap() == 0 && other.gap() == 0 && format.dtype == other.format.dtype &&
          latent().storage == other.latent().storage && latent().groups == other.latent().groups &&
          (reader == Reader::kValues || latent().scale_step == other.latent().scale_step));
}

}  // namespace latenta
