// Each sample has two sequences. The first is long enough to be split, and the second fills a tile.
#include <algorithm>
#include <cmath>
#include <limits>

#include "format/key_set.hpp"
#include "samples/samples.hpp"

namespace latenta {
namespace {

/// Whether the sample's cache keeps the widths of the real one.
bool keeps_widths(const Heads& heads) {
  return heads.cache && heads.cache->reader == Reader::kParts;
}

class SampledSegment {
 public:
  SampledSegment(const AttentionCall& call, Sample& s)
      : s_(s), real_(call, call.segments[0]), given_(real_.given) {
    s.note(real_.addressing);
    const SampleExtent::OfAttention& extent = s.extent().attention;
    const bool has_offsets = given_.cu_seqlens_q.has_value();
    // Without offsets, heads alone fill the tile.
    const Index real_group = call.q.shape[1] / std::max<Index>(real_.kv_heads(), 1);
    const Index group = has_offsets ? 3 : s.note(real_group > 16) ? extent.rows : 16;
    const bool is_latent = !s.has(real_.values);
    const bool keeps_heads = keeps_widths(real_.keys) ||
                             (real_.values && keeps_widths(*real_.values)) ||
                             (is_latent && real_.kv_heads() == 1);
    kv_heads_ = s.note(keeps_heads ? real_.kv_heads() : 2);
    heads = kv_heads_ * group;
    tokens = has_offsets ? extent.rows / group + 3 : 2;
    longest_ = extent.keys;
    second_ = has_offsets ? std::min(longest_, tokens + 70) : 21;
    rope_dim = !call.q_rope ? 0 : is_latent ? extent.depth - extent.width : 32;
    key_dim = is_latent ? extent.width : extent.depth - rope_dim;
    value_dim = extent.width;
    name_rows();
    add_masks();
    add_bias();
    add_keys();
    add_values();
  }

  Segment segment;
  Index tokens;
  Index heads;
  Index key_dim;
  Index rope_dim;
  Index value_dim;

 private:
  void name_rows() {
    const Index columns = ceil_div(longest_, kSamplePage);
    pages_ = columns + 1;
    segment.cu_seqlens_q = s_.list(given_.cu_seqlens_q, {0, 1, tokens});
    // The sequences share their pages, in different orders.
    segment.block_table = s_.indices(given_.block_table, {2, columns}, [&](Index i) {
      return i < columns ? columns - i : i - columns;
    });
    segment.indices = s_.indices(given_.indices, {2, longest_}, [&](Index i) {
      const bool none = i % 11 == 4 || (!given_.counts && i >= longest_ + second_);
      return none ? -1 : i * 7 % (pages_ * kSamplePage);
    });
    segment.seq_lens = s_.list(given_.seq_lens, {longest_, second_});
    segment.counts = s_.list(given_.counts, {longest_, second_});
    segment.cu_seqlens_k = s_.list(given_.cu_seqlens_k, {0, longest_, longest_ + second_});
    segment.k_lens = s_.list(given_.k_lens, {longest_, second_});
    segment.k_starts = s_.list(given_.k_starts, {3, 1});
    if (!given_.cu_seqlens_k && !given_.k_lens) return;
    places_ = longest_ + (given_.k_lens ? 3 : second_);
    if (s_.note(real_.has_cache())) places_ = round_up(places_, kSamplePage);
    pages_ = (given_.k_lens ? 2 : 1) * places_ / kSamplePage;
  }

  void add_masks() {
    segment.causal = s_.note(given_.causal);
    if (s_.has(given_.window)) segment.window = longest_ - 3;
    segment.visible =
        s_.indices(given_.visible, {tokens}, [&](Index t) { return t % 2 ? 19 : longest_; });
    segment.first_visible =
        s_.indices(given_.first_visible, {tokens}, [](Index t) { return 2 + t % 5; });
    segment.hide =
        s_.indices(given_.hide, {2, tokens, longest_}, [](Index i) { return i % 7 == 3; });
  }

  /// Some keys are hidden by an entry of -inf.
  void add_bias() {
    const Index own_heads = s_.note(given_.bias && given_.bias->shape[1] > 1) ? heads : 1;
    segment.bias = s_.values(given_.bias, {2, own_heads, tokens, longest_}, 1);
    segment.bias_slopes = s_.scales(given_.bias_slopes, {heads}, 0);
    if (!segment.bias || !s_.has_memory()) return;
    const DType dtype = segment.bias->dtype;
    for (Index i = 2; i < segment.bias->size(); i += 5) {
      std::byte* entry = segment.bias->at(0) + i * size_of(dtype);
      if (dtype == DType::kFloat32) {
        write(entry, -std::numeric_limits<float>::infinity());
      } else {
        write<std::uint16_t>(entry, dtype == DType::kFloat16 ? 0xFC00 : 0xFF80);
      }
    }
  }

  /// Lays out `make(shape)` with the axes of the segment's tensors.
  template <typename Make>
  TensorView by_head(Index count, Index width, const Make& make) const {
    if (given_.cu_seqlens_k) return make({places_, count, width});
    if (given_.k_lens) return make({2, count, places_, width});
    return make({pages_, count, kSamplePage, width}).transpose(1, 2);
  }

  Sample::Optional tensor(const Sample::Optional& like, Index count, Index width) const {
    if (!s_.has(like) || !like) return std::nullopt;
    return by_head(count, width,
                   [&](Sample::Sizes shape) { return s_.values(like->dtype, shape); });
  }

  Sample::Optional scales(const Heads& like, Index width) const {
    if (!s_.has(like.scale) || !like.scale) return std::nullopt;
    const Index groups = s_.note(like.scale->shape[3] > 1) ? std::max<Index>(width / 128, 2) : 1;
    return by_head(kv_heads_, groups, [&](Sample::Sizes shape) { return s_.scales(shape, -6); });
  }

  SampledCache cache(const LatentCache& like, const Heads& real, Index width, Index rope) const {
    SampledCache sampled = sample_cache(like, s_, pages_, kv_heads_ * width, rope, false);
    // Each head gets whole groups, so that either reader can read it.
    std::optional<TensorView>& scale = sampled.cache.scale;
    const Index groups = s_.note(real.scale && real.scale->shape[3] == 1) ? 1 : 2;
    if (scale && scale->shape[2] > 1 && kv_heads_ > 1)
      scale = s_.scales({pages_, kSamplePage, groups * kv_heads_}, -6);
    return sampled;
  }

  void add_keys() {
    const Index rope_heads = s_.note(real_.keys.rope.shape[2] > 1) ? kv_heads_ : 1;
    segment.nz = s_.note(given_.nz && real_.keys.page_size() > 1);
    segment.k = tensor(given_.k, kv_heads_, key_dim);
    if (segment.k) {
      segment.k_rope = tensor(given_.k_rope, rope_heads, rope_dim);
      segment.k_scale = scales(real_.keys, key_dim);
      if (!segment.k_rope) rope_dim = 0;
      return;
    }
    const SampledCache sampled = cache(given_.cache, real_.keys, key_dim, rope_heads * rope_dim);
    segment.cache = sampled.cache;
    key_dim = sampled.latent_dim / kv_heads_;
    rope_dim = sampled.rope_dim / rope_heads;
  }

  void add_values() {
    if (!real_.values) {
      value_dim = key_dim;
    } else if (s_.has(given_.value_cache) && given_.value_cache) {
      const SampledCache sampled = cache(*given_.value_cache, *real_.values, value_dim, 32);
      segment.value_cache = sampled.cache;
      value_dim = sampled.latent_dim / kv_heads_;
    } else {
      segment.v = tensor(given_.v, kv_heads_, value_dim);
      segment.v_scale = scales(*real_.values, value_dim);
    }
  }

  Sample& s_;
  KeySet real_;
  const Segment& given_;
  Index kv_heads_;
  Index longest_;
  Index second_;
  Index pages_ = 0;
  Index places_ = 0;  ///< Of all packed keys, or of each sequence's padded keys
};

}  // namespace

SampledAttention sample_of(const AttentionCall& real, Sample& s) {
  const SampledSegment keys(real, s);
  const Index tokens = keys.tokens;
  const Index heads = keys.heads;
  SampledAttention args;
  args.all_segments = {keys.segment};
  args.segments = args.all_segments;
  args.q = s.values(real.q.dtype, {tokens, heads, keys.key_dim});
  args.q_rope = s.values(real.q_rope, {tokens, heads, keys.rope_dim});
  args.q_scale = s.scales(real.q_scale, {tokens, heads}, -6);
  args.scale = 4 / std::sqrt(static_cast<float>(std::max<Index>(keys.key_dim + keys.rope_dim, 1)));
  if (s.has(real.softcap)) args.softcap = 1.5F;
  args.sink = s.values(real.sink, {heads}, 2);
  args.round_probabilities = s.note(real.round_probabilities);
  // A GPU multiplies floats either way.
  args.integer_products = s.note(real.integer_products && real.out.device == Device::kCpu);
  args.batch_invariant = s.note(real.batch_invariant);
  args.out = s.result(real.out.dtype, {tokens, heads, keys.value_dim});
  args.lse = s.result(real.lse, {tokens, heads});
  args.raises_max_logits = s.note(real.raises_max_logits && real.max_logits);
  args.max_logits = args.raises_max_logits
                        ? s.changed(s.values(DType::kFloat32, {tokens, heads}, 3))
                        : s.result(real.max_logits, {tokens, heads});
  if (args.round_probabilities) s.allow(2 * error_bound(rope_queries(real).dtype));
  if (args.integer_products) s.allow(0.04);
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
