// The fields of each operator, in the order in which they were released. New ones go last.
#include "fields.hpp"

namespace latenta::bindings {
namespace {

/// The four optional members that follow the bias, for each projection in turn; or none at all.
using Scales = std::optional<std::vector<Optional>>;

void complete(std::string_view op, Projection& projection, const Scales& scales,
              std::size_t place) {
  notice_packing(op, projection);
  if (!scales) return;
  projection.scale = scales->at(4 * place);
  projection.input_scale = scales->at(4 * place + 1);
  projection.input_offset = scales->at(4 * place + 2);
  projection.int_bias = scales->at(4 * place + 3);
}

/// An operator's public struct, whose cache comes as several arguments.
template <typename Args>
struct WithCache : Args {
  [[nodiscard]] LatentCache given_cache() const {
    return CacheOperands{cache_latent, cache_rope, cache_scale, static_scale, entry}.cache();
  }

  TensorView cache_latent;
  Optional cache_rope;
  Optional cache_scale;
  Optional static_scale;
  Entry entry;
};

/// Each further segment is nine tensors, and numbers: causal, window, and an entry after its
/// length. ops/segments.py writes them.
template <typename Args>
struct WithSegments : WithCache<Args> {
  [[nodiscard]] std::vector<Segment> given_segments() const {
    std::vector<Segment> list;
    if (!segment_tensors || !segment_numbers) return list;
    std::size_t read = 0;
    const auto number = [&] { return segment_numbers->at(read++); };
    for (std::size_t i = 0; i < segment_tensors->size() / 9; ++i) {
      const auto tensor = [&](std::size_t j) { return segment_tensors->at(9 * i + j); };
      const bool is_causal = number() != 0;
      const Index newest = number();
      std::vector<std::int32_t> own;
      for (Index left = number(); left > 0; --left)
        own.push_back(static_cast<std::int32_t>(number()));
      const CacheOperands operands{tensor(0), tensor(1), tensor(2), tensor(3), own};
      list.push_back({operands.cache(), tensor(4), tensor(5), tensor(6), tensor(7), tensor(8),
                      is_causal, newest == 0 ? std::nullopt : std::optional(newest)});
    }
    return list;
  }

  std::optional<std::vector<Optional>> segment_tensors;
  Lengths segment_numbers;
};

#define NESTED(name, member) field(name, [](Call& call) -> auto& { return call.member; })
#define CACHE_SCALES(alias) \
  with_defaults().RESULT(cache_scale, alias).FIELD(static_scale).FIELD(entry)

template <typename Args>
auto on_cache(void (*op)(const Args&, const Context&), LatentCache Args::* cache = &Args::cache) {
  return [=](WithCache<Args>& call, const Context& context) {
    call.*cache = call.given_cache();
    op(call, context);
  };
}

template <typename Args>
auto on_segments(void (*op)(const Args&, const Context&)) {
  return [=](WithSegments<Args>& call, const Context& context) {
    const std::vector<Segment> segments = call.given_segments();
    call.cache = call.given_cache();
    call.segments = segments;
    op(call, context);
  };
}

void define_cache(nb::module_& module) {
  {
    using Call = WithCache<WriteCacheArgs>;
    Operator<Call>("write_cache")
        .FIELD(latent)
        .FIELD(rope)
        .RESULT(cache_latent, 'a')
        .RESULT(cache_rope, 'b')
        .FIELD(slots)
        .CACHE_SCALES('c')
        .define(module, on_cache(write_cache));
  }
  {
    using Call = WithCache<ReadCacheArgs>;
    Operator<Call>("read_cache")
        .FIELD(cache_latent)
        .FIELD(cache_rope)
        .FIELD(slots)
        .RESULT(latent, 'a')
        .RESULT(rope, 'b')
        .CACHE_SCALES(0)
        .define(module, on_cache(read_cache));
  }
  using Call = SlotsOfArgs;
  Operator<Call>("slots_of")
      .FIELD(positions)
      .FIELD(block_table)
      .FIELD(page_size)
      .FIELD(cu_seqlens)
      .RESULT(out, 'a')
      .define(module, slots_of);
}

void define_preprocess(nb::module_& module) {
  struct Call : WithCache<MlaPreprocessArgs> {
    Optional q_down;
    Optional q_down_bias;
    Optional q_norm;
    Optional q_norm_bias;
    float q_eps = 0;
    std::string_view pairing;
    Scales weight_scales;
  };
  Operator<Call>("mla_preprocess")
      .FIELD(hidden)
      .NESTED("heads", weights.heads)
      .FIELD(q_down)
      .FIELD(q_down_bias)
      .FIELD(q_norm)
      .FIELD(q_norm_bias)
      .FIELD(q_eps)
      .NESTED("q_up", weights.q_up.weight)
      .NESTED("q_up_bias", weights.q_up.bias)
      .NESTED("kv_down", weights.kv_down.weight)
      .NESTED("kv_down_bias", weights.kv_down.bias)
      .NESTED("kv_norm", weights.kv_norm.weight)
      .NESTED("kv_norm_bias", weights.kv_norm.bias)
      .NESTED("kv_eps", weights.kv_norm.eps)
      .NESTED("kv_up", weights.kv_up.weight)
      .FIELD(pairing)
      .NESTED("latent_scale", weights.latent_scale)
      .FIELD(cos_sin)
      .FIELD(positions)
      .RESULT(cache_latent, 'a')
      .RESULT(cache_rope, 'b')
      .FIELD(slots)
      .FIELD(query_scale)
      .FIELD(absorb)
      .RESULT(q, 'c')
      .RESULT(q_rope, 'd')
      .RESULT(q_inner, 'e')
      .CACHE_SCALES('f')
      .FIELD(weight_scales)
      .FIELD(q_factors)
      .FIELD(per_channel)
      .FIELD(ascend_rounding)
      .define(module, [](Call& call, const Context& context) {
        MlaWeights& weights = call.weights;
        weights.pairing = pairing_named("mla_preprocess", call.pairing);
        if (call.q_norm) weights.q_norm = {*call.q_norm, call.q_norm_bias, call.q_eps};
        if (call.q_down)
          complete("mla_preprocess",
                   weights.q_down.emplace(Projection{*call.q_down, call.q_down_bias}),
                   call.weight_scales, 0);
        complete("mla_preprocess", weights.q_up, call.weight_scales, 1);
        complete("mla_preprocess", weights.kv_down, call.weight_scales, 2);
        complete("mla_preprocess", weights.kv_up, call.weight_scales, 3);
        on_cache(mla_preprocess)(call, context);
      });
}

void define_attention(nb::module_& module) {
  {
    using Call = WithSegments<MlaDecodeArgs>;
    Operator<Call>("mla_decode")
        .FIELD(q_latent)
        .FIELD(q_rope)
        .FIELD(cache_latent)
        .FIELD(cache_rope)
        .FIELD(block_table)
        .FIELD(seq_lens)
        .FIELD(cu_seqlens_q)
        .FIELD(scale)
        .FIELD(causal)
        .FIELD(round_probabilities)
        .FIELD(batch_invariant)
        .RESULT(out, 'a')
        .RESULT(lse, 'b')
        .CACHE_SCALES(0)
        .FIELD(visible)
        .FIELD(integer_products)
        .FIELD(segment_tensors)
        .FIELD(segment_numbers)
        .other_options()
        .define(module, on_segments(mla_decode));
  }
  {
    using Call = WithSegments<SparseMlaArgs>;
    Operator<Call>("sparse_mla")
        .FIELD(q_latent)
        .FIELD(q_rope)
        .FIELD(cache_latent)
        .FIELD(cache_rope)
        .FIELD(indices)
        .FIELD(counts)
        .FIELD(sink)
        .FIELD(scale)
        .FIELD(round_probabilities)
        .FIELD(batch_invariant)
        .RESULT(max_logits, 'c')
        .RESULT(out, 'a')
        .RESULT(lse, 'b')
        .CACHE_SCALES(0)
        .FIELD(segment_tensors)
        .FIELD(segment_numbers)
        .other_options()
        .define(module, on_segments(sparse_mla));
  }
  {
    using Call = VarlenAttentionArgs;
    Operator<Call>("varlen_attention")
        .FIELD(q)
        .FIELD(k)
        .FIELD(v)
        .FIELD(cu_seqlens_q)
        .FIELD(cu_seqlens_k)
        .FIELD(k_lens)
        .FIELD(k_starts)
        .FIELD(q_rope)
        .FIELD(k_rope)
        .FIELD(scale)
        .FIELD(causal)
        .FIELD(round_probabilities)
        .FIELD(batch_invariant)
        .RESULT(out, 'a')
        .RESULT(lse, 'b')
        .with_defaults()
        .other_options()
        .define(module, varlen_attention);
  }
  {
    using Call = PagedAttentionArgs;
    Operator<Call>("paged_attention")
        .FIELD(q)
        .FIELD(k_cache)
        .FIELD(v_cache)
        .FIELD(block_table)
        .FIELD(seq_lens)
        .FIELD(cu_seqlens_q)
        .FIELD(q_rope)
        .FIELD(rope_cache)
        .FIELD(nz)
        .FIELD(scale)
        .FIELD(causal)
        .FIELD(round_probabilities)
        .FIELD(batch_invariant)
        .RESULT(out, 'a')
        .RESULT(lse, 'b')
        .with_defaults()
        .other_options()
        .define(module, paged_attention);
  }
  struct Call : MergeStatesArgs {
    std::vector<TensorView> all_outs;
    std::vector<TensorView> all_lses;
  };
  Operator<Call>("merge_states")
      .field("outs", &Call::all_outs)
      .field("lses", &Call::all_lses)
      .RESULT(out, 'a')
      .RESULT(lse, 'b')
      .with_defaults()
      .other_options()
      .define(module, [](Call& call, const Context& context) {
        call.outs = call.all_outs;
        call.lses = call.all_lses;
        merge_states(call, context);
      });
}

void define_products(nb::module_& module) {
  {
    using Call = BmmTransposeArgs;
    Operator<Call>("bmm_transpose")
        .FIELD(a)
        .FIELD(b)
        .FIELD(bias)
        .RESULT(out, 'a')
        .define(module, bmm_transpose);
  }
  {
    using Call = BmmTransposeFp8Args;
    Operator<Call>("bmm_transpose_fp8")
        .FIELD(a)
        .FIELD(b)
        .FIELD(b_scale)
        .FIELD(group_size)
        .RESULT(out, 'a')
        .with_defaults()
        .FIELD(bias)
        .FIELD(round_to_bias)
        .define(module, bmm_transpose_fp8);
  }
  struct Call : ProjectArgs {
    Scales scales;
    std::optional<Index> first_row;
    bool transposed = false;
  };
  Operator<Call>("project")
      .FIELD(x)
      .NESTED("weight", projection.weight)
      .NESTED("bias", projection.bias)
      .FIELD(scales)
      .FIELD(first_row)
      .FIELD(transposed)
      .RESULT(out, 'a')
      .define(module, [](Call& call, const Context& context) {
        complete("project", call.projection, call.scales, 0);
        if (call.first_row) call.head_rows = {*call.first_row, call.transposed};
        project(call, context);
      });
}

void define_mrope(nb::module_& module) {
  struct Call : MropeArgs {
    bool adjacent = false;
    std::optional<Index> skipped;
    Optional q_weight;
    Optional k_weight;
    Numbers q_numbers;
    Numbers k_numbers;
    Optional k_cache;
    Optional slots;
    Optional v;
    Optional v_cache;
  };
  Operator<Call>("mrope")
      .RESULT(q, 'a')
      .RESULT(k, 'b')
      .FIELD(positions)
      .FIELD(cos_sin)
      .FIELD(sections)
      .FIELD(interleave_sections)
      .FIELD(adjacent)
      .with_defaults()
      .FIELD(axes)
      .FIELD(per_channel)
      .field("first_channel", &Call::skipped)
      .FIELD(inverse)
      .FIELD(q_weight)
      .FIELD(q_numbers)
      .FIELD(k_weight)
      .FIELD(k_numbers)
      .FIELD(norm_after)
      .RESULT(k_cache, 'c')
      .FIELD(slots)
      .FIELD(v)
      .RESULT(v_cache, 'd')
      .define(module, [](Call& call, const Context& context) {
        call.pairing = call.adjacent ? Pairing::kAdjacent : Pairing::kHalves;
        call.first_channel = call.skipped.value_or(0);
        call.q_norm = norm_of(call.q_weight, call.q_numbers);
        call.k_norm = norm_of(call.k_weight, call.k_numbers);
        if (call.k_cache || call.slots || call.v || call.v_cache) {
          if (!call.k_cache || !call.slots)
            throw Error(Error::Kind::kValue,
                        "mrope: k_cache and slots must both be given to cache");
          call.cache = {*call.k_cache, *call.slots, call.v, call.v_cache};
        }
        mrope(call, context);
      });
}

void define_indexer(nb::module_& module) {
  {
    using Call = WithCache<IndexScoresArgs>;
    Operator<Call>("index_scores")
        .FIELD(q)
        .FIELD(head_weights)
        .FIELD(cache_latent)
        .FIELD(cache_rope)
        .FIELD(block_table)
        .FIELD(seq_lens)
        .FIELD(cu_seqlens_q)
        .FIELD(causal)
        .RESULT(out, 'a')
        .CACHE_SCALES(0)
        .FIELD(visible)
        .FIELD(first_visible)
        .define(module, on_cache(index_scores, &IndexScoresArgs::key_cache));
  }
  using Call = TopkIndicesArgs;
  Operator<Call>("topk_indices")
      .FIELD(scores)
      .FIELD(lengths)
      .RESULT(out, 'a')
      .define(module, topk_indices);
}

}  // namespace

void define_operators(nb::module_& module) {
  define_cache(module);
  define_preprocess(module);
  define_attention(module);
  define_products(module);
  define_mrope(module);
  define_indexer(module);
}

}  // namespace latenta::bindings
