#include "layer/check.hpp"

#include <algorithm>

#include "layer/stages.hpp"
#include "ops/host_indices.hpp"
#include "ops/pages.hpp"

namespace latenta {

LayerCheck::LayerCheck(const Check& check, const Layer& layer)
    : check_(check), layer_(layer), cache_(check.cache(layer.cache)) {
  const LayerWeights& weights = layer.weights;
  const Index heads = weights.attention.heads;
  const TensorView& kv_up = weights.attention.kv_up.weight;
  check.that(heads >= 1 && kv_up.rank == 2 && kv_up.shape[0] % heads == 0,
             "kv_up must be a matrix with as many rows for each of at least one head, got ",
             kv_up.shape[0], " rows for ", heads, " heads");
  check.finite("scale", weights.scale);
  check.that(layer.options.context_chunk >= 1, "context_chunk must be at least 1, got ",
             layer.options.context_chunk);
  check.that(weights.top_k.value_or(1) >= 1, "top_k must be at least 1, got ",
             weights.top_k.value_or(1));
  check.that(!layer.options.integer_products || layer.cache.latent.dtype == DType::kInt8,
             "integer_products needs an int8 cache, got ", name_of(layer.cache.latent.dtype));
  if (layer.key_cache) {
    const CacheShape keys = check.cache(*layer.key_cache);
    check.that(keys.rope_dim == 0 && layer.key_cache->rope.dtype == layer.cache.rope.dtype,
               "key_cache must have the dtype of cache, and no rope channels");
  }
}

void LayerCheck::step(const Step& step, Index tokens) const {
  check_.indices({"slots", step.slots}, {{"T", tokens}});
  check_.indices({"key_slots", step.key_slots}, {{"T", tokens}});
  check_.indices({"seq_lens", step.seq_lens}, {{"B"}});
  const Dim sequences{"B", step.seq_lens.shape[0]};
  check_.indices({"block_table", step.block_table}, {sequences, {"pages per sequence"}});
  check_.indices({"key_block_table", step.key_block_table}, {sequences, {"pages per sequence"}});
  check_.indices({"cu_seqlens_q", step.cu_seqlens_q}, {{"B+1", step.seq_lens.shape[0] + 1}});
  routes(step, tokens);
  if (!stages::has_sparse_route(step)) return;
  if (!layer_.weights.top_k || !step.selection)
    check_.refuse("a plan with a sparse route needs a layer with top_k, and a step's selection");
  const Index top_k = *layer_.weights.top_k;
  check_.exactly(DType::kInt64, {"selection", step.selection}, {{"T", tokens}, {"top_k", top_k}});
  const auto& strides = step.selection->strides;
  check_.that((tokens <= 1 || strides[0] == top_k) && (top_k == 1 || strides[1] == 1),
              "selection must be dense");
}

void LayerCheck::routes(const Step& step, Index tokens) const {
  Range covered;  // Sequences and tokens so far
  for (const Route& route : step.plan) {
    const bool lone = route.sequences == 1 && route.longest >= (step.causal ? route.tokens : 1);
    check_.that(route.first_sequence >= covered.begin && route.first_token == covered.end &&
                    std::min({route.sequences, route.tokens, route.longest}) >= 0 &&
                    (route.path != Path::kContinued || lone) &&
                    (route.path != Path::kFresh || step.causal),
                "plan must be one that plan or plan_decode made for this step");
    covered = {route.first_sequence + route.sequences, route.first_token + route.tokens};
  }
  check_.that(covered.begin <= step.seq_lens.shape[0] && covered.end == tokens, "plan must be for ",
              tokens, " tokens of ", step.seq_lens.shape[0], " sequences, got one for ",
              covered.end, " of ", covered.begin);
}

void LayerCheck::hidden(const TensorView& hidden) const {
  const LayerWeights& weights = layer_.weights;
  check_.values({"hidden", hidden}, {{"T"}, {"D"}}, {"the cache", layer_.cache.rope});
  check_.that(weights.indexer.has_value() == layer_.key_cache.has_value(),
              "key_cache must be given exactly when the layer has an indexer");
  if (weights.indexer) indexer(*weights.indexer);
}

void LayerCheck::indexer(const IndexerWeights& weights) const {
  check_.that(layer_.weights.top_k && layer_.weights.attention.q_down,
              "indexer must come with top_k and q_down, which feeds it");
  check_.that(weights.pairing != Pairing::kNone, "indexer.pairing must be one that rotates");
  const Dim width{"W", weights.k.weight.shape[0]};
  check_.values({"indexer.k_norm.weight", weights.k_norm.weight}, {width});
  check_.values({"indexer.k_norm.bias", weights.k_norm.bias}, {width});
  const Index cached = layer_.key_cache ? layer_.key_cache->latent.shape[2] : 0;
  check_.that(cached == width.size && cached >= cache_.rope_dim,
              "key_cache must be as wide as the indexer's keys, ", weights.k.weight.shape[0],
              ", and those at least R=", cache_.rope_dim, ", got ", cached);
}

void LayerCheck::queries(const Queries& queries, const Step& step) const {
  const Named like{"the cache", layer_.cache.rope};
  const Dim tokens{"T", step.slots.shape[0]};
  const Dim heads{"H", layer_.weights.attention.heads};
  const Dim width = queries.absorbed ? Dim{"C", cache_.latent_dim} : Dim{"N"};
  check_.values({"q", queries.q}, {tokens, heads, width}, like);
  check_.values({"q_rope", queries.q_rope}, {tokens, heads, {"R", cache_.rope_dim}}, like);
  check_.that(!queries.absorbed || std::ranges::all_of(step.plan,
                                                       [](const Route& route) {
                                                         return route.path == Path::kAbsorbed ||
                                                                route.path == Path::kSparse;
                                                       }),
              "queries must not be absorbed, as the plan expands keys");
  check_.that(queries.index_q.has_value() == queries.index_weights.has_value(),
              "index_q and index_weights must come together");
  if (!queries.index_q) {
    check_.that(!layer_.weights.indexer || !stages::has_sparse_route(step),
                "index_q must be given, as the layer has an indexer and the plan a sparse route");
    return;
  }
  if (!layer_.key_cache) check_.refuse("index_q must come with a key_cache");
  const Dim key_width{"W", layer_.key_cache->latent.shape[2]};
  check_.values({"index_q", queries.index_q}, {tokens, {"I"}, key_width}, like);
  check_.that(queries.index_q->shape[1] >= 1, "index_q must have at least one head, got none");
  check_.values({"index_weights", queries.index_weights},
                {tokens, {"I", queries.index_q->shape[1]}});
}

void LayerCheck::values(Named values, const Queries& queries) const {
  const MlaWeights& weights = layer_.weights.attention;
  const Index both = weights.kv_up.weight.shape[0] / weights.heads;
  const Dim width = queries.absorbed ? Dim{"V"} : Dim{"V", both - queries.q.shape[2]};
  check_.values(values, {{"T", queries.q.shape[0]}, {"H", weights.heads}, width},
                {"the cache", layer_.cache.rope});
}

void LayerCheck::pages(const Step& step, const Context& context) const {
  HostIndices host(check_, context);
  if (!host.readable()) return;
  const Named tokens{"slots", step.slots};
  plan_fits_lengths(check_pages(check_, host, step, tokens, layer_.cache));
  if (!layer_.key_cache) return;
  check_.slots(host(step.key_slots.value_or(step.slots)), *layer_.key_cache);
  Step keys = step;
  keys.block_table = step.key_block_table.value_or(step.block_table);
  check_pages(check_, host, keys, tokens, *layer_.key_cache);
}

void LayerCheck::plan_fits_lengths(const Step& step) const {
  for (const Route& route : step.plan) {
    const Index end = route.first_sequence + route.sequences;
    bool fits = index_at(step.cu_seqlens_q, route.first_sequence) == route.first_token &&
                index_at(step.cu_seqlens_q, end) == route.first_token + route.tokens;
    for (Index b = route.first_sequence; b < end; ++b) {
      const Index length = index_at(step.seq_lens, b);
      fits &= route.path == Path::kContinued ? length == route.longest : length <= route.longest;
      fits &= route.path != Path::kFresh || length == tokens_of(step.cu_seqlens_q, b).size();
    }
    check_.that(fits, "plan must be for these seq_lens and cu_seqlens_q, but sequences ",
                route.first_sequence, " to ", end - 1, " differ from it");
  }
}

}  // namespace latenta
