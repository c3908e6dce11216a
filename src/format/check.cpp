// The check of a cache, in each of its spellings.
#include <algorithm>
#include <array>

#include "format/cache.hpp"
#include "ops/checks/check.hpp"

namespace latenta {
namespace {

/// The codes or the scales of one part.
struct Run {
  std::size_t part;
  const char* name;
  const TensorView* pages;
  BytePlace place;
  Index bytes;  ///< From its first byte to its last
  Index group_pitch;
  Index group_bytes;  ///< Those that it uses of each `group_pitch`

  /// Returns the end of the last plane that it touches, counted in a row's bytes.
  [[nodiscard]] Index end() const {
    return place.plane + round_up(place.offset + bytes, place.pitch);
  }
};

Run run_of(std::size_t i, const char* name, const TensorView& pages, const RowPart& part,
           BytePlace place, Index dense_bytes) {
  if (part.group_pitch == 0) return {i, name, &pages, place, dense_bytes, 0, 0};
  const Index each = dense_bytes / part.groups;
  return {i,   name, &pages, place, (part.groups - 1) * part.group_pitch + each, part.group_pitch,
          each};
}

bool overlap(const Run& a, const Run& b) {
  if (a.pages != b.pages || a.end() <= b.place.plane || b.end() <= a.place.plane) return false;
  const Index pitch = a.place.pitch;
  if (pitch != b.place.pitch || (a.place.plane - b.place.plane) % pitch != 0) return true;
  const Index ahead = a.place.plane + a.place.offset - b.place.plane - b.place.offset;
  if (ahead >= b.bytes || -ahead >= a.bytes) return false;
  const Index step = a.group_pitch;
  if (step == 0 || step != b.group_pitch) return true;
  const Index phase = (ahead % step + step) % step;
  return phase < b.group_bytes || step - phase < a.group_bytes;
}

void check_run(const Check& check, std::string_view cache, const Run& run, DType dtype) {
  const auto [plane, pitch, offset] = run.place;
  const TensorView& pages = *run.pages;
  const Index row_bytes = pages.shape[2] * size_of(pages.dtype);
  check.that(plane >= 0 && plane <= row_bytes && offset >= 0 && offset < pitch &&
                 pitch <= row_bytes && run.end() <= row_bytes,
             cache, ".parts[", run.part, "].", run.name, " must lie within a row's ", row_bytes,
             " bytes, got ", run.bytes, " at plane ", plane, ", pitch ", pitch, " and offset ",
             offset);
  const bool is_dense = has_dense_pages(pages);
  check.that(is_dense || pitch == row_bytes, cache, ".parts[", run.part, "].", run.name,
             " must have a pitch of a row's ", row_bytes, " bytes without dense pages, got ",
             pitch);
  const Index row_stride = is_dense ? 0 : pages.strides[1] * size_of(pages.dtype);
  const Index page_bytes = pages.shape[0] > 1 ? pages.strides[0] * size_of(pages.dtype) : 0;
  const Index start =
      pages.device == Device::kOther ? 0 : reinterpret_cast<std::intptr_t>(pages.data);
  check.that((plane | pitch | offset | run.group_pitch | row_stride | page_bytes | start) %
                     size_of(dtype) ==
                 0,
             cache, ".parts[", run.part, "].", run.name, " must lie at multiples of ",
             size_of(dtype), " bytes in every page");
}

void check_storage(const Check& check, std::string_view cache, const RowPart& part, std::size_t i) {
  const auto must = [&](bool holds, const auto&... text) {
    check.that(holds, cache, ".parts[", i, "].", text...);
  };
  const DType storage = part.storage;
  must(is_code(storage) || storage == DType::kFloat32 || storage == DType::kBFloat16 ||
           storage == DType::kFloat16,
       "storage must be a value dtype, float8_e4m3fn, int8, int4 or float4_e2m1, got ",
       name_of(storage));
  must(part.width > 0 && part.width <= kWidestPart, "width must be from 1 to 2^24, got ",
       part.width);
  must(part.groups >= 0 && (part.groups == 0 || part.width % part.groups == 0),
       "groups must split its width of ", part.width, " evenly, got ", part.groups);
  must(is_code(storage) || part.groups == 0, "groups must be 0 with a storage of ",
       name_of(storage), ", got ", part.groups);
  must(storage != DType::kFloat4E2M1 || (part.groups > 0 && part.width / part.groups % 2 == 0),
       "groups must each have an even number of float4_e2m1 codes, got ", part.groups, " for ",
       part.width);
  if (has_blocks(part)) {
    must((storage == DType::kInt8 || storage == DType::kInt4) && part.width == kBlock * part.groups,
         "scale must be float16 only for groups of 32 int8 or int4 codes, got groups of ",
         part.width / part.groups, " in ", name_of(storage));
    const Index least = bytes_of(storage, kBlock);
    must(part.group_pitch == 0 || (part.group_pitch >= least && part.group_pitch <= kWidestPart),
         "group_pitch must be 0, or from a group's ", least, " bytes to 2^24, got ",
         part.group_pitch);
  } else {
    must(storage != DType::kInt4, "scale must be float16, for groups of 32, with int4 codes");
    must(part.group_pitch == 0, "group_pitch must be 0 without float16 scales, got ",
         part.group_pitch);
  }
  if (part.groups == 0) return;
  must(!has_blocks(part) || part.scale_interleave == 1,
       "scale_interleave must be 1 with float16 scales, got ", part.scale_interleave);
  must(has_blocks(part) || part.scale == DType::kFloat32 || part.scale == DType::kFloat8E8M0 ||
           part.scale == DType::kFloat8E4M3,
       "scale must be float32, float16, float8_e8m0 or float8_e4m3fn, got ", name_of(part.scale));
  must(part.scale_interleave > 0 && part.groups % part.scale_interleave == 0,
       "scale_interleave must divide its ", part.groups, " groups, got ", part.scale_interleave);
}

void check_dense_rows(const Check& check, Named pages) {
  const TensorView& view = *pages.view;
  check.that(view.size() == 0 || view.shape[2] == 1 || view.strides[2] == 1, pages.name,
             " must have dense rows to hold parts, got a stride of ", view.strides[2]);
}

void check_parts(const Check& check, const LatentCache& cache, const CacheNames& names) {
  const std::string_view name = names.cache;
  check.that(!cache.nz, name, ".nz must be false with parts, which have places of their own");
  check_dense_rows(check, {names.latent, cache.latent});
  check_dense_rows(check, {names.rope, cache.rope});
  check.that(!cache.scale && !cache.static_scale, names.scale,
             " must be left out with parts, which hold their own");
  check.that(cache.parts.given() <= RowPart::kMostInRow, name, ".parts must be at most ",
             RowPart::kMostInRow, ", got ", cache.parts.given());
  check.that(std::ranges::is_sorted(cache.parts, {}, &RowPart::is_rope), name,
             ".parts must have those of the latent before those of the rope");

  std::array<Run, std::size_t{2} * RowPart::kMostInRow> runs{};
  std::size_t count = 0;
  const auto add = [&](const Run& run, DType dtype, bool may_be_cut) {
    check_run(check, name, run, dtype);
    check.that(may_be_cut || run.place.offset + run.bytes <= run.place.pitch, name, ".parts[",
               run.part, "].", run.name, " must lie within one plane");
    runs[count++] = run;
  };
  for (std::size_t i = 0; i < cache.parts.size(); ++i) {
    const RowPart& part = cache.parts[i];
    check_storage(check, name, part, i);
    const TensorView& pages = pages_of(cache, part);
    add(run_of(i, "codes", pages, part, part.codes, bytes_of(part.storage, part.width)),
        part.storage, !has_blocks(part));
    if (part.groups == 0) continue;
    add(run_of(i, "scales", pages, part, part.scales, bytes_of(part.scale, part.groups)),
        part.scale, false);
  }
  for (std::size_t i = 0; i < count; ++i) {
    for (std::size_t j = 0; j < i; ++j) {
      check.that(!overlap(runs[i], runs[j]), name, ".parts[", runs[i].part, "].", runs[i].name,
                 " must not share bytes with ", name, ".parts[", runs[j].part, "].", runs[j].name);
    }
  }
}

void check_views(const Check& check, const LatentCache& cache, const CacheNames& names) {
  const auto& shape = cache.latent.shape;
  const bool quantised = is_quantised(cache.latent.dtype);
  check.that(quantised == cache.scale.has_value(), names.scale, " must be ",
             quantised ? "given" : "left out", " with a latent of ", name_of(cache.latent.dtype));
  check.that(quantised || !cache.static_scale, names.cache,
             ".static_scale must be false without a scale");
  if (cache.scale) {
    check.exactly(DType::kFloat32, {names.scale, cache.scale},
                  {{"pages", shape[0]}, {"page_size", shape[1]}, {"groups"}});
    const Index groups = cache.scale->shape[2];
    check.that(groups > 0 && shape[2] % groups == 0, names.scale,
               " must have groups that split C=", shape[2], " evenly, got ", groups);
  }
  if (!cache.nz) return;
  check.strips({names.latent, cache.latent});
  check.strips({names.rope, cache.rope});
}

}  // namespace

Cache Check::cache(const LatentCache& cache, const CacheNames& names) const {
  const Named latent{names.latent, cache.latent};
  const Named rope{names.rope, cache.rope};
  const bool has_parts = !cache.parts.empty();
  const bool has_values = !has_parts && !is_quantised(cache.latent.dtype);
  if (has_parts) {
    exactly(DType::kUInt8, latent, {{"pages"}, {"page_size"}, {"bytes"}});
  } else {
    if (has_values) value_dtype(latent);
    rows(latent, {{"pages"}, {"page_size"}, {"C"}});
  }
  const auto& shape = cache.latent.shape;
  values(rope, {{"pages", shape[0]}, {"page_size", shape[1]}, {"R"}}, has_values ? latent : rope);
  that(shape[1] > 0, latent.name, " must have a page size of at least 1, got ", shape[1]);
  (has_parts ? check_parts : check_views)(*this, cache, names);
  return Cache(cache);
}

}  // namespace latenta
