#include "layer/mla/stages.hpp"

namespace latenta::stages {
namespace {

class IndexerStage {
 public:
  IndexerStage(Pipeline& pipeline, const PrepareArgs& args, const IndexerWeights& weights)
      : pipeline_(pipeline),
        args_(args),
        weights_(weights),
        tokens_(args.hidden.shape[0]),
        width_(weights.k.weight.shape[0]) {}

  void write_keys(const LatentCache& cache) const {
    const Pipeline::Scope scope(pipeline_);
    const TensorView exact = pipeline_.take(DType::kFloat32, {tokens_, 1, width_});
    const TensorView keys = pipeline_.take(args_.hidden.dtype, {tokens_, width_});
    pipeline_.call(project, {as_one_head(args_.hidden), weights_.k, std::nullopt, exact});
    rotate(exact, weights_.k_norm, as_one_head(keys));
    if (weights_.pooling) {
      CompressArgs call = pooling_of(args_.layer, args_.step);
      call.values = keys;
      call.gates = pipeline_.take(keys.dtype, {tokens_, width_});
      project_rows(pipeline_, args_.hidden, weights_.pooling->gates, *call.gates);
      if (args_.step.causal) pipeline_.call(compress, call);  // Other tokens join no sequence
      return;
    }
    const TensorView slots = args_.step.key_slots.value_or(args_.step.slots);
    pipeline_.call(write_cache, {keys, keys.narrow(1, 0, 0), cache, slots});
  }

  void project_queries(TensorView input, const TensorView& out) const {
    const Pipeline::Scope scope(pipeline_);
    if (weights_.input_norm) {
      input = pipeline_.take(out.dtype, {tokens_, args_.hidden.shape[1]});
      pipeline_.call(&KernelTable::index_rows, {.source = as_one_head(args_.hidden),
                                                .norm = weights_.input_norm,
                                                .out = as_one_head(input)});
    }
    const TensorView q = pipeline_.take(out.dtype, {tokens_, out.shape[1] * width_});
    pipeline_.call(project, {as_one_head(input), weights_.q, std::nullopt, as_one_head(q)});
    rotate(q.split(1, out.shape[1]), std::nullopt, out);
    if (!weights_.head_scaling) return;
    pipeline_.call(&KernelTable::scale_heads,
                   {out, std::nullopt, args_.step.query_scale, weights_.head_scaling});
  }

 private:
  void rotate(const TensorView& rows, const std::optional<LayerNorm>& norm,
              const TensorView& out) const {
    IndexRowsArgs call{.source = rows, .norm = norm, .pairing = weights_.pairing, .out = out};
    const Index rope = shape_of(args_.layer.cache).rope_dim;
    if (rope == 0 || !args_.step.positions) return pipeline_.call(&KernelTable::index_rows, call);
    if (weights_.turns_last) {
      const TensorView exact = pipeline_.take(DType::kFloat32, {tokens_, rows.shape[1], width_});
      pipeline_.call(&KernelTable::index_rows, {.source = rows, .norm = norm, .out = exact});
      const Index first = width_ - rope;
      pipeline_.call(&KernelTable::index_rows,
                     {.source = exact.narrow(2, 0, first), .out = out.narrow(2, 0, first)});
      call = {.source = exact.narrow(2, first, rope),
              .pairing = weights_.pairing,
              .out = out.narrow(2, first, rope)};
    }
    call.cos_sin = args_.step.cos_sin;
    call.positions = args_.step.positions;
    pipeline_.call(&KernelTable::index_rows, call);
  }

  Pipeline& pipeline_;
  const PrepareArgs& args_;
  const IndexerWeights& weights_;
  Index tokens_;
  Index width_;
};

/// Returns q_inner.
std::optional<TensorView> preprocess(Pipeline& pipeline, const PrepareArgs& args) {
  const auto& [layer, step, hidden, queries] = args;
  MlaPreprocessArgs call{
      .hidden = hidden,
      .weights = layer.weights.attention,
      .cos_sin = step.cos_sin,
      .positions = step.positions,
      .cache = layer.cache,
      .slots = step.slots,
      .query_scale = layer.weights.head_scaling ? std::nullopt : step.query_scale,
      .absorb = queries.absorbed,
      .q = queries.q,
      .q_rope = queries.q_rope};
  if (const auto& down = call.weights.q_down)
    call.q_inner = pipeline.take(hidden.dtype, {hidden.shape[0], down->weight.shape[0]});
  pipeline.call(mla_preprocess, call);
  return call.q_inner;
}

}  // namespace

CompressArgs pooling_of(const Layer& layer, const Step& step) {
  CompressArgs call{.rate = pooling_rate(layer.weights),
                    .cos_sin = no_angles(step.slots),
                    .seq_lens = step.seq_lens,
                    .cu_seqlens_q = step.cu_seqlens_q,
                    .state = layer.key_state,
                    .state_table = step.state_table.value_or(step.block_table),
                    .cache = layer.key_cache.value_or(LatentCache{}),
                    .block_table = step.key_block_table.value_or(step.block_table)};
  if (const auto& indexer = layer.weights.indexer; indexer && indexer->pooling)
    call.position_bias = indexer->pooling->position_bias;
  return call;
}

void prepare(Pipeline& pipeline, const PrepareArgs& args) {
  const auto& [layer, step, hidden, queries] = args;
  const LayerWeights& weights = layer.weights;
  const Pipeline::Scope scope(pipeline);
  const std::optional<TensorView> q_inner =
      (is_fused(weights) ? preprocess : preprocess_unfused)(pipeline, args);
  if (weights.head_scaling || (step.query_scale && !is_fused(weights))) {
    for (const TensorView& part : {queries.q, queries.q_rope})
      pipeline.call(&KernelTable::scale_heads, {part, {}, step.query_scale, weights.head_scaling});
  }
  if (weights.gate && queries.gates)
    project_rows(pipeline, hidden, *weights.gate, flattened(*queries.gates));
  if (!weights.indexer || !layer.key_cache) return;

  const IndexerStage indexer(pipeline, args, *weights.indexer);
  indexer.write_keys(*layer.key_cache);
  if (queries.index_q && queries.index_weights) {
    indexer.project_queries(q_inner.value_or(hidden), *queries.index_q);
    project_rows(pipeline, hidden, weights.indexer->head_weights, *queries.index_weights);
  }
}

}  // namespace latenta::stages
