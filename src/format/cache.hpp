// The one description of a cache. Checks and kernels read it, and not the caller's spelling.
#pragma once

#include <algorithm>
#include <optional>
#include <vector>

#include "format/row_format.hpp"
#include "latenta/cache.hpp"

namespace latenta {

inline constexpr Index kWidestPart = Index{1} << 24;

/// Returns the tensor whose pages store `part`.
inline const TensorView& pages_of(const LatentCache& cache, const RowPart& part) {
  return part.is_rope && cache.rope.shape[2] > 0 ? cache.rope : cache.latent;
}

constexpr bool has_blocks(const RowPart& part) {
  return part.groups > 0 && part.scale == DType::kFloat16;
}

/// Says whether each row of a page starts where the one before it ends.
inline bool has_dense_pages(const TensorView& pages) {
  return pages.size() == 0 || pages.shape[1] == 1 || pages.strides[1] == pages.shape[2];
}

struct CacheShape {
  Index pages;
  Index page_size;
  Index latent_dim;
  Index rope_dim;

  [[nodiscard]] Index slots() const { return pages * page_size; }
};

/// This is safe to call on a cache that has not been checked.
[[nodiscard]] CacheShape shape_of(const LatentCache& cache);

/// Lists the numbers that spell a cache's parts, so that two formats can be told apart.
[[nodiscard]] std::vector<Index> numbers_of_parts(const LatentCache& cache);

struct Cache : CacheShape {
  /// `given` must have passed Check::cache. This allocates nothing, so every call can afford it.
  explicit Cache(const LatentCache& given);

  // The members from here to `reads_like` are for the two fast readers.

  [[nodiscard]] const Part& latent() const { return format.parts[0]; }
  [[nodiscard]] const Part& rope() const { return format.parts[1]; }

  /// These are [pages, page_size, width], and their strides lead from row start to row start.
  [[nodiscard]] TensorView latent_rows() const;
  [[nodiscard]] TensorView rope_rows() const;
  [[nodiscard]] std::optional<TensorView> scale_rows() const;

  /// Returns the bytes between two strips of a row, or 0 if rows are unbroken.
  [[nodiscard]] Index gap() const { return std::max(latent().codes.gap, rope().codes.gap); }

  /// Says whether one tile of keys may mix rows of both caches, which have the same widths.
  [[nodiscard]] bool reads_like(const Cache& other) const;

  /// Says whether integer products can take the latent as it is stored.
  [[nodiscard]] bool has_integer_latent() const {
    return latent().has_blocks() ||
           (reader == Reader::kScaledCodes && latent().storage == DType::kInt8);
  }

  RowFormat format;
  Reader reader;
  Device device;
  int device_index;
};

}  // namespace latenta
