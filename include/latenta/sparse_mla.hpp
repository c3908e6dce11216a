#pragma once

#include <cstddef>
#include <limits>
#include <optional>
#include <span>

#include "latenta/cache.hpp"
#include "latenta/context.hpp"
#include "latenta/segment.hpp"
#include "latenta/tensor.hpp"

namespace latenta {

struct SparseMlaArgs {
  TensorView q_latent{};  ///< [T, H, C], in the cache's dtype
  TensorView q_rope{};    ///< [T, H, R]
  LatentCache cache{};
  TensorView indices{};  ///< [T, k] slots. A negative one is none; a repeated one counts again.
  std::optional<TensorView> counts{};  ///< [T]; a row's later indices are never read
  std::optional<TensorView> sink{};    ///< [H], float32: a further score, whose value is zero
  float scale = std::numeric_limits<float>::quiet_NaN();  ///< Required
  bool round_probabilities = false;                       ///< As in MlaDecodeArgs
  bool batch_invariant = false;                           ///< Likewise
  TensorView out{};                                       ///< Result [T, H, C], any value dtype
  TensorView lse{};                        ///< Result [T, H], float32; without the sink
  std::optional<TensorView> max_logits{};  ///< Result [T, H], float32; without the sink
  bool integer_products = false;           ///< As in MlaDecodeArgs
  std::span<const Segment> segments{};  ///< More keys, in the same softmax; not with `max_logits`
};

/// mla_decode over each token's own slots, with no causal mask. Throws Error for a slot past the
/// end of the cache, and for a count outside [0, k].
void sparse_mla(const SparseMlaArgs& args, const Context& context);

[[nodiscard]] std::size_t workspace_size(const SparseMlaArgs& args, const Context& context = {});

}  // namespace latenta
