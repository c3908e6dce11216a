#include "layer/compressed/check.hpp"

#include "layer/compressed/stages.hpp"
#include "ops/checks/projection_check.hpp"

namespace latenta {
namespace {

/// Returns its outputs. A plain weight may have any value dtype.
#define LATENTA_MATRIX(rules, name, projection, outputs, inputs) \
  NamedProjection(LATENTA_PROJECTION_NAMES(name), &(projection)) \
      .check(rules, outputs, inputs, {name, (projection).weight})

Cache cache_without_rope(const Check& check, const LatentCache& given, const CacheNames& names,
                         const LatentCache& window) {
  const Cache cache = check.cache(given, names);
  check.that(cache.rope_dim == 0 && cache.format.dtype == window.rope.dtype, names.cache,
             " must have no rope part, and the dtype of caches.window, got R=", cache.rope_dim,
             " and ", name_of(cache.format.dtype));
  return cache;
}

}  // namespace

void check_output(const Check& check, const CompressedWeights& weights, Index width, Named like,
                  Named out, Index tokens) {
  const Index groups = weights.groups;
  check.that(groups >= 1 && weights.heads * width % groups == 0 &&
                 weights.out_down.weight.shape[0] % groups == 0,
             "groups must divide H * D and the rows of out_down, got ", groups);
  const Index inner = NamedProjection(LATENTA_PROJECTION_NAMES("out_down"), &weights.out_down)
                          .check(check, {"G*O"}, {"H*D/G", weights.heads * width / groups}, like);
  const Index hidden =
      LATENTA_MATRIX(check, "out_up", weights.out_up, Dim{"X"}, (Dim{"G*O", inner}));
  check.values(out, {{"T", tokens}, {"X", hidden}});
}

CompressedCheck::CompressedCheck(const Check& check, const CompressedLayer& layer,
                                 const CompressedStep& step, Index tokens)
    : check_(check),
      weights_(layer.weights),
      caches_(layer.caches),
      step_(step),
      window_(cache_without_rope(check, caches_.window, LATENTA_CACHE_NAMES("caches.window"),
                                 caches_.window)),
      tokens_(tokens),
      width_(window_.latent_dim) {
  weights();
  entries();
  this->step();
}

void CompressedCheck::weights() const {
  check_.count("heads", weights_.heads, 1);
  check_.count("window", weights_.window, 1);
  check_.count("rate", weights_.rate, 0);
  check_.count("top_k", weights_.top_k.value_or(1), 1);
  const Index hidden = weights_.kv.weight.shape[1];
  LATENTA_MATRIX(check_, "kv", weights_.kv, (Dim{"D", width_}), Dim{"X"});
  const Dim rank{"Q",
                 LATENTA_MATRIX(check_, "q_down", weights_.q_down, Dim{"Q"}, (Dim{"X", hidden}))};
  LATENTA_MATRIX(check_, "q_up", weights_.q_up, (Dim{"H*D", weights_.heads * width_}), rank);
  check_.values({"q_norm.weight", weights_.q_norm.weight}, {rank});
  check_.values({"kv_norm.weight", weights_.kv_norm.weight}, {{"D", width_}});
  check_.exactly(DType::kFloat32, {"sink", weights_.sink}, {{"H", weights_.heads}});
  check_.finite("scale", weights_.scale);
}

void CompressedCheck::entries() const {
  const bool has_rate = weights_.rate > 0;
  check_.that(has_rate || (!weights_.compressor && !weights_.top_k),
              "rate must be at least 1 with a compressor or top_k, got 0");
  check_.that(has_rate == caches_.entries.has_value(),
              "caches.entries must be given exactly when the layer has a rate");
  check_.that(weights_.indexer.has_value() == caches_.keys.has_value(),
              "caches.keys must be given exactly when the layer has an indexer");
  check_.that(weights_.indexer || !weights_.candidates, "candidates must come with an indexer");
  if (caches_.entries) {
    const Index width = cache_without_rope(check_, *caches_.entries,
                                           LATENTA_CACHE_NAMES("caches.entries"), caches_.window)
                            .latent_dim;
    check_.that(width == width_, "caches.entries must have rows of ", width_, ", got ", width);
  }
  for (const Named& state :
       {Named("caches.state", caches_.state), Named("caches.key_state", caches_.key_state)})
    check_.values(state, {{"pages"}, {"page_size"}, {"2nD"}});
  if (weights_.indexer) indexer(*weights_.indexer);
}

void CompressedCheck::indexer(const EntryIndexerWeights& weights) const {
  if (!weights_.top_k || !caches_.keys) check_.refuse("indexer must come with top_k");
  const Index width =
      cache_without_rope(check_, *caches_.keys, LATENTA_CACHE_NAMES("caches.keys"), caches_.window)
          .latent_dim;
  const Index heads = LATENTA_MATRIX(check_, "indexer.head_weights", weights.head_weights, Dim{"I"},
                                     (Dim{"X", weights_.kv.weight.shape[1]}));
  check_.that(heads >= 1, "indexer.head_weights must have at least one row, got none");
  LATENTA_MATRIX(check_, "indexer.q", weights.q, (Dim{"I*W", heads * width}),
                 (Dim{"Q", weights_.q_down.weight.shape[0]}));
  if (weights.k) {
    check_.that(!weights.compressor && weights_.compressor,
                "indexer.k must come with the layer's compressor, and without one of its own");
    LATENTA_MATRIX(check_, "indexer.k", *weights.k, (Dim{"W", width}), (Dim{"D", width_}));
  }
  if (const auto& candidates = weights_.candidates) {
    check_.count("candidates.block_size", candidates->block_size, 1);
    check_.count("candidates.blocks", candidates->blocks, 1);
    check_.that((candidates->blocks - 1) * candidates->block_size + 1 >= *weights_.top_k,
                "candidates must always hold top_k entries, got ", candidates->blocks,
                " blocks of ", candidates->block_size);
  }
}

void CompressedCheck::step() const {
  check_.indices({"seq_lens", step_.seq_lens}, {{"B"}});
  const Dim sequences{"B", step_.seq_lens.shape[0]};
  const Dim tokens{"T", tokens_};
  check_.indices({"cu_seqlens_q", step_.cu_seqlens_q}, {{"B+1", step_.seq_lens.shape[0] + 1}});
  check_.count("longest", step_.longest, 0);
  check_.indices({"window_table", step_.window_table}, {sequences, {"columns"}});
  check_.indices({"entry_table", step_.entry_table}, {sequences, {"pages per sequence"}});
  check_.that(weights_.rate == 0 || step_.entry_table, "entry_table must be given with a rate");
  check_.values({"cos_sin", step_.cos_sin}, {{"P"}, {"R"}});
  const Index narrowest =
      std::min(width_, caches_.keys ? shape_of(*caches_.keys).latent_dim : width_);
  check_.that(step_.cos_sin.shape[1] % 2 == 0 && step_.cos_sin.shape[1] <= narrowest,
              "cos_sin must have an even width of at most ", narrowest, ", got ",
              step_.cos_sin.shape[1]);
  check_.indices({"positions", step_.positions}, {tokens});
  check_.indices({"entry_positions", step_.entry_positions}, {tokens});
  check_.indices({"window_sizes", step_.window_sizes}, {tokens});
  if (!stages::must_choose(weights_, step_)) return;
  check_.that(weights_.indexer || step_.selection,
              "selection must be given, as the layer has top_k and no indexer");
  check_.exactly(DType::kInt32, {"selection", step_.selection},
                 {tokens, {"top_k", weights_.top_k}});
  if (!weights_.candidates) return;
  check_.that(step_.candidates.has_value(), "the step must have candidates, as the layer has");
  check_.exactly(DType::kInt32, {"candidates", step_.candidates},
                 {tokens, {"blocks", weights_.candidates->blocks}});
}

void CompressedCheck::hidden(const TensorView& hidden) const {
  check_.activations({"hidden", hidden}, {{"T"}, {"X", weights_.kv.weight.shape[1]}}, window_);
}

void CompressedCheck::queries(const CompressedQueries& queries) const {
  const Dim tokens{"T", tokens_};
  const auto has_dense_rows = [&](Named heads) {
    const TensorView& view = *heads.view;
    check_.that(view.shape[1] <= 1 || view.size() == 0 || view.strides[1] == view.shape[2],
                heads.name, " must have dense rows, got a stride of ", view.strides[1],
                " between heads");
  };
  check_.activations({"q", queries.q}, {tokens, {"H", weights_.heads}, {"D", width_}}, window_);
  has_dense_rows({"q", queries.q});
  const bool needed = weights_.indexer && stages::must_choose(weights_, step_);
  check_.that(queries.index_q.has_value() == needed && queries.index_weights.has_value() == needed,
              "index_q and index_weights must be given exactly when the layer's indexer has to "
              "choose, as longest / rate is above top_k");
  if (!weights_.indexer || !caches_.keys || !needed) return;
  const Dim heads{"I", weights_.indexer->head_weights.weight.shape[0]};
  check_.values({"index_q", queries.index_q},
                {tokens, heads, {"W", shape_of(*caches_.keys).latent_dim}}, {"q", queries.q});
  has_dense_rows({"index_q", queries.index_q});
  check_.values({"index_weights", queries.index_weights}, {tokens, heads});
}

void CompressedCheck::contents(std::initializer_list<Named> results,
                               std::initializer_list<Named> inputs, const Context& context) const {
  const auto rows_in = [](std::string_view name, const std::optional<LatentCache>& cache) {
    return cache ? Named(name, cache->latent) : Named(name, std::nullopt);
  };
  CachePool pool(
      check_,
      {Named("caches.window", caches_.window.latent), rows_in("caches.entries", caches_.entries),
       rows_in("caches.keys", caches_.keys), Named("caches.state", caches_.state),
       Named("caches.key_state", caches_.key_state)},
      "entry_table");
  const std::initializer_list<Named> choices{{"selection", step_.selection},
                                             {"candidates", step_.candidates}};
  const std::initializer_list<Named> given{
      {"seq_lens", step_.seq_lens},         {"cu_seqlens_q", step_.cu_seqlens_q},
      {"window_table", step_.window_table}, {"entry_table", step_.entry_table},
      {"state_table", step_.state_table},   {"cos_sin", step_.cos_sin},
      {"positions", step_.positions}};
  for (const auto& others : {inputs, given}) {
    pool.check_results(choices, others);
    pool.check_results(results, others);
  }
  check_.results(results, choices);

  HostIndices host(check_, context);
  if (!host.readable()) return;
  using Own = CompressedStep;
  const Own read = host.fetch(step_, &Own::seq_lens, &Own::cu_seqlens_q, &Own::window_table,
                              &Own::entry_table, &Own::state_table, &Own::positions,
                              &Own::entry_positions, &Own::window_sizes, &Own::selection);
  check_lengths(check_, read.seq_lens, read.cu_seqlens_q, tokens_);
  for (Index b = 0; b < read.seq_lens.shape[0]; ++b) {
    check_.that(index_at(read.seq_lens, b) <= read.longest, "seq_lens[", b, "] must be in [0, ",
                read.longest, "], as longest says, got ", index_at(read.seq_lens, b));
  }
  rows(read, pool);
  const auto compression = [&](const std::optional<CompressorWeights>& weights,
                               const std::optional<LatentCache>& cache,
                               const std::optional<TensorView>& state) {
    if (!weights || !cache) return;
    if (state) {  // A stage that does not compress has not had the table's shape checked.
      check_.indices({"state_table", step_.state_table},
                     {{"B", read.seq_lens.shape[0]}, {"columns"}});
    }
    check_compression(check_, stages::compression_of(*weights, weights_.rate, read, *cache, state),
                      "entry_table", "entry_positions", &pool);
  };
  compression(weights_.compressor, caches_.entries, caches_.state);
  if (weights_.indexer) compression(weights_.indexer->compressor, caches_.keys, caches_.key_state);
  pool.check_pages();
  if (!weights_.indexer && stages::must_choose(weights_, step_)) selection(read);
}

void CompressedCheck::rows(const CompressedStep& read, CachePool& pool) const {
  const Paging window(read.window_table, caches_.window.latent, true);
  for (Index b = 0; b < read.seq_lens.shape[0]; ++b) {
    const Index length = index_at(read.seq_lens, b);
    const Range tokens = tokens_of(read.cu_seqlens_q, b);
    Range seen{length, length};
    for (Index t = tokens.begin; t < tokens.end; ++t) {
      const Index place = length - (tokens.end - t);
      const Index size = read.window_sizes ? index_at(*read.window_sizes, t) : weights_.window;
      check_.that(size >= 1 && size <= weights_.window, "window_sizes[", t, "] must be in [1, ",
                  weights_.window, "], got ", size);
      seen.begin = std::min(seen.begin, std::max<Index>(place + 1 - size, 0));
      const Index row = read.positions ? index_at(*read.positions, t) : place;
      check_.that(row >= 0 && row < read.cos_sin.shape[0], "cos_sin must have row ", row,
                  ", which positions or seq_lens gives token ", t, ", got ", read.cos_sin.shape[0],
                  " rows");
    }
    check_.that(PlaceRules{.window = weights_.window, .window_room = window.room()}.fit(
                    length, tokens.size()),
                "window_table must have room for the ", tokens.size(), " new tokens of sequence ",
                b, " and their window, got ", window.columns, " pages of ", window.page_size);
    check_rows(check_, {"window_table", read.window_table}, window, b, seen,
               pool.pages_of(CachePool::kWindow));
    for (const auto* cache : {&caches_.entries, &caches_.keys}) {
      if (!*cache || !read.entry_table) continue;
      check_rows(check_, {"entry_table", read.entry_table},
                 {*read.entry_table, (*cache)->latent, false}, b, {0, length / weights_.rate},
                 pool.pages_of(CachePool::kEntries));
    }
  }
}

void CompressedCheck::selection(const CompressedStep& read) const {
  for (Index b = 0; read.selection && b < read.seq_lens.shape[0]; ++b) {
    const Range tokens = tokens_of(read.cu_seqlens_q, b);
    for (Index t = tokens.begin; t < tokens.end; ++t) {
      const Index entries = (index_at(read.seq_lens, b) - (tokens.end - 1 - t)) / weights_.rate;
      for (Index i = 0; i < read.selection->shape[1]; ++i) {
        const Index entry = index_at(*read.selection, t, i);
        check_.that(entry < entries, "selection[", t, ", ", i, "] must be below the token's ",
                    entries, " entries, got ", entry);
      }
    }
  }
}

}  // namespace latenta
