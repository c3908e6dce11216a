#pragma once

#include <cstddef>
#include <cstdint>
#include <limits>
#include <optional>

#include "latenta/context.hpp"
#include "latenta/tensor.hpp"

namespace latenta {

/// Hkv divides H. Members without a comment mean what they do in MlaDecodeArgs.
struct PagedAttentionArgs {
  TensorView q{};        ///< [T, H, Dk]
  TensorView k_cache{};  ///< [pages, page_size, Hkv, Dk], in q's dtype
  TensorView v_cache{};  ///< [pages, page_size, Hkv, Dv]
  TensorView block_table{};
  TensorView seq_lens{};
  std::optional<TensorView> cu_seqlens_q{};
  std::optional<TensorView> q_rope{};      ///< [T, H, R]: further channels of q, kept apart
  std::optional<TensorView> rope_cache{};  ///< [pages, page_size, Hkv or 1, R]
  /// Each head's part of a page is dense, and laid out as a page of a LatentCache with `nz`.
  bool nz = false;
  float scale = std::numeric_limits<float>::quiet_NaN();  ///< Required
  bool causal = true;
  bool round_probabilities = false;
  bool batch_invariant = false;
  TensorView out{};  ///< Result [T, H, Dv], any value dtype
  TensorView lse{};  ///< Result [T, H], float32, natural log
  std::optional<TensorView> visible{};
  std::optional<TensorView> sink{};
  std::optional<std::int64_t> window{};
  std::optional<TensorView> first_visible{};
  std::optional<TensorView> hide{};
};

/// out = softmax(scale * (q . k + q_rope . rope)) . v, over paged keys and values that groups of
/// heads share.
///
/// A row that sees no key is (0, -inf). Throws Error for a length that the block table cannot hold
/// and for a page outside the cache.
void paged_attention(const PagedAttentionArgs& args, const Context& context);

[[nodiscard]] std::size_t workspace_size(const PagedAttentionArgs& args,
                                         const Context& context = {});

}  // namespace latenta
