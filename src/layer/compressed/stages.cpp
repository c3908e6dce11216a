#include "layer/compressed/stages.hpp"

#include <array>

#include "latenta/attention.hpp"
#include "layer/common/rows.hpp"
#include "layer/common/selection.hpp"

namespace latenta::stages {

CompressArgs compression_of(const CompressorWeights& weights, Index rate,
                            const CompressedStep& step, const LatentCache& cache,
                            const std::optional<TensorView>& state) {
  return {.rate = rate,
          .overlap = weights.overlap,
          .position_bias = weights.position_bias,
          .norm = weights.norm,
          .cos_sin = step.cos_sin,
          .positions = step.entry_positions,
          .seq_lens = step.seq_lens,
          .cu_seqlens_q = step.cu_seqlens_q,
          .state = state,
          .state_table = step.state_table,
          .cache = cache,
          .block_table = step.entry_table.value_or(TensorView{})};
}

CompressedStages::CompressedStages(Pipeline& pipeline, const CompressedLayer& layer,
                                   const CompressedStep& step, const TensorView& input)
    : pipeline_(pipeline),
      layer_(layer),
      weights_(layer.weights),
      caches_(layer.caches),
      step_(step),
      window_(step.window_table, caches_.window.latent, true),
      places_(find_places(pipeline, input.shape[0],
                          {.seq_lens = step.seq_lens,
                           .offsets = step.cu_seqlens_q,
                           .rules = {.rate = weights_.rate,
                                     .window = weights_.window,
                                     .window_room = window_.room(),
                                     .longest = step.longest},
                           .window_sizes = step.window_sizes,
                           .angles = step.entry_positions})),
      positions_(step.positions.value_or(LATENTA_MEMBER(places_.of_tokens, place))),
      dtype_(input.dtype),
      width_(weights_.kv.weight.shape[0]) {}

void CompressedStages::write_caches(const TensorView& hidden) const {
  const Pipeline::Scope scope(pipeline_);
  const TensorView& places = places_.of_tokens;
  const Index tokens = hidden.shape[0];
  const TensorView kv = pipeline_.take(dtype_, {tokens, width_});
  project_rows(pipeline_, hidden, weights_.kv, kv);
  pipeline_.call(mrope, turning(as_one_head(kv), weights_.kv_norm, step_.cos_sin, positions_));
  const TensorView slots =
      slots_at(pipeline_, places, LATENTA_MEMBER(places, place), step_.window_table, window_);
  pipeline_.call(write_cache, {kv, kv.narrow(1, 0, 0), caches_.window, slots});

  const auto& indexer = weights_.indexer;
  const TensorView& unturned = kv;
  if (weights_.compressor && caches_.entries) {
    compress_into(*weights_.compressor, hidden, *caches_.entries, caches_.state,
                  indexer && indexer->k ? std::optional(unturned) : std::nullopt);
  }
  if (!indexer || !caches_.keys) return;
  if (indexer->compressor)
    compress_into(*indexer->compressor, hidden, *caches_.keys, caches_.key_state, std::nullopt);
  if (indexer->k) {
    const TensorView keys = pipeline_.take(DType::kFloat32, {tokens, indexer->k->weight.shape[0]});
    project_rows(pipeline_, unturned, *indexer->k, keys);
    cache_entries(pipeline_, places, keys,
                  compression_of({.norm = indexer->k_norm}, 1, step_, *caches_.keys, std::nullopt));
  }
}

void CompressedStages::compress_into(const CompressorWeights& weights, const TensorView& hidden,
                                     const LatentCache& cache,
                                     const std::optional<TensorView>& state,
                                     const std::optional<TensorView>& unturned) const {
  const Pipeline::Scope scope(pipeline_);
  // In the state's dtype, so that it does not matter where a step ends.
  const auto projected = [&](const Projection& projection) {
    const TensorView out = pipeline_.take(state ? state->dtype : DType::kFloat32,
                                          {hidden.shape[0], projection.weight.shape[0]});
    project_rows(pipeline_, hidden, projection, out);
    return out;
  };
  CompressArgs call = compression_of(weights, weights_.rate, step_, cache, state);
  call.values = projected(weights.values);
  if (weights.gates) call.gates = projected(*weights.gates);
  call.unturned = unturned;
  pipeline_.call(compress, call);
}

CompressedQueries CompressedStages::take_queries(Index tokens) const {
  CompressedQueries queries{pipeline_.take(dtype_, {tokens, weights_.heads, width_})};
  if (weights_.indexer && caches_.keys && must_choose(weights_, step_)) {
    const Index heads = weights_.indexer->head_weights.weight.shape[0];
    queries.index_q = pipeline_.take(dtype_, {tokens, heads, shape_of(*caches_.keys).latent_dim});
    queries.index_weights = pipeline_.take(DType::kFloat32, {tokens, heads});
  }
  return queries;
}

void CompressedStages::project_queries(Range rows, const TensorView& hidden,
                                       const CompressedQueries& out) const {
  const Pipeline::Scope scope(pipeline_);
  const TensorView positions = rows_of(positions_, rows);
  const TensorView inner = pipeline_.take(dtype_, {rows.size(), weights_.q_down.weight.shape[0]});
  project_rows(pipeline_, hidden, weights_.q_down, inner);
  pipeline_.call(mrope, turning(as_one_head(inner), weights_.q_norm, step_.cos_sin.narrow(1, 0, 0),
                                positions));
  project_rows(pipeline_, inner, weights_.q_up, flattened(out.q));
  std::optional<HeadNorm> norm;
  if (weights_.head_eps) norm = HeadNorm{.eps = *weights_.head_eps};
  pipeline_.call(mrope, turning(out.q, norm, step_.cos_sin, positions));
  if (!weights_.indexer || !out.index_q || !out.index_weights) return;
  project_rows(pipeline_, inner, weights_.indexer->q, flattened(*out.index_q));
  pipeline_.call(mrope, turning(*out.index_q, std::nullopt, step_.cos_sin, positions));
  project_rows(pipeline_, hidden, weights_.indexer->head_weights, *out.index_weights);
}

void CompressedStages::attend(Range rows, const CompressedQueries& queries,
                              const TensorView& values) const {
  const Pipeline::Scope scope(pipeline_);
  const TensorView places = rows_of(places_.of_tokens, rows);
  const auto listed = [&](Index count, const LatentCache& cache, ListSlotsArgs list) {
    list.sequences = LATENTA_MEMBER(places, sequence);
    list.out = pipeline_.take(DType::kInt64, {rows.size(), count});
    list.counts = pipeline_.take(DType::kInt64, {rows.size()});
    pipeline_.call(&KernelTable::list_slots, list);
    return Segment{.cache = cache, .indices = list.out, .counts = list.counts};
  };
  const Segment window =
      listed(std::clamp<Index>(std::min(step_.longest, window_.room()), 1, weights_.window),
             caches_.window,
             {.table = step_.window_table,
              .paging = window_,
              .first = LATENTA_MEMBER(places, first),
              .ends = LATENTA_MEMBER(places, end)});
  std::array<Segment, 1> entries;
  const bool has_entries = caches_.entries && step_.entry_table && step_.longest >= weights_.rate;
  if (has_entries) {
    const std::optional<TensorView> chosen = selection(rows, queries);
    entries[0] = listed(chosen ? chosen->shape[1] : most_entries(), *caches_.entries,
                        {.table = *step_.entry_table,
                         .paging = {*step_.entry_table, caches_.entries->latent, false},
                         .chosen = chosen,
                         .ends = LATENTA_MEMBER(places, entries)});
  }
  pipeline_.call(sparse_mla, {.q_latent = queries.q,
                              .q_rope = queries.q.narrow(2, 0, 0),
                              .cache = window.cache,
                              .indices = window.indices.value_or(TensorView{}),
                              .counts = window.counts,
                              .sink = weights_.sink,
                              .scale = weights_.scale,
                              .round_probabilities = layer_.round_probabilities,
                              .batch_invariant = layer_.batch_invariant,
                              .out = values,
                              .segments = std::span(entries).first(has_entries ? 1 : 0)});
}

Index CompressedStages::most_entries() const {
  if (!step_.entry_table || !caches_.entries) return 1;
  const Index held = Paging(*step_.entry_table, caches_.entries->latent, false).room();
  return std::max<Index>(std::min(step_.longest / weights_.rate, held), 1);
}

/// Returns nothing if each token sees all entries.
std::optional<TensorView> CompressedStages::selection(Range rows,
                                                      const CompressedQueries& queries) const {
  if (!must_choose(weights_, step_)) return std::nullopt;
  const TensorView out =
      step_.selection ? rows_of(*step_.selection, rows)
                      : pipeline_.take(DType::kInt32, {rows.size(), weights_.top_k.value_or(0)});
  if (!queries.index_q || !queries.index_weights || !caches_.keys || !step_.entry_table) return out;
  const bool at_once = selects_at_once(pipeline_, rows.size()) && !weights_.candidates;
  const Index most = tokens_scored_together(most_entries());
  in_stretches(rows.size(), at_once ? rows.size() : most, [&](Range some) {
    select({rows.begin + some.begin, rows.begin + some.end},
           {.q = rows_of(*queries.index_q, some),
            .head_weights = rows_of(*queries.index_weights, some),
            .key_cache = *caches_.keys,
            .block_table = *step_.entry_table,
            .seq_lens = places_.entries},
           rows_of(out, some));
  });
  return out;
}

void CompressedStages::select(Range rows, IndexScoresArgs scoring, const TensorView& out) const {
  const Pipeline::Scope scope(pipeline_);
  const TensorView visible = LATENTA_MEMBER(rows_of(places_.of_tokens, rows), entries);
  const TensorView offsets = pipeline_.take(DType::kInt64, {step_.cu_seqlens_q.shape[0]});
  pipeline_.call(&KernelTable::count_indices,
                 {step_.cu_seqlens_q, -rows.begin, 1, offsets, rows.size()});
  const bool at_once = selects_at_once(pipeline_, rows.size()) && !weights_.candidates;
  scoring.cu_seqlens_q = offsets;
  select_best(pipeline_, scoring, visible, most_entries(), out, at_once,
              [&](const TensorView& scores) { narrow_to_candidates(rows, scores, visible); });
}

void CompressedStages::narrow_to_candidates(Range rows, const TensorView& scores,
                                            const TensorView& visible) const {
  if (!weights_.candidates || !step_.candidates) return;
  const Index size = weights_.candidates->block_size;
  const TensorView kept = rows_of(*step_.candidates, rows);
  if (!weights_.candidates->picks)
    return pipeline_.call(&KernelTable::keep_blocks, {scores, kept, size});
  const TensorView ranks =
      pipeline_.take(DType::kFloat32, {rows.size(), ceil_div(scores.shape[1], size)});
  const TensorView blocks = pipeline_.take(DType::kInt64, {rows.size()});
  pipeline_.call(&KernelTable::rank_blocks, {scores, visible, size, ranks, blocks});
  pipeline_.call(topk_indices, {ranks, blocks, kept});
}

void project_out(Pipeline& pipeline, const CompressedProjectOutArgs& args) {
  const Pipeline::Scope scope(pipeline);
  const CompressedWeights& weights = args.weights;
  MropeArgs back = turning(args.values, std::nullopt, args.cos_sin, args.positions);
  back.inverse = true;
  pipeline.call(mrope, back);
  const TensorView inner =
      pipeline.take(args.values.dtype, {args.values.shape[0], weights.out_down.weight.shape[0]});
  pipeline.call(project, {flattened(args.values).split(1, weights.groups), weights.out_down,
                          HeadRows{}, inner.split(1, weights.groups)});
  project_rows(pipeline, inner, weights.out_up, args.out);
}

}  // namespace latenta::stages
