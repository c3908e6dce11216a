// Finding rows of the cache.
#pragma once

#include "cuda/load/bytes.cuh"
#include "format/cache.hpp"

namespace latenta::cuda {

struct CacheRows {
  /// Only `page_size`, `slots` and `width` are of use if the cache has the general reader.
  explicit CacheRows(const Cache& cache)
      : latent(cache.latent_rows()),
        rope(cache.rope_rows()),
        scale(cache.scale_rows()),
        static_scale(cache.format.static_scale),
        width(static_cast<int>(cache.latent_dim)),
        groups(static_cast<int>(std::max<Index>(cache.latent().groups, 1))),
        page_size(cache.page_size),
        slots(cache.slots()),
        gap(cache.gap()) {}

  /// `part` is `latent`, `rope` or `scale`.
  [[nodiscard]] LATENTA_DEVICE std::byte* at(const Strided& part, Index slot) const {
    return part.at(slot / page_size, slot % page_size);
  }

  [[nodiscard]] LATENTA_DEVICE TypedRow row(const Strided& part, Index slot) const {
    return {part.dtype, at(part, slot), gap};
  }

  [[nodiscard]] LATENTA_DEVICE float& scale_in(std::byte* row, int group) const {
    return *reinterpret_cast<float*>(row + group * scale.strides[2]);
  }

  /// A warp stores the latent whose entries are `value(i)` in a quantised cache.
  template <typename Value>
  LATENTA_DEVICE void quantise_latent(Index slot, const Value& value,
                                      bool through_float16 = false) const {
    const float largest = latent.dtype == DType::kInt8 ? kLargestInt8 : kLargestFloat8;
    std::byte* scales = at(scale, slot);
    const TypedRow target = row(latent, slot);
    for (int group = 0, count = width / groups; group < groups; ++group) {
      const int first = group * count;
      const float factor = static_scale ? scale_in(scales, group)
                                        : largest_magnitude(first, first + count, value) / largest;
      if (!static_scale && lane_id() == 0) scale_in(scales, group) = factor;
      quantise(first, first + count, value, factor, 0, through_float16, target);
    }
  }

  LATENTA_DEVICE void dequantise_latent(Index slot, DType dtype, std::byte* target) const {
    std::byte* scales = at(scale, slot);
    const std::byte* source = at(latent, slot);
#pragma unroll 4
    for (int i = lane_id(); i < width; i += kWarp) {
      store_value(dtype, target, i,
                  load_byte(latent.dtype, source + across_strips(i, gap)) *
                      scale_in(scales, i / (width / groups)));
    }
  }

  Strided latent;
  Strided rope;
  Strided scale;
  bool static_scale;
  int width;
  int groups;
  Index page_size;
  Index slots;
  Index gap;
};

}  // namespace latenta::cuda
