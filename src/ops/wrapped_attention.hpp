// The arguments of the four attention operators, as those of `attention`.
#pragma once

#include <vector>

#include "latenta/attention.hpp"
#include "ops/checks/attention.hpp"

namespace latenta {

/// Returns an unset view as absent.
inline std::optional<TensorView> if_set(const TensorView& view) {
  return view.rank == 0 && view.data == nullptr ? std::nullopt : std::optional(view);
}

/// A wrapper's arguments as the one struct.
class Wrapped {
 public:
  explicit Wrapped(const MlaDecodeArgs& args) : names_{"mla_decode", true, "q_latent"} {
    own_.cache = args.cache;
    own_.block_table = args.block_table;
    own_.seq_lens = args.seq_lens;
    own_.cu_seqlens_q = args.cu_seqlens_q;
    own_.causal = args.causal;
    take_options(args, args.q_latent);
  }

  explicit Wrapped(const SparseMlaArgs& args) : names_{"sparse_mla", true, "q_latent"} {
    own_.cache = args.cache;
    own_.indices = args.indices;
    own_.counts = args.counts;
    take_options(args, args.q_latent);
  }

  explicit Wrapped(const PagedAttentionArgs& args)
      : names_{"paged_attention", true, "q", "k_cache", "v_cache", "rope_cache"} {
    own_.block_table = args.block_table;
    own_.seq_lens = args.seq_lens;
    own_.k_rope = args.rope_cache;
    own_.nz = args.nz;
    take_heads(args, args.k_cache, args.v_cache);
  }

  explicit Wrapped(const VarlenAttentionArgs& args) : names_{"varlen_attention", true} {
    own_.cu_seqlens_k = args.cu_seqlens_k;
    own_.k_lens = args.k_lens;
    own_.k_starts = args.k_starts;
    own_.k_rope = args.k_rope;
    take_heads(args, args.k, args.v);
  }

  Wrapped(const Wrapped&) = delete;
  Wrapped& operator=(const Wrapped&) = delete;

  [[nodiscard]] const AttentionNames& names() const { return names_; }
  [[nodiscard]] const AttentionArgs& args() const { return args_; }

 private:
  template <typename Args>
  void take_heads(const Args& args, const TensorView& k, const TensorView& v) {
    names_.cache = LATENTA_CACHE_NAMES("key_cache");
    if (args.key_cache) own_.cache = *args.key_cache;
    own_.value_cache = args.value_cache;
    own_.k = args.key_cache ? if_set(k) : k;
    own_.v = args.value_cache ? if_set(v) : v;
    own_.k_scale = args.k_scale;
    own_.v_scale = args.v_scale;
    own_.cu_seqlens_q = args.cu_seqlens_q;
    own_.causal = args.causal;
    take_options(args, args.q);
  }

  template <typename Args>
  void take_options(const Args& args, const TensorView& q) {
    own_.window = args.window;
    own_.visible = args.visible;
    own_.first_visible = args.first_visible;
    own_.hide = args.hide;
    own_.bias = args.bias;
    own_.bias_slopes = args.bias_slopes;
    args_ = {.q = q,
             .q_rope = args.q_rope,
             .q_scale = args.q_scale,
             .segments = {&own_, 1},
             .scale = args.scale,
             .sink = args.sink,
             .round_probabilities = args.round_probabilities,
             .integer_products = args.integer_products,
             .batch_invariant = args.batch_invariant,
             .out = args.out,
             .lse = if_set(args.lse),
             .max_logits = args.max_logits,
             .softcap = args.softcap};
    if (args.segments.empty()) return;
    all_.reserve(1 + args.segments.size());
    all_.push_back(own_);
    all_.insert(all_.end(), args.segments.begin(), args.segments.end());
    args_.segments = all_;
  }

  AttentionNames names_;
  Segment own_;
  std::vector<Segment> all_;  ///< Used only with further segments
  AttentionArgs args_;
};

}  // namespace latenta
