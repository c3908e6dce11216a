// One attention call, and four wrappers that fill it in for the usual kinds of keys.
#pragma once

#include <cstddef>
#include <cstdint>
#include <limits>
#include <optional>
#include <span>

#include "latenta/cache.hpp"
#include "latenta/context.hpp"
#include "latenta/tensor.hpp"

namespace latenta {

/// A set of keys and values, with a way to name its rows and a mask of its own.
///
/// The keys are `cache` or `k`. The values are `value_cache` or `v`; without either, the keys are
/// also the values. A cache that has separate values holds Hkv heads side by side in each row.
/// Otherwise it has one head, as in MLA. Hkv divides H.
///
/// Exactly one of these names the rows. It also gives the shape of `k`, `v` and `k_rope`:
///
///   block_table    pages    [pages, page_size, Hkv, D]
///   indices        slots    [pages, page_size, Hkv, D]
///   cu_seqlens_k   packed   [Tk, Hkv, D]; in a cache, key j is slot j
///   k_lens         padded   [B, Hkv, S, D]; in a cache, each sequence has S = slots / B slots
///
/// With `indices`, each token is a sequence, and masks count the places in its list.
struct Segment {
  LatentCache cache{};
  /// [T, k] slots. A negative one is none, and a repeated one counts again.
  std::optional<TensorView> indices{};
  std::optional<TensorView> counts{};        ///< [T]; a row's later indices are never read
  std::optional<TensorView> block_table{};   ///< [B, pages]; entries past a length are never read
  std::optional<TensorView> seq_lens{};      ///< [B], the new tokens included
  std::optional<TensorView> cu_seqlens_q{};  ///< [B + 1]; without it, each sequence has one query
  bool causal = true;  ///< Query i of Lq sees key j of Lk when j <= i + Lk - Lq
  /// Of the keys that a query would see, it sees only the newest so many.
  std::optional<std::int64_t> window{};
  /// [T]. Query t sees no more than the first `visible[t]` keys of its sequence.
  std::optional<TensorView> visible{};
  /// [T]. Query t sees none of the first `first_visible[t]` keys of its sequence.
  std::optional<TensorView> first_visible{};
  /// [B or 1, Lq, Lk] or larger; kBool, kInt8 or kUInt8. Where it is not zero, query i of a
  /// sequence does not see its key j.
  std::optional<TensorView> hide{};
  std::optional<TensorView> cu_seqlens_k{};  ///< [B + 1], from 0 to Tk
  std::optional<TensorView> k_lens{};        ///< [B], the number of keys in each sequence
  std::optional<TensorView> k_starts{};      ///< [B], the place of each first key; 0 by default
  std::optional<LatentCache> value_cache{};  ///< Its latent holds the values
  std::optional<TensorView> k{};             ///< A value dtype, kFloat8E4M3 or kInt8
  std::optional<TensorView> v{};             ///< Likewise
  std::optional<TensorView> k_rope{};        ///< More channels of `k`, with Hkv heads or one
  /// An 8-bit `k` stands for itself times this. It is float32, and broadcasts to the leading axes
  /// of `k` and a last axis of groups, which split a head's channels evenly.
  std::optional<TensorView> k_scale{};
  std::optional<TensorView> v_scale{};  ///< The same for `v`
  /// In `k`, `v` and `k_rope`, each head's part of a page is dense and has a cache's NZ layout.
  bool nz = false;
  /// [B or 1, H or 1, Lq, Lk] or larger; any value dtype. It is added to the scaled, capped score
  /// of query i of a sequence and its key j. An entry of -inf hides that key.
  std::optional<TensorView> bias{};
  /// [H], float32. It multiplies each head's finite `bias`, as in ALiBi.
  std::optional<TensorView> bias_slopes{};
};

struct AttentionArgs {
  TensorView q{};                      ///< [T, H, Dk], in the keys' dtype or in float32
  std::optional<TensorView> q_rope{};  ///< [T, H, R]: more channels of `q`
  /// [T, H], float32. `q` is then kInt8, and stands for itself times this.
  std::optional<TensorView> q_scale{};
  std::span<const Segment> segments{};                    ///< One or more, each in any format
  float scale = std::numeric_limits<float>::quiet_NaN();  ///< Required
  /// [H], float32: a further score, whose value is zero. It shrinks `out`, and is not in `lse`.
  std::optional<TensorView> sink{};
  /// Lets a kernel round probabilities to the inputs' 16 bits where that is faster. An output may
  /// then be off by a further 2^-8 * (sum(p * |value|) + |out|), which shows if values cancel.
  bool round_probabilities = false;
  /// Needs int8 keys or values. Where their groups are multiples of 128, it lets a CPU round `q`
  /// and the probabilities to int8 too, which is faster and adds an error like the cache's own.
  /// Over ggml's blocks, it lets a CPU round only `q` and `q_rope`, in groups of 32.
  bool integer_products = false;
  /// On a GPU, gives a row the same bits whatever its batch mates, as the CPU always does.
  bool batch_invariant = false;
  TensorView out{};                        ///< Result [T, H, Dv], any value dtype
  std::optional<TensorView> lse{};         ///< Result [T, H], float32, natural log
  std::optional<TensorView> max_logits{};  ///< Result [T, H], float32; without the sink
  /// Positive. Each scaled score s becomes softcap * tanh(s / softcap). The sink is not capped.
  std::optional<float> softcap{};
};

/// Computes one softmax over the keys of all segments:
///
///   score[t,h,j] = scale * (q[t,h] . k[j] + q_rope[t,h] . rope[j])
///   score = softcap * tanh(score / softcap) + bias_slopes[h] * bias[b,h,i,j], where given
///   out = softmax(score) . v
///
/// A row that sees no key is (0, -inf). Throws Error for a length, a page or a slot that the
/// tensors do not hold.
void attention(const AttentionArgs& args, const Context& context);

// Each wrapper's members make the first Segment and the AttentionArgs, and mean what they do there.
// `segments` are further ones. An `lse` that is left unset is not computed.

/// Attention in the latent space, over a paged cache.
struct MlaDecodeArgs {
  TensorView q_latent{};  ///< [T, H, C]
  TensorView q_rope{};    ///< [T, H, R]
  LatentCache cache{};
  TensorView block_table{};
  TensorView seq_lens{};
  std::optional<TensorView> cu_seqlens_q{};
  float scale = std::numeric_limits<float>::quiet_NaN();
  bool causal = true;
  bool round_probabilities = false;
  bool batch_invariant = false;
  TensorView out{};  ///< Result [T, H, C]
  TensorView lse{};
  std::optional<TensorView> visible{};
  bool integer_products = false;
  std::optional<TensorView> sink{};
  std::optional<std::int64_t> window{};
  std::span<const Segment> segments{};
  std::optional<TensorView> first_visible{};
  std::optional<TensorView> hide{};
  std::optional<TensorView> q_scale{};
  std::optional<TensorView> max_logits{};
  std::optional<float> softcap{};
  std::optional<TensorView> bias{};
  std::optional<TensorView> bias_slopes{};
};

/// Attention in the latent space, over each token's own slots.
struct SparseMlaArgs {
  TensorView q_latent{};  ///< [T, H, C]
  TensorView q_rope{};    ///< [T, H, R]
  LatentCache cache{};
  TensorView indices{};
  std::optional<TensorView> counts{};
  std::optional<TensorView> sink{};
  float scale = std::numeric_limits<float>::quiet_NaN();
  bool round_probabilities = false;
  bool batch_invariant = false;
  TensorView out{};  ///< Result [T, H, C]
  TensorView lse{};
  std::optional<TensorView> max_logits{};
  bool integer_products = false;
  std::span<const Segment> segments{};
  std::optional<TensorView> visible{};
  std::optional<TensorView> first_visible{};
  std::optional<TensorView> hide{};  ///< [T or 1, 1, k]
  std::optional<std::int64_t> window{};
  std::optional<TensorView> q_scale{};
  std::optional<float> softcap{};
  std::optional<TensorView> bias{};  ///< [T or 1, H or 1, 1, k]
  std::optional<TensorView> bias_slopes{};
};

/// Attention over paged keys and values that groups of heads share.
struct PagedAttentionArgs {
  TensorView q{};        ///< [T, H, Dk]
  TensorView k_cache{};  ///< [pages, page_size, Hkv, Dk]
  TensorView v_cache{};  ///< [pages, page_size, Hkv, Dv]
  TensorView block_table{};
  TensorView seq_lens{};
  std::optional<TensorView> cu_seqlens_q{};
  std::optional<TensorView> q_rope{};
  std::optional<TensorView> rope_cache{};  ///< [pages, page_size, Hkv or 1, R]
  bool nz = false;
  float scale = std::numeric_limits<float>::quiet_NaN();
  bool causal = true;
  bool round_probabilities = false;
  bool batch_invariant = false;
  TensorView out{};  ///< Result [T, H, Dv]
  TensorView lse{};
  std::optional<TensorView> visible{};
  std::optional<TensorView> sink{};
  std::optional<std::int64_t> window{};
  std::optional<TensorView> first_visible{};
  std::optional<TensorView> hide{};
  std::optional<TensorView> k_scale{};
  std::optional<TensorView> v_scale{};
  std::optional<LatentCache> key_cache{};    ///< In place of `k_cache` and `rope_cache`
  std::optional<LatentCache> value_cache{};  ///< In place of `v_cache`
  std::span<const Segment> segments{};
  std::optional<TensorView> q_scale{};
  bool integer_products = false;
  std::optional<TensorView> max_logits{};
  std::optional<float> softcap{};
  std::optional<TensorView> bias{};
  std::optional<TensorView> bias_slopes{};
};

/// Attention within each sequence of a batch, over packed or padded keys and values.
struct VarlenAttentionArgs {
  TensorView q{};  ///< [T, H, Dk]
  TensorView k{};  ///< [Tk, Hkv, Dk] with `cu_seqlens_k`, or [B, Hkv, S, Dk] with `k_lens`
  TensorView v{};  ///< Like `k`, with Dv channels
  TensorView cu_seqlens_q{};
  std::optional<TensorView> cu_seqlens_k{};
  std::optional<TensorView> k_lens{};
  std::optional<TensorView> k_starts{};
  std::optional<TensorView> q_rope{};
  std::optional<TensorView> k_rope{};
  float scale = std::numeric_limits<float>::quiet_NaN();
  bool causal = true;
  bool round_probabilities = false;
  bool batch_invariant = false;
  TensorView out{};  ///< Result [T, H, Dv]
  TensorView lse{};
  std::optional<TensorView> visible{};
  std::optional<TensorView> sink{};
  std::optional<std::int64_t> window{};
  std::optional<TensorView> first_visible{};
  std::optional<TensorView> hide{};
  std::optional<TensorView> k_scale{};
  std::optional<TensorView> v_scale{};
  std::optional<LatentCache> key_cache{};    ///< In place of `k` and `k_rope`
  std::optional<LatentCache> value_cache{};  ///< In place of `v`
  std::span<const Segment> segments{};
  std::optional<TensorView> q_scale{};
  bool integer_products = false;
  std::optional<TensorView> max_logits{};
  std::optional<float> softcap{};
  std::optional<TensorView> bias{};
  std::optional<TensorView> bias_slopes{};
};

void mla_decode(const MlaDecodeArgs& args, const Context& context);
void sparse_mla(const SparseMlaArgs& args, const Context& context);
void paged_attention(const PagedAttentionArgs& args, const Context& context);
void varlen_attention(const VarlenAttentionArgs& args, const Context& context);

[[nodiscard]] std::size_t workspace_size(const AttentionArgs& args, const Context& context = {});
[[nodiscard]] std::size_t workspace_size(const MlaDecodeArgs& args, const Context& context = {});
[[nodiscard]] std::size_t workspace_size(const SparseMlaArgs& args, const Context& context = {});
[[nodiscard]] std::size_t workspace_size(const PagedAttentionArgs& args,
                                         const Context& context = {});
[[nodiscard]] std::size_t workspace_size(const VarlenAttentionArgs& args,
                                         const Context& context = {});

}  // namespace latenta
