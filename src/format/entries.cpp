#include "latenta/cache.hpp"

#include "core/index.hpp"
#include "core/matmul.hpp"
#include "core/message.hpp"
#include "latenta/error.hpp"

namespace latenta {
namespace {

constexpr Index kPartAlignment = 16;

template <typename... Parts>
void require(bool holds, const Parts&... parts) {
  if (!holds) throw Error(Error::Kind::kValue, message("LatentCache::from_entries: ", parts...));
}

}  // namespace

Index EntryLayout::scale_offset() const { return round_up(latent_dim, 4); }

Index EntryLayout::rope_offset() const {
  return round_up(scale_offset() + 4 * groups, kPartAlignment);
}

Index EntryLayout::bytes() const {
  if (planar) return latent_dim + 4 * groups;
  return round_up(rope_offset() + rope_dim * size_of(rope), kPartAlignment);
}

LatentCache LatentCache::from_entries(const TensorView& entries, const EntryLayout& layout) {
  require(is_quantised(layout.latent), "layout.latent must be float8_e4m3fn or int8, got ",
          name_of(layout.latent));
  require(layout.latent_dim >= 0 && layout.rope_dim >= 0 && layout.groups > 0,
          "layout must have no negative width and at least one group, got ", layout.latent_dim,
          ", ", layout.rope_dim, " and ", layout.groups);
  require(entries.dtype == DType::kUInt8 && entries.rank == 3,
          "entries must be uint8 [pages, page_size, bytes], got ", name_of(entries.dtype), " with ",
          entries.rank, " axes");
  require(entries.shape[2] == layout.bytes(), "entries must have the layout's ", layout.bytes(),
          " bytes each, got ", entries.shape[2]);
  const auto steps_by_words = [&](int axis) {
    return entries.shape[axis] == 1 || entries.strides[axis] % 4 == 0;
  };
  require(
      entries.size() == 0 || (entries.strides[2] == 1 && steps_by_words(0) && steps_by_words(1)),
      "entries must be dense, and lie a multiple of 4 bytes apart, got strides ",
      entries.strides[0], ", ", entries.strides[1], " and ", entries.strides[2]);
  require(!layout.planar || (layout.rope_dim == 0 && layout.latent_dim % 4 == 0 &&
                             (entries.shape[1] == 1 || entries.strides[1] == layout.bytes())),
          "planar entries must have no rope, a latent of whole words, and dense pages");
  const auto part = [&](Index offset, DType dtype, Index width) {
    TensorView view = entries;
    if (entries.size() > 0)
      view.data = entries.at(0, 0, layout.planar ? offset * entries.shape[1] : offset);
    if (layout.planar) view.strides[1] = width * size_of(dtype);
    view.dtype = dtype;
    view.shape[2] = width;
    view.strides[0] /= size_of(dtype);
    view.strides[1] /= size_of(dtype);
    return view;
  };
  return {.latent = part(0, layout.latent, layout.latent_dim),
          .rope = part(layout.planar ? 0 : layout.rope_offset(), layout.rope, layout.rope_dim),
          .scale = part(layout.scale_offset(), DType::kFloat32, layout.groups)};
}

}  // namespace latenta
