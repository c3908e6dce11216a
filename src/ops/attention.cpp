// Segments may differ in format. Unless they are one list, each goes through the kernel that reads
// it, and their float32 states are merged with the sink.
#include "latenta/attention.hpp"

#include <vector>

#include "format/key_set.hpp"
#include "latenta/merge_states.hpp"
#include "ops/checks/attention.hpp"
#include "ops/pipeline.hpp"

namespace latenta {
namespace {

void attend_and_merge(Pipeline& pipeline, const AttentionArgs& args) {
  const auto& shape = args.out.shape;
  const auto new_lse = [&] { return pipeline.take(DType::kFloat32, {shape[0], shape[1]}); };
  std::vector<TensorView> outs;
  std::vector<TensorView> lses;
  AttentionCall call{args};
  call.sink.reset();
  for (const Segment& segment : args.segments) {
    call.segments = {&segment, 1};
    call.out = outs.emplace_back(pipeline.take(DType::kFloat32, {shape[0], shape[1], shape[2]}));
    call.lse = lses.emplace_back(new_lse());
    pipeline.launch(&KernelTable::attention, call);
    call.raises_max_logits = true;
  }
  pipeline.call(merge_states, {outs, lses, args.out, args.lse.value_or(lses[0]), args.sink});
}

void attention_as(const AttentionNames& names, const AttentionArgs& args, const Context& context) {
  const Check check = check_attention(names, args);
  check_attention_memory(check, names, args, context);
  if (context.check_only) return;
  if (is_one_list(args)) return launch(check, &KernelTable::attention, {args}, context);
  Pipeline::run(
      check, context, [&](Pipeline& pipeline) { attend_and_merge(pipeline, args); }, [] {});
}

std::size_t workspace_size_as(const AttentionNames& names, const AttentionArgs& args,
                              const Context& context) {
  const Check check = check_attention(names, args);
  if (is_one_list(args)) return scratch_size(check, &KernelTable::attention, {args}, context);
  return Pipeline::size_of(check, context,
                           [&](Pipeline& pipeline) { attend_and_merge(pipeline, args); });
}

/// Returns an unset view as absent.
std::optional<TensorView> if_set(const TensorView& view) {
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

  void run(const Context& context) const { attention_as(names_, args_, context); }

  [[nodiscard]] std::size_t workspace_size(const Context& context) const {
    return workspace_size_as(names_, args_, context);
  }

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

}  // namespace

void attention(const AttentionArgs& args, const Context& context) {
  attention_as({}, args, context);
}

void mla_decode(const MlaDecodeArgs& args, const Context& context) { Wrapped(args).run(context); }

void sparse_mla(const SparseMlaArgs& args, const Context& context) { Wrapped(args).run(context); }

void paged_attention(const PagedAttentionArgs& args, const Context& context) {
  Wrapped(args).run(context);
}

void varlen_attention(const VarlenAttentionArgs& args, const Context& context) {
  Wrapped(args).run(context);
}

std::size_t workspace_size(const AttentionArgs& args, const Context& context) {
  return workspace_size_as({}, args, context);
}

std::size_t workspace_size(const MlaDecodeArgs& args, const Context& context) {
  return Wrapped(args).workspace_size(context);
}

std::size_t workspace_size(const SparseMlaArgs& args, const Context& context) {
  return Wrapped(args).workspace_size(context);
}

std::size_t workspace_size(const PagedAttentionArgs& args, const Context& context) {
  return Wrapped(args).workspace_size(context);
}

std::size_t workspace_size(const VarlenAttentionArgs& args, const Context& context) {
  return Wrapped(args).workspace_size(context);
}

}  // namespace latenta
