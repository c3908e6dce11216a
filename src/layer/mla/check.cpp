#include "layer/mla/check.hpp"

#include <algorithm>

#include "layer/mla/stages.hpp"
#include "ops/checks/pages.hpp"
#include "ops/compress.hpp"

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
  check.count("top_k", weights.top_k.value_or(1), 1);
  check.that(!layer.options.integer_products || cache_.has_integer_latent(),
             "integer_products needs an int8 cache, got ", name_of(cache_.latent().storage));
  check.exactly(DType::kFloat32, {"sink", weights.sink}, {{"H", heads}});
  check.that(weights.window.value_or(1) >= 1 && !(weights.window && weights.top_k),
             "window must be at least 1, in a layer without top_k, got ",
             weights.window.value_or(1));
  const Index rate = stages::pooling_rate(weights);
  check.that(rate == 1 ||
                 (rate > 1 && weights.top_k >= rate && (weights.top_k.value_or(0) + 1) % rate == 0),
             "top_k must be one less than a multiple of the ", rate, " tokens of an index key");
  if (layer.key_cache) {
    const Cache keys = check.cache(*layer.key_cache, LATENTA_CACHE_NAMES("key_cache"));
    check.that(keys.rope_dim == 0 && keys.format.dtype == cache_.format.dtype,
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
  check_.indices({"state_table", step.state_table}, {sequences, {"columns"}});
  check_.indices({"cu_seqlens_q", step.cu_seqlens_q}, {{"B+1", step.seq_lens.shape[0] + 1}});
}

void LayerCheck::selection(const Step& step) const {
  if (!stages::has_sparse_route(step)) return;
  const Index tokens = step.slots.shape[0];
  if (!layer_.weights.top_k || !step.selection)
    check_.refuse("a plan with a sparse route needs a layer with top_k, and a step's selection");
  const Index top_k = *layer_.weights.top_k;
  check_.exactly(DType::kInt64, {"selection", step.selection}, {{"T", tokens}, {"top_k", top_k}});
  const auto& strides = step.selection->strides;
  check_.that((tokens <= 1 || strides[0] == top_k) && (top_k == 1 || strides[1] == 1),
              "selection must be dense");
}

void LayerCheck::routes(const Step& step) const {
  const Index tokens = step.slots.shape[0];
  Range covered;  // It counts the sequences and the tokens so far.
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

void LayerCheck::hidden(const TensorView& hidden, const Step& step) const {
  const LayerWeights& weights = layer_.weights;
  check_.activations({"hidden", hidden}, {{"T"}, {"D"}}, cache_);
  check_.that(weights.indexer.has_value() == layer_.key_cache.has_value(),
              "key_cache must be given exactly when the layer has an indexer");
  if (weights.indexer) indexer(*weights.indexer);
  variations();
  this->step(step, hidden.shape[0]);
  routes(step);
  angles(step, !stages::is_fused(weights) && weights.attention.pairing != Pairing::kNone);
}

void LayerCheck::variations() const {
  const LayerWeights& weights = layer_.weights;
  const MlaWeights& own = weights.attention;
  head_scaling(weights.head_scaling, own.heads);
  const LayerShape shape = shape_of(layer_);
  if (weights.gate) {
    const Index rows = weights.gate->weight.shape[0];
    check_.that(
        !weights.gated_queries && (rows == own.heads || rows == own.heads * shape.value_dim),
        "gate must have H or H * V rows, in a layer without gated queries, got ", rows);
  }
  if (stages::is_fused(weights)) return;
  check_.that(
      own.q_down.has_value() == own.q_norm.has_value() && (own.q_down || !weights.gated_queries),
      "q_down and q_norm must come together, and with gated queries");
  check_.that(
      own.q_up.weight.shape[0] % own.heads == 0 && std::min(shape.nope_dim, shape.value_dim) >= 0,
      "q_up must have as many rows for each head as the cache and kv_up imply, got ",
      own.q_up.weight.shape[0]);
  check_.that(!own.kv_norm.bias && !(own.q_norm && own.q_norm->bias) &&
                  !(weights.rope_norm && weights.rope_norm->bias),
              "norms must have no bias beside gated_queries, rope_norm or shares_latents");
  check_.finite("latent_scale", own.latent_scale);
}

void LayerCheck::head_scaling(const std::optional<HeadScaling>& scaling, Index heads) const {
  if (!scaling) return;
  check_.values({"head_scaling.slope", scaling->slope}, {{"heads", heads}});
  check_.values({"head_scaling.bias", scaling->bias}, {{"heads", heads}});
}

void LayerCheck::angles(const Step& step, bool rotates) const {
  const Dim tokens{"T", step.slots.shape[0]};
  check_.exactly(DType::kFloat32, {"query_scale", step.query_scale}, {tokens});
  const bool reads_table = rotates || layer_.weights.indexer;
  if (!reads_table || cache_.rope_dim == 0) return;
  check_.that(!rotates || (step.cos_sin && step.positions && cache_.rope_dim % 2 == 0),
              "cos_sin and positions must be given, and R be even, in a layer that rotates");
  check_.values({"cos_sin", step.cos_sin}, {{"P"}, {"R", cache_.rope_dim}});
  check_.indices({"positions", step.positions}, {tokens});
}

void LayerCheck::positions(const Step& step, HostIndices& host) const {
  const TensorView slots = host(step.slots);
  check_.slots(slots, layer_.cache);
  if (!step.cos_sin || !step.positions || cache_.rope_dim == 0) return;
  if (layer_.weights.attention.pairing == Pairing::kNone && !layer_.weights.indexer) return;
  const TensorView rows = host(*step.positions);
  for (Index t = 0; t < slots.shape[0]; ++t) {
    const Index row = index_at(rows, t);
    check_.that(index_at(slots, t) < 0 || (row >= 0 && row < step.cos_sin->shape[0]), "positions[",
                t, "] must be a row of cos_sin, in [0, ", step.cos_sin->shape[0], "), got ", row);
  }
}

void LayerCheck::indexer(const IndexerWeights& weights) const {
  check_.that(layer_.weights.top_k && (layer_.weights.attention.q_down || weights.input_norm),
              "indexer must come with top_k and q_down, which feeds it, or else an input_norm");
  head_scaling(weights.head_scaling, weights.head_weights.weight.shape[0]);
  if (const auto& norm = weights.input_norm) {
    const Dim hidden{"D", weights.k.weight.shape[1]};
    check_.values({"indexer.input_norm.weight", norm->weight}, {hidden});
    check_.values({"indexer.input_norm.bias", norm->bias}, {hidden});
  }
  const Dim width{"W", weights.k.weight.shape[0]};
  check_.values({"indexer.k_norm.weight", weights.k_norm.weight}, {width});
  check_.values({"indexer.k_norm.bias", weights.k_norm.bias}, {width});
  index_width(weights, weights.k.weight.shape[0]);
}

void LayerCheck::index_width(const IndexerWeights& weights, Index width) const {
  check_.that(weights.pairing != Pairing::kNone, "indexer.pairing must be one that rotates");
  const Index cached = layer_.key_cache ? shape_of(*layer_.key_cache).latent_dim : 0;
  check_.that(layer_.key_cache && cached == width && cached >= cache_.rope_dim,
              "key_cache must be as wide as the indexer's keys, ", width,
              ", and those at least R=", cache_.rope_dim, ", got ", cached);
}

void LayerCheck::projected(const Projected& projected, const Queries& out, const Step& step) const {
  const LayerWeights& weights = layer_.weights;
  const Dim tokens{"T", step.slots.shape[0]};
  const Dim heads{"H", weights.attention.heads};
  const Dim rope{"R", cache_.rope_dim};
  check_.that(projected.q.has_value() == projected.q_rope.has_value() &&
                  projected.latent.has_value() == projected.rope.has_value(),
              "projected.q must come with q_rope, and projected.latent with rope");
  angles(step, (projected.q || projected.latent) && weights.attention.pairing != Pairing::kNone);
  if (projected.q) {
    query_heads(out, step.slots.shape[0]);
    head_scaling(weights.head_scaling, weights.attention.heads);
    const Dim nope = out.absorbed ? Dim{"N"} : Dim{"N", out.q.shape[2]};
    check_.values({"projected.q", projected.q}, {tokens, heads, nope}, {"q", out.q});
    check_.values({"projected.q_rope", projected.q_rope}, {tokens, heads, rope}, {"q", out.q});
  }
  if (const Named latent{"projected.latent", projected.latent}; projected.latent) {
    check_.activations(latent, {tokens, {"C", cache_.latent_dim}}, cache_);
    check_.values({"projected.rope", projected.rope}, {tokens, rope}, latent);
  }

  const bool pools = projected.index_k && stages::pooling_rate(weights) > 1;
  check_.that(projected.index_gates.has_value() == pools,
              "projected.index_gates must be given exactly with index_k of an indexer that pools");
  check_.that(projected.index_q.has_value() == out.index_q.has_value(),
              "index_q must be given exactly when projected.index_q is");
  if (!projected.index_q && !projected.index_k) return;
  if (!weights.indexer || !layer_.key_cache)
    check_.refuse("projected.index_q and index_k need a layer with an indexer and a key_cache");
  const Dim width{"W", shape_of(*layer_.key_cache).latent_dim};
  index_width(*weights.indexer, shape_of(*layer_.key_cache).latent_dim);
  if (projected.index_k)
    check_.activations({"projected.index_k", projected.index_k}, {tokens, width}, cache_);
  if (!projected.index_q) return;
  const Named like{"projected.index_q", projected.index_q};
  check_.activations(like, {tokens, {"I"}, width}, cache_);
  const Dim index_heads{"I", projected.index_q->shape[1]};
  check_.values({"index_q", out.index_q}, {tokens, index_heads, width}, like);
  head_scaling(weights.indexer->head_scaling, projected.index_q->shape[1]);
}

void LayerCheck::query_heads(const Queries& queries, Index tokens) const {
  const Named like{"q", queries.q};
  const Dim heads{"H", layer_.weights.attention.heads};
  const Dim width = queries.absorbed ? Dim{"C", cache_.latent_dim} : Dim{"N"};
  check_.activations(like, {{"T", tokens}, heads, width}, cache_);
  check_.values({"q_rope", queries.q_rope}, {{"T", tokens}, heads, {"R", cache_.rope_dim}}, like);
}

void LayerCheck::gates(const Queries& queries, Index width) const {
  const auto& gates = queries.gates;
  check_.that(gates.has_value() == (width > 0),
              "gates must be given exactly when the layer has some");
  if (!gates) return;
  check_.values({"gates", gates},
                {{"T", queries.q.shape[0]}, {"H", queries.q.shape[1]}, {"1 or V"}});
  check_.that(gates->shape[2] == width && (gates->shape[1] <= 1 || gates->strides[1] == width),
              "gates must have dense rows of ", width, " for each head, got ", gates->shape[2]);
}

void LayerCheck::queries(const Queries& queries, const Step& step) const {
  const Named like{"q", queries.q};
  const Dim tokens{"T", step.slots.shape[0]};
  query_heads(queries, step.slots.shape[0]);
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
  const Dim key_width{"W", shape_of(*layer_.key_cache).latent_dim};
  check_.values({"index_q", queries.index_q}, {tokens, {"I"}, key_width}, like);
  check_.that(queries.index_q->shape[1] >= 1, "index_q must have at least one head, got none");
  check_.values({"index_weights", queries.index_weights},
                {tokens, {"I", queries.index_q->shape[1]}});
}

void LayerCheck::values(Named values, const Queries& queries) const {
  const MlaWeights& weights = layer_.weights.attention;
  const Index both = weights.kv_up.weight.shape[0] / weights.heads;
  const Dim width = queries.absorbed ? Dim{"V"} : Dim{"V", both - queries.q.shape[2]};
  check_.values(values, {{"T", queries.q.shape[0]}, {"H", weights.heads}, width}, {"q", queries.q});
  check_.that(queries.gates || !(layer_.weights.gate || layer_.weights.gated_queries),
              "gates must be given, as the layer has some");
  if (!queries.gates) return;
  const Dim each{"1 or V", queries.gates->shape[2] == 1 ? 1 : values.view->shape[2]};
  check_.values({"gates", queries.gates}, {{"T", queries.q.shape[0]}, {"H", weights.heads}, each});
}

void LayerCheck::pages(const Step& step, HostIndices& host) const {
  plan_fits_lengths(check_pages(check_, host, step, {"slots", step.slots}, layer_.cache.latent));
}

void LayerCheck::index_pages(const Step& step, HostIndices& host, bool is_written) const {
  if (!layer_.key_cache) return;
  if (const Index rate = stages::pooling_rate(layer_.weights); rate > 1) {
    using Args = CompressArgs;
    const Args read = host.fetch(stages::pooling_of(layer_, step), &Args::seq_lens,
                                 &Args::cu_seqlens_q, &Args::state_table, &Args::block_table);
    for (Index b = 0; b < read.seq_lens.shape[0]; ++b) {
      check_rows(check_, {"key_block_table", read.block_table},
                 {read.block_table, read.cache.latent, false}, b,
                 {0, index_at(read.seq_lens, b) / rate});
    }
    if (!step.causal || !is_written) return;
    check_lengths(check_, read.seq_lens, read.cu_seqlens_q, step.slots.shape[0]);
    return check_compression(check_, read, "key_block_table", "its place");
  }
  check_.slots(host(step.key_slots.value_or(step.slots)), *layer_.key_cache);
  Step keys = step;
  keys.block_table = step.key_block_table.value_or(step.block_table);
  check_pages(check_, host, keys, {"slots", step.slots}, layer_.key_cache->latent);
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
