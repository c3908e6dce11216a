#pragma once

#include <cstddef>
#include <optional>

#include "latenta/cache.hpp"
#include "latenta/context.hpp"
#include "latenta/tensor.hpp"

namespace latenta {

struct IndexScoresArgs {
  TensorView q{};                            ///< [T, H, D], in the cache's dtype or float32
  TensorView head_weights{};                 ///< [T, H], any value dtype
  LatentCache key_cache{};                   ///< Its latent is the key, and R is 0
  TensorView block_table{};                  ///< [B, pages per sequence]
  TensorView seq_lens{};                     ///< [B], the new tokens included; at most N
  std::optional<TensorView> cu_seqlens_q{};  ///< [B + 1]; without it, one query a sequence
  bool causal = true;                        ///< As in MlaDecodeArgs
  TensorView out{};                          ///< Result [T, N], float32
  /// [T]. Token t sees only the keys from `first_visible[t]` on, and before `visible[t]`.
  std::optional<TensorView> visible{};
  std::optional<TensorView> first_visible{};
};

/// out[t,s] = (H * D)^-1/2 * sum_h head_weights[t,h] * relu(q[t,h] . key[s]) for each key s that
/// token t sees, and -inf elsewhere. Throws Error as mla_decode does.
void index_scores(const IndexScoresArgs& args, const Context& context);

[[nodiscard]] std::size_t workspace_size(const IndexScoresArgs& args, const Context& context = {});

}  // namespace latenta
