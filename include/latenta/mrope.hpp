#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <optional>

#include "latenta/cache.hpp"
#include "latenta/context.hpp"
#include "latenta/pairing.hpp"
#include "latenta/tensor.hpp"

namespace latenta {

/// x / sqrt(mean(x^2) + eps) * (offset + weight); without a weight, that last factor is 1.
struct HeadNorm {
  std::optional<TensorView> weight{};  ///< [D], any value dtype
  float eps = 1e-6F;
  float offset = 0;
};

/// Where keys and values are cached. Slot s is row s % page_size of page s / page_size. A cache has
/// q's dtype, or any dtype if q is float32.
struct HeadCache {
  TensorView keys{};  ///< Result [pages, page_size, Hkv, Dk]; left empty with `key_cache`
  /// [T]. A negative slot skips the write. If that token's position is also out of range, the token
  /// is left unrotated.
  TensorView slots{};
  std::optional<TensorView> v{};       ///< [T, Hkv, Dv]
  std::optional<TensorView> values{};  ///< Result [pages, page_size, Hkv, Dv]; given with `v`
  /// Result, in place of `keys`: a cache in any format, with C = Hkv * Dk and R = 0. It gets the
  /// rotated `k`, as write_cache stores it.
  std::optional<LatentCache> key_cache{};
  std::optional<LatentCache> value_cache{};  ///< Result, in place of `values`; C = Hkv * Dv
};

struct MropeArgs {
  TensorView q{};                 ///< [T, H, D], rotated in place; D is at least R
  std::optional<TensorView> k{};  ///< [T, Hkv, Dk], likewise, in q's dtype
  TensorView positions{};         ///< Rows of cos_sin: [T], or [3, T] for time, height and width
  TensorView cos_sin{};           ///< [P, R]: R/2 cosines, R/2 sines; any value dtype
  /// How many of the R/2 frequencies follow each row of [3, T] positions.
  std::optional<std::array<std::int64_t, 3>> sections{};
  bool interleave_sections = false;
  Pairing pairing = Pairing::kHalves;  ///< Or kAdjacent
  /// In place of `sections`, for positions [A, T]: the row that each cosine of `cos_sin` follows.
  std::optional<TensorView> axes{};
  /// `cos_sin` is [P, 2R]: each channel takes the cosine and the sine in its own column.
  bool per_channel = false;
  std::int64_t first_channel = 0;  ///< The first of the R that rotate
  bool inverse = false;            ///< Rotates back
  std::optional<HeadNorm> q_norm{};
  std::optional<HeadNorm> k_norm{};
  bool norm_after = false;  ///< The norms follow the rotation
  std::optional<HeadCache> cache{};
};

/// Rotates each pair (a, b) of a head's first R channels into (a cos - b sin, b cos + a sin). With
/// sections (s0, s1, s2), frequency i takes its position from row
///
///   in chunks:    0 if i < s0;  1 if i < s0 + s1;  else 2
///   interleaved:  1 if i % 3 = 1 and i < 3 s1;  2 if i % 3 = 2 and i < 3 s2;  else 0
///
/// Norms, rotation and the write of a tensor cache are one pass, with one rounding. Only the
/// members from `axes` on need a workspace. Throws Error for a position outside cos_sin.
void mrope(const MropeArgs& args, const Context& context = {});

[[nodiscard]] std::size_t workspace_size(const MropeArgs& args, const Context& context = {});

}  // namespace latenta
