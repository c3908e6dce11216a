// A layer's step and its attend stage as operators. layer/operands.py writes their arguments.
#include "format/cache.hpp"
#include "layer_fields.hpp"

namespace latenta::bindings {
namespace {

enum Part : std::uint8_t {
  kQDown,
  kQUp,
  kKvDown,
  kKvUp,
  kOut,
  kIndexQ,
  kIndexK,
  kIndexHeadWeights,  // Projections
  kQNorm,
  kKvNorm,
  kIndexNorm,  // Weight and bias
  kFp8Uk,
  kFp8Uv,  // Weight and scale
  kGate,
  kSinks,
  kRopeNorm,
  kHeadScaling,  // Slope and bias
  kIndexInputNorm,
  kIndexHeadScaling,
  kPoolGates,
  kPoolBias,
};

/// What both operators take.
struct LayerCall : RoledWeights {
  [[nodiscard]] RmsNorm norm(Part part, float eps) const {
    const Projection both = projection(part);
    return {both.weight, both.bias, eps};
  }

  [[nodiscard]] Layer layer() const {
    Layer layer{.weights = {.attention = {.heads = heads, .kv_up = projection(kKvUp)},
                            .scale = scale,
                            .top_k = top_k},
                .cache = cache.cache(),
                .options = options};
    if (keys.latent) layer.key_cache = keys.cache();
    layer.key_state = key_state;
    layer.weights.window = window;
    if (has(kSinks)) layer.weights.sink = projection(kSinks).weight;
    if (has(kFp8Uk)) {
      const Projection uk = projection(kFp8Uk);
      const Projection uv = projection(kFp8Uv);
      layer.weights.fp8_heads = {uk.weight, uk.scale.value_or(TensorView{}), uv.weight,
                                 uv.scale.value_or(TensorView{})};
    }
    return layer;
  }

  /// Without lengths it is a decode step, which a GPU may replay with any that the table holds.
  [[nodiscard]] std::vector<Route> routes(const LayerShape& shape, Index page_size) const {
    if (lengths && new_tokens) return plan(shape, *lengths, *new_tokens, step.causal);
    const TensorView& seq_lens = step.seq_lens;
    const bool readable = seq_lens.device == Device::kCpu && seq_lens.rank == 1 &&
                          (seq_lens.dtype == DType::kInt32 || seq_lens.dtype == DType::kInt64);
    Index longest = readable ? 0 : step.block_table.shape[1] * page_size;
    for (Index b = 0; readable && b < seq_lens.shape[0]; ++b)
      longest = std::max(longest, index_at(seq_lens, b));
    return plan_decode(shape, seq_lens.shape[0], step.slots.shape[0], longest);
  }

  Index heads = 0;
  float scale = 0;
  std::optional<Index> top_k;
  LayerOptions options;
  CacheOperands cache;
  CacheOperands keys;
  Step step;
  std::optional<Index> window;
  Optional key_state;
  Lengths lengths;
  Lengths new_tokens;
};

/// After an operator's own fields. What a dense decode step leaves out comes last.
template <typename Call>
void add_layer(Operator<Call>& op, bool writes_caches) {
  op.FIELD(weights)
      .FIELD(roles)
      .FIELD(heads)
      .FIELD(scale)
      .IN(options, context_chunk)
      .IN(step, block_table)
      .IN(step, seq_lens)
      .IN(step, cu_seqlens_q)
      .IN(step, slots)
      .IN(step, causal);
  add_cache(op.with_defaults(), "cache_", &LayerCall::cache, writes_caches ? 'b' : '\0');
  op.FIELD(lengths).FIELD(new_tokens).FIELD(top_k).IN(step, selection, 'h');
  add_cache(op, "key_", &LayerCall::keys, writes_caches ? 'e' : '\0');
  op.IN(step, key_block_table).IN(step, key_slots);
  [&]<typename Options>(Options* /*unused*/) {
#define LATENTA_APPEND(Type, name)                   \
  if constexpr (requires(Options own) { own.name; }) \
    op.field(#name, [](auto& call) -> auto& { return static_cast<Options&>(call.options).name; });
    LATENTA_ATTENTION_OPTIONS(LATENTA_APPEND)
#undef LATENTA_APPEND
  }(static_cast<LayerOptions*>(nullptr));
  op.FIELD(window);
}

struct RunCall : LayerCall {
  void add_other_weights(LayerWeights& all) const {
    MlaWeights& own = all.attention;
    own.q_up = projection(kQUp);
    own.kv_down = projection(kKvDown);
    own.kv_norm = norm(kKvNorm, kv_eps);
    own.pairing = pairing_named("mla_layer", pairing);
    own.latent_scale = latent_scale;
    all.out = projection(kOut);
    if (has(kQDown)) own.q_down = projection(kQDown);
    if (has(kQNorm)) own.q_norm = norm(kQNorm, q_eps);
    const auto scaling = [&](Part part) -> std::optional<HeadScaling> {
      if (!has(part)) return std::nullopt;
      return HeadScaling{projection(part).weight, projection(part).bias.value_or(TensorView{})};
    };
    const std::array<float, 2> eps = more_eps.value_or(std::array<float, 2>{});
    if (has(kGate)) all.gate = projection(kGate);
    if (has(kRopeNorm)) all.rope_norm = norm(kRopeNorm, eps[0]);
    all.head_scaling = scaling(kHeadScaling);
    all.gated_queries = gated_queries;
    all.shares_latents = shares_latents;
    if (!has(kIndexQ)) return;
    const RmsNorm k_norm = norm(kIndexNorm, index_eps);
    all.indexer = {.q = projection(kIndexQ),
                   .k = projection(kIndexK),
                   .k_norm = {k_norm.weight, k_norm.bias.value_or(TensorView{}), k_norm.eps},
                   .head_weights = projection(kIndexHeadWeights),
                   .pairing = pairing_named("mla_layer", index_pairing),
                   .turns_last = index_turns_last,
                   .head_scaling = scaling(kIndexHeadScaling)};
    if (has(kIndexInputNorm)) {
      const Projection both = projection(kIndexInputNorm);
      all.indexer->input_norm = {both.weight, both.bias.value_or(TensorView{}), eps[1]};
    }
    if (has(kPoolGates))
      all.indexer->pooling = {projection(kPoolGates), projection(kPoolBias).weight};
  }

  TensorView hidden;
  TensorView out;
  float latent_scale = 1;
  float q_eps = 0;
  float kv_eps = 0;
  float index_eps = 0;
  std::string_view pairing;
  std::string_view index_pairing;
  Numbers more_eps;  ///< Of the rope key's norm, and of the norm before an indexer
  bool gated_queries = false;
  bool shares_latents = false;
  bool index_turns_last = false;
};

void define_run(nb::module_& module) {
  using Call = RunCall;
  Operator<Call> op("mla_layer");
  op.FIELD(hidden)
      .RESULT(out, 'a')
      .IN(step, cos_sin)
      .IN(step, positions)
      .IN(step, query_scale)
      .FIELD(latent_scale)
      .FIELD(q_eps)
      .FIELD(kv_eps)
      .FIELD(index_eps)
      .FIELD(pairing)
      .FIELD(index_pairing);
  add_layer(op, true);
  op.RESULT(key_state, 'i')
      .IN(step, state_table)
      .FIELD(more_eps)
      .FIELD(gated_queries)
      .FIELD(shares_latents)
      .FIELD(index_turns_last);
  op.define(module, [](Call& call, const Context& context) {
    Layer layer = call.layer();
    call.add_other_weights(layer.weights);
    const std::vector<Route> routes = call.routes(shape_of(layer), layer.cache.latent.shape[1]);
    call.step.plan = routes;
    run({layer, call.step, call.hidden, call.out}, context);
  });
}

void define_attend(nb::module_& module) {
  struct Call : LayerCall {
    Queries queries;
    TensorView out;
  };
  Operator<Call> op("mla_attend");
  op.IN(queries, q)
      .IN(queries, q_rope)
      .IN(queries, absorbed)
      .IN(queries, index_q)
      .IN(queries, index_weights)
      .RESULT(out, 'a');
  add_layer(op, false);
  op.define(module, [](Call& call, const Context& context) {
    const Layer layer = call.layer();
    const Index both =
        layer.weights.attention.kv_up.weight.shape[0] / std::max<Index>(call.heads, 1);
    const LayerShape shape{shape_of(layer.cache).latent_dim, both - call.out.shape[2],
                           call.out.shape[2], call.top_k};
    const std::vector<Route> routes = call.routes(shape, layer.cache.latent.shape[1]);
    call.step.plan = routes;
    attend({layer, call.step, call.queries, call.out}, context);
  });
}

}  // namespace

void define_layer(nb::module_& module) {
  define_run(module);
  define_attend(module);
  module.def("plan", [](const std::array<Index, 3>& widths, std::optional<Index> top_k,
                        const std::vector<Index>& lengths, const std::vector<Index>& new_tokens,
                        bool causal) {
    std::vector<std::array<Index, 6>> routes;
    for (const Route& x :
         plan({widths[0], widths[1], widths[2], top_k}, lengths, new_tokens, causal)) {
      routes.push_back({static_cast<Index>(x.path), x.first_sequence, x.sequences, x.first_token,
                        x.tokens, x.longest});
    }
    return routes;
  });
}

}  // namespace latenta::bindings
