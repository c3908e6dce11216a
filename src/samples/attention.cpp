// Each sample has two sequences. The first is long enough to be split, and the second fills a tile.
#include <algorithm>
#include <cmath>
#include <tuple>

#include "core/attention_options.hpp"
#include "samples/samples.hpp"

namespace latenta {
namespace {

struct SampledBatch {
  /// `group` heads of the real call share a key. Without offsets, heads alone fill the tile.
  SampledBatch(Sample& s, const std::optional<TensorView>& real_offsets, Index real_group)
      : group(real_offsets              ? 3
              : s.note(real_group > 16) ? s.extent().rows
                                        : 16),
        tokens(real_offsets ? s.extent().rows / group + 3 : 2),
        longest(s.extent().keys),
        second(real_offsets ? std::min(longest, tokens + 70) : 21),
        columns(ceil_div(longest, kSamplePage)),
        pages(columns + 1),
        offsets(s.list(real_offsets, {0, 1, tokens})) {}

  /// The sequences share their pages, in different orders.
  TensorView table(Sample& s, DType dtype) const {
    return s.indices(dtype, {2, columns},
                     [&](Index i) { return i < columns ? columns - i : i - columns; });
  }

  TensorView lengths(Sample& s, DType dtype) const { return s.list(dtype, {longest, second}); }

  template <typename Args>
  void limit(const Args& real, Args& args, Sample& s) const {
    args.visible = s.indices(real.visible, {tokens}, [&](Index t) { return t % 2 ? 19 : longest; });
    args.first_visible = s.indices(real.first_visible, {tokens}, [](Index t) { return 2 + t % 5; });
  }

  /// Fills in the options and the results.
  template <typename Args>
  void finish(const Args& real, Args& args, Sample& s, Index heads, Index depth, Index width,
              DType dtype) const {
    const AttentionOptions given = options_of(real);
    AttentionOptions options;
    options.scale = 4 / std::sqrt(static_cast<float>(depth));
    options.causal = s.note(given.causal);
    options.round_probabilities = s.note(given.round_probabilities);
    options.batch_invariant = s.note(given.batch_invariant);
    // A GPU multiplies floats either way.
    options.integer_products = s.note(given.integer_products && real.out.device == Device::kCpu);
    options.max_logits = s.result(given.max_logits, {tokens, heads});
    options.sink = s.values(given.sink, {heads}, 2);
    if (s.has(given.window)) options.window = longest - 3;
    options.hide = s.indices(given.hide, {2, tokens, longest}, [](Index i) { return i % 7 == 3; });
    options.q_scale = s.scales(given.q_scale, {tokens, heads}, -6);
    copy_options(options, args);
    if constexpr (requires { args.visible; }) limit(real, args, s);
    args.out = s.result(real.out.dtype, {tokens, heads, width});
    args.lse = s.result(DType::kFloat32, {tokens, heads});
    if (options.round_probabilities) s.allow(2 * error_bound(dtype));
    if (options.integer_products) s.allow(0.04);
  }

  Index group;
  Index tokens;
  Index longest;
  Index second;
  Index columns;
  Index pages;
  std::optional<TensorView> offsets;
};

template <typename Args>
void fill_latent(const Args& real, Args& args, Sample& s, const SampledBatch& batch) {
  const SampleExtent& extent = s.extent();
  const auto [cache, width, rope] =
      sample_cache(real.cache, s, batch.pages, extent.width, extent.depth - extent.width, false);
  args.cache = cache;
  args.q_latent = s.values(real.q_latent.dtype, {batch.tokens, batch.group, width});
  args.q_rope = s.values(real.q_rope.dtype, {batch.tokens, batch.group, rope});
  batch.finish(real, args, s, batch.group, std::max<Index>(width + rope, 1), width,
               real.q_rope.dtype);
}

constexpr Index kSampleKeyHeads = 2;

Index group_of(const TensorView& q, Index kv_heads) {
  return q.shape[1] / std::max<Index>(kv_heads, 1);
}

/// Fills in the queries, the options and the results. Returns the keys, the values and the rope
/// keys, which `make(heads, width)` lays out. `rope_heads` is 0 if the real call has none of those.
template <typename Args, typename Make>
std::tuple<TensorView, TensorView, Sample::Optional> fill_heads(const Args& real, Args& args,
                                                                Sample& s,
                                                                const SampledBatch& batch,
                                                                Index rope_heads,
                                                                const Make& make) {
  const Index heads = kSampleKeyHeads * batch.group;
  const Index depth = s.extent().depth;
  const Index rope = real.q_rope ? 32 : 0;
  args.q = s.values(real.q.dtype, {batch.tokens, heads, depth - rope});
  args.q_rope = s.values(real.q_rope, {batch.tokens, heads, rope});
  batch.finish(real, args, s, heads, depth, s.extent().width, real.q.dtype);
  return {make(kSampleKeyHeads, depth - rope), make(kSampleKeyHeads, s.extent().width),
          real.q_rope ? Sample::Optional(make(s.note(rope_heads > 1) ? kSampleKeyHeads : 1, rope))
                      : std::nullopt};
}

}  // namespace

MlaDecodeArgs sample_of(const MlaDecodeArgs& real, Sample& s) {
  const SampledBatch batch(s, real.cu_seqlens_q, real.q_latent.shape[1]);
  MlaDecodeArgs args{.block_table = batch.table(s, real.block_table.dtype),
                     .seq_lens = batch.lengths(s, real.seq_lens.dtype),
                     .cu_seqlens_q = batch.offsets};
  fill_latent(real, args, s, batch);
  return args;
}

SparseMlaArgs sample_of(const SparseMlaArgs& real, Sample& s) {
  const SampledBatch batch(s, std::nullopt, real.q_latent.shape[1]);
  const auto slot = [&](Index i) {
    const bool none = i % 11 == 4 || (!real.counts && i >= batch.longest + batch.second);
    return none ? -1 : i * 7 % (batch.pages * kSamplePage);
  };
  SparseMlaArgs args{.indices = s.indices(real.indices.dtype, {2, batch.longest}, slot),
                     .counts = s.list(real.counts, {batch.longest, batch.second})};
  fill_latent(real, args, s, batch);
  return args;
}

VarlenAttentionArgs sample_of(const VarlenAttentionArgs& real, Sample& s) {
  const SampledBatch batch(s, real.cu_seqlens_q, 0);
  const Index packed = batch.longest + batch.second;
  VarlenAttentionArgs args{.cu_seqlens_q = batch.offsets.value_or(TensorView{}),
                           .cu_seqlens_k = s.list(real.cu_seqlens_k, {0, batch.longest, packed}),
                           .k_lens = s.list(real.k_lens, {batch.longest, batch.second}),
                           .k_starts = s.list(real.k_starts, {3, 1})};
  const auto keys = [&](Index heads, Index width) {
    return args.k_lens ? s.values(real.q.dtype, {2, heads, batch.longest + 3, width})
                       : s.values(real.q.dtype, {packed, heads, width});
  };
  std::tie(args.k, args.v, args.k_rope) =
      fill_heads(real, args, s, batch, real.k_rope ? real.k_rope->shape[1] : 0, keys);
  return args;
}

PagedAttentionArgs sample_of(const PagedAttentionArgs& real, Sample& s) {
  const SampledBatch batch(s, real.cu_seqlens_q, group_of(real.q, real.k_cache.shape[2]));
  PagedAttentionArgs args{.block_table = batch.table(s, real.block_table.dtype),
                          .seq_lens = batch.lengths(s, real.seq_lens.dtype),
                          .cu_seqlens_q = batch.offsets,
                          .nz = s.note(real.nz && real.k_cache.shape[1] > 1)};
  const auto pages = [&](Index heads, Index width) {
    return s.values(real.q.dtype, {batch.pages, heads, kSamplePage, width}).transpose(1, 2);
  };
  std::tie(args.k_cache, args.v_cache, args.rope_cache) =
      fill_heads(real, args, s, batch, real.rope_cache ? real.rope_cache->shape[2] : 0, pages);
  return args;
}

IndexScoresArgs sample_of(const IndexScoresArgs& real, Sample& s) {
  // These are more heads and keys than any kernel takes at a time.
  constexpr Index kHeads = 70;
  constexpr Index kWidth = 128;
  constexpr Index kPages = 9;
  constexpr Index kKeys = kPages * kSamplePage - 3;
  const Index tokens = real.cu_seqlens_q ? 3 : 2;
  const SampledCache keys = sample_cache(real.key_cache, s, kPages, kWidth, 0, false);
  return {.q = s.values(real.q.dtype, {tokens, kHeads, keys.latent_dim}),
          .head_weights = s.values(real.head_weights.dtype, {tokens, kHeads}),
          .key_cache = keys.cache,
          .block_table = s.indices(real.block_table.dtype, {2, kPages},
                                   [](Index i) { return i * 4 % kPages; }),
          .seq_lens = s.list(real.seq_lens.dtype, {kKeys, 30}),
          .cu_seqlens_q = s.list(real.cu_seqlens_q, {0, 1, tokens}),
          .causal = s.note(real.causal),
          .out = s.result(DType::kFloat32, {tokens, kKeys + 2}),
          .visible = s.indices(real.visible, {tokens}, [](Index t) { return t == 0 ? 135 : 27; }),
          .first_visible = s.indices(real.first_visible, {tokens}, [](Index t) { return t + 2; })};
}

}  // namespace latenta
