#pragma once

#include <cstddef>
#include <cstdint>
#include <limits>
#include <optional>

#include "latenta/context.hpp"
#include "latenta/tensor.hpp"

namespace latenta {

/// Keys and values are packed, [Tk, Hkv, D] with `cu_seqlens_k`, or padded, [B, Hkv, S, D] with
/// `k_lens`. Hkv divides H.
struct VarlenAttentionArgs {
  TensorView q{};                            ///< [T, H, Dk]
  TensorView k{};                            ///< D = Dk
  TensorView v{};                            ///< D = Dv
  TensorView cu_seqlens_q{};                 ///< [B + 1], from 0 to T
  std::optional<TensorView> cu_seqlens_k{};  ///< Packed: [B + 1], from 0 to Tk
  std::optional<TensorView> k_lens{};        ///< Padded: [B] keys in each sequence
  std::optional<TensorView> k_starts{};      ///< Padded: [B] place of the first key; default 0
  std::optional<TensorView> q_rope{};        ///< [T, H, R]: further channels of q, kept apart
  std::optional<TensorView> k_rope{};        ///< Like k, with D = R, and Hkv heads or one for all
  float scale = std::numeric_limits<float>::quiet_NaN();  ///< Required
  bool causal = true;  ///< Query i of Lq sees key j of Lk when j <= i + Lk - Lq
  /// Lets a kernel round probabilities to the inputs' 16 bits where that is faster. An output may
  /// then be off by a further 2^-8 * (sum(p * |value|) + |out|), which shows if values cancel.
  bool round_probabilities = false;
  /// On a GPU, gives a row the same bits whatever its batch mates, as the CPU always does.
  bool batch_invariant = false;
  TensorView out{};  ///< Result [T, H, Dv], any value dtype
  TensorView lse{};  ///< Result [T, H], float32, natural log
  /// [T]. Query t sees no more than the first `visible[t]` keys of its sequence.
  std::optional<TensorView> visible{};
  /// [H], float32: a further score, whose value is zero. It shrinks `out`, and is not in `lse`.
  std::optional<TensorView> sink{};
  /// Of the keys that a query would see, it sees only the newest so many.
  std::optional<std::int64_t> window{};
  /// [T]. Query t sees none of the first `first_visible[t]` keys of its sequence.
  std::optional<TensorView> first_visible{};
  /// [B or 1, Lq, Lk] or larger; kBool, kInt8 or kUInt8. Where it is not zero, query i of a
  /// sequence does not see its key j.
  std::optional<TensorView> hide{};
};

/// out = softmax(scale * (q . k + q_rope . k_rope)) . v within each sequence.
///
/// A row that sees no key is (0, -inf). Throws Error for lengths that do not fit the tensors.
void varlen_attention(const VarlenAttentionArgs& args, const Context& context);

[[nodiscard]] std::size_t workspace_size(const VarlenAttentionArgs& args,
                                         const Context& context = {});

}  // namespace latenta
