#include "ops/checks/row_parts.hpp"

#include <vector>

#include "format/row_parts.hpp"

namespace latenta {
namespace {

constexpr Index kLargest = Index{1} << 24;

/// The codes or the scales of one part.
struct Run {
  std::size_t part;
  const char* name;
  const TensorView* pages;
  BytePlace place;
  Index bytes;

  /// In a row's bytes, the end of the last plane that it touches.
  [[nodiscard]] Index end() const {
    return place.plane + round_up(place.offset + bytes, place.pitch);
  }
};

bool overlap(const Run& a, const Run& b) {
  if (a.pages != b.pages || a.end() <= b.place.plane || b.end() <= a.place.plane) return false;
  const Index pitch = a.place.pitch;
  if (pitch != b.place.pitch || (a.place.plane - b.place.plane) % pitch != 0) return true;
  const Index ahead = a.place.plane + a.place.offset - b.place.plane - b.place.offset;
  return ahead < b.bytes && -ahead < a.bytes;
}

void check_run(const Check& check, const Run& run, DType dtype) {
  const auto [plane, pitch, offset] = run.place;
  const TensorView& pages = *run.pages;
  const Index row_bytes = pages.shape[2] * size_of(pages.dtype);
  check.that(plane >= 0 && plane <= row_bytes && offset >= 0 && offset < pitch &&
                 pitch <= row_bytes && run.end() <= row_bytes,
             "cache.parts[", run.part, "].", run.name, " must lie within a row's ", row_bytes,
             " bytes, got ", run.bytes, " at plane ", plane, ", pitch ", pitch, " and offset ",
             offset);
  const Index page_bytes = pages.shape[0] > 1 ? pages.strides[0] * size_of(pages.dtype) : 0;
  const Index start =
      pages.device == Device::kOther ? 0 : reinterpret_cast<std::intptr_t>(pages.data);
  check.that((plane | pitch | offset | page_bytes | start) % size_of(dtype) == 0, "cache.parts[",
             run.part, "].", run.name, " must lie at multiples of ", size_of(dtype),
             " bytes in every page");
}

void check_storage(const Check& check, const RowPart& part, std::size_t i) {
  const auto must = [&](bool holds, const auto&... text) {
    check.that(holds, "cache.parts[", i, "].", text...);
  };
  const DType storage = part.storage;
  must(is_code(storage) || storage == DType::kFloat32 || storage == DType::kBFloat16 ||
           storage == DType::kFloat16,
       "storage must be a value dtype, float8_e4m3fn, int8 or float4_e2m1, got ", name_of(storage));
  must(part.width > 0 && part.width <= kLargest, "width must be from 1 to 2^24, got ", part.width);
  must(part.groups >= 0 && (part.groups == 0 || part.width % part.groups == 0),
       "groups must split its width of ", part.width, " evenly, got ", part.groups);
  must(is_code(storage) || part.groups == 0, "groups must be 0 with a storage of ",
       name_of(storage), ", got ", part.groups);
  must(storage != DType::kFloat4E2M1 || (part.groups > 0 && part.width / part.groups % 2 == 0),
       "groups must each have an even number of float4_e2m1 codes, got ", part.groups, " for ",
       part.width);
  if (part.groups == 0) return;
  must(part.scale == DType::kFloat32 || part.scale == DType::kFloat8E8M0 ||
           part.scale == DType::kFloat8E4M3,
       "scale must be float32, float8_e8m0 or float8_e4m3fn, got ", name_of(part.scale));
  must(part.scale_interleave > 0 && part.groups % part.scale_interleave == 0,
       "scale_interleave must divide its ", part.groups, " groups, got ", part.scale_interleave);
}

void check_pages(const Check& check, Named pages) {
  const TensorView& view = *pages.view;
  check.that(view.size() == 0 || ((view.shape[2] == 1 || view.strides[2] == 1) &&
                                  (view.shape[1] == 1 || view.strides[1] == view.shape[2])),
             pages.name, " must have dense pages to hold parts, got strides ", view.strides[1],
             " and ", view.strides[2], " for rows of ", view.shape[2]);
}

}  // namespace

CacheShape check_any_cache(const Check& check, const LatentCache& cache) {
  if (cache.parts.empty()) return check.plain_or_nz_cache(cache);
  check.that(!cache.nz, "cache.nz must be false with parts, which have places of their own");
  check.exactly(DType::kUInt8, {"cache.latent", cache.latent},
                {{"pages"}, {"page_size"}, {"bytes"}});
  const auto& shape = cache.latent.shape;
  check.values({"cache.rope", cache.rope}, {{"pages", shape[0]}, {"page_size", shape[1]}, {"R"}});
  check_pages(check, {"cache.latent", cache.latent});
  check_pages(check, {"cache.rope", cache.rope});
  check.that(shape[1] > 0, "cache.latent must have a page size of at least 1, got ", shape[1]);
  check.that(!cache.scale && !cache.static_scale,
             "cache.scale must be left out with parts, which hold their own");
  check.that(cache.parts.given() <= RowPart::kMostInRow, "cache.parts must be at most ",
             RowPart::kMostInRow, ", got ", cache.parts.given());
  check.that(std::ranges::is_sorted(cache.parts, {}, &RowPart::is_rope),
             "cache.parts must have those of the latent before those of the rope");

  std::vector<Run> runs;
  for (std::size_t i = 0; i < cache.parts.size(); ++i) {
    const RowPart& part = cache.parts[i];
    check_storage(check, part, i);
    const TensorView* pages = part.is_rope ? &rope_pages_of(cache) : &cache.latent;
    runs.push_back({i, "codes", pages, part.codes, bytes_of(part.storage, part.width)});
    check_run(check, runs.back(), part.storage);
    if (part.groups == 0) continue;
    runs.push_back({i, "scales", pages, part.scales, bytes_of(part.scale, part.groups)});
    check_run(check, runs.back(), part.scale);
    check.that(part.scales.offset + runs.back().bytes <= part.scales.pitch, "cache.parts[", i,
               "].scales must lie within one plane");
  }
  for (std::size_t i = 0; i < runs.size(); ++i) {
    for (std::size_t j = 0; j < i; ++j) {
      check.that(!overlap(runs[i], runs[j]), "cache.parts[", runs[i].part, "].", runs[i].name,
                 " must not share bytes with cache.parts[", runs[j].part, "].", runs[j].name);
    }
  }
  return {shape[0], shape[1], width_of(cache.parts, false), width_of(cache.parts, true)};
}

}  // namespace latenta
