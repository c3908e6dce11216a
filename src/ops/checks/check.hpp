// The vocabulary in which operators check their arguments, once for all back ends.
#pragma once

#include <initializer_list>
#include <optional>
#include <string_view>

#include "core/index.hpp"
#include "core/kernel_table.hpp"
#include "core/message.hpp"
#include "format/cache.hpp"
#include "latenta/error.hpp"
#include "latenta/tensor.hpp"

namespace latenta {

/// An axis of an expected shape: its letter in the docs, and its size if that is already known.
struct Dim {
  const char* letter;
  std::optional<Index> size{};
};

using Shape = std::initializer_list<Dim>;

/// A tensor with its argument name; the view is null for an absent optional.
struct Named {
  Named(std::string_view argument, const TensorView& tensor) : name(argument), view(&tensor) {}
  Named(std::string_view argument, const std::optional<TensorView>& tensor)
      : name(argument), view(tensor ? &*tensor : nullptr) {}

  std::string_view name;
  const TensorView* view;
};

/// A cache's scale, if writes to the cache change it.
inline Named written_scale(const LatentCache& cache) {
  return cache.static_scale ? Named("cache.scale", std::nullopt)
                            : Named("cache.scale", cache.scale);
}

inline Named fixed_scale(const LatentCache& cache) {
  return cache.static_scale ? Named("cache.scale", cache.scale)
                            : Named("cache.scale", std::nullopt);
}

/// The names that errors give a cache and its tensors.
struct CacheNames {
  std::string_view cache, latent, rope, scale;
};

/// Spells out those names, so that no call builds a string.
#define LATENTA_CACHE_NAMES(name) {name, name ".latent", name ".rope", name ".scale"}

/// Each method throws Error if its rule is broken. An absent optional passes.
class Check {
 public:
  /// All tensors must be on the device of `lead`.
  Check(std::string_view op, Named lead) : op_(op), lead_(lead) {}

  [[nodiscard]] std::string_view op() const { return op_; }
  [[nodiscard]] std::string_view lead_name() const { return lead_.name; }
  [[nodiscard]] const TensorView& lead() const { return *lead_.view; }

  template <typename... Parts>
  [[gnu::always_inline]] void that(bool holds, const Parts&... parts) const {
    if (!holds) [[unlikely]]
      refuse(parts...);
  }

  template <typename... Parts>
  [[noreturn, gnu::cold]] void refuse(const Parts&... parts) const {
    fail(Error::Kind::kValue, message(parts...));
  }

  // Shapes, dtypes and strides.

  /// Values with a dense last axis.
  void values(Named tensor, Shape shape) const;
  /// The same, in the dtype of `like`.
  void values(Named tensor, Shape shape, Named like) const;
  /// The same, in the cache's dtype or in float32.
  void activations(Named tensor, Shape shape, const Cache& cache) const;
  /// Values in the dtype of `like`, dense along one of the last two axes.
  void matrix(Named tensor, Shape shape, Named like) const;
  /// int32 or int64, with any strides.
  void indices(Named tensor, Shape shape) const;
  /// One dtype only, with any strides.
  void exactly(DType dtype, Named tensor, Shape shape) const;
  void finite(std::string_view name, float value) const;
  /// A number that sizes are computed from is below 2^31, so that a product of two cannot overflow.
  void count(std::string_view name, Index value, Index least) const;
  /// GPU kernels count the rows of `queries` [T, H, ...] in 32 bits.
  void attention_rows(Named queries) const;
  /// Checks a cache in any spelling, and describes it. It is defined in format/check.cpp.
  [[nodiscard]] Cache cache(const LatentCache& cache,
                            const CacheNames& names = LATENTA_CACHE_NAMES("cache")) const;
  /// That [pages, page_size, ..., width] can be read in the NZ layout.
  void strips(Named pages) const;
  /// Of one dtype, with a dense last axis.
  void codes(DType dtype, Named tensor, Shape shape) const;

  // Memory.

  void disjoint(Named result, Named other) const;
  /// No result shares memory with itself, another result or an input.
  void results(std::initializer_list<Named> results, std::initializer_list<Named> inputs) const;

  // Index values, which are read from host memory.

  /// Rises from 0 to `total`, the length of `of`.
  void cumulative(Named offsets, Index total, std::string_view of) const;
  /// Each is in [0, most].
  void lengths(Named lengths, Index most) const;
  void slots(const TensorView& slots, const LatentCache& cache) const;

  /// Those for the lead's device.
  [[nodiscard]] const KernelTable& kernels() const;

 private:
  [[noreturn]] void refuse_device() const;
  [[noreturn]] void fail(Error::Kind kind, const std::string& text) const;
  void layout(Named tensor, Shape shape) const;
  void rows(Named tensor, Shape shape) const;
  void fits_gpu(Named tensor) const;
  void value_dtype(Named tensor) const;
  void same_dtype(Named tensor, Named like) const;

  std::string_view op_;
  Named lead_;
};

}  // namespace latenta
