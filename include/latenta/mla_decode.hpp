#pragma once

#include <cstddef>
#include <cstdint>
#include <limits>
#include <optional>
#include <span>

#include "latenta/cache.hpp"
#include "latenta/context.hpp"
#include "latenta/segment.hpp"
#include "latenta/tensor.hpp"

namespace latenta {

struct MlaDecodeArgs {
  TensorView q_latent{};  ///< [T, H, C], in the cache's dtype
  TensorView q_rope{};    ///< [T, H, R]
  LatentCache cache{};
  TensorView block_table{};  ///< [B, pages per sequence]; entries past a length are never read
  TensorView seq_lens{};     ///< [B], the new tokens included
  std::optional<TensorView> cu_seqlens_q{};  ///< [B + 1]; without it, one query a sequence
  float scale = std::numeric_limits<float>::quiet_NaN();  ///< Required
  bool causal = true;  ///< Query i of Lq sees key j of Lk when j <= i + Lk - Lq
  /// Lets a kernel round probabilities to the inputs' 16 bits where that is faster. An output may
  /// then be off by a further 2^-8 * (sum(p * |value|) + |out|), which shows if values cancel.
  bool round_probabilities = false;
  /// On a GPU, gives a row the same bits whatever its batch mates, as the CPU always does.
  bool batch_invariant = false;
  TensorView out{};  ///< Result [T, H, C], any value dtype
  TensorView lse{};  ///< Result [T, H], float32, natural log
  /// [T]. Query t sees no more than the first `visible[t]` keys of its sequence.
  std::optional<TensorView> visible{};
  /// Needs an int8 cache. Where its groups are multiples of 128, lets a CPU round `q_latent` and
  /// the probabilities to int8 too, which is faster and adds an error like the cache's own.
  bool integer_products = false;
  /// [H], float32: a further score, whose value is zero. It shrinks `out`, and is not in `lse`.
  std::optional<TensorView> sink{};
  /// Of the keys that a query would see, it sees only the newest so many.
  std::optional<std::int64_t> window{};
  std::span<const Segment> segments{};  ///< More keys, in the same softmax
  /// [T]. Query t sees none of the first `first_visible[t]` keys of its sequence.
  std::optional<TensorView> first_visible{};
  /// [B or 1, Lq, Lk] or larger; kBool, kInt8 or kUInt8. Where it is not zero, query i of a
  /// sequence does not see its key j.
  std::optional<TensorView> hide{};
  /// [T, H], float32. `q_latent` is then kInt8, like the cache, and stands for itself times this.
  std::optional<TensorView> q_scale{};
};

/// Attention in the latent space, over a paged cache:
///
///   score[t,h,j] = scale * (q_latent[t,h] . latent[j] + q_rope[t,h] . rope[j])
///   out = softmax(score) . latent
///
/// A row that sees no key is (0, -inf). Throws Error for a length that the block table cannot hold
/// and for a page outside the cache.
void mla_decode(const MlaDecodeArgs& args, const Context& context);

[[nodiscard]] std::size_t workspace_size(const MlaDecodeArgs& args, const Context& context = {});

}  // namespace latenta
