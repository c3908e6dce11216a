#include "layer/stages.hpp"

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
    const TensorView slots = args_.step.key_slots.value_or(args_.step.slots);
    pipeline_.call(write_cache, {keys, keys.narrow(1, 0, 0), cache, slots});
  }

  void project_queries(const TensorView& q_inner, const TensorView& out) const {
    const Pipeline::Scope scope(pipeline_);
    const TensorView q = pipeline_.take(out.dtype, {tokens_, out.shape[1] * width_});
    pipeline_.call(project, {as_one_head(q_inner), weights_.q, std::nullopt, as_one_head(q)});
    rotate(q.split(1, out.shape[1]), std::nullopt, out);
  }

 private:
  void rotate(const TensorView& rows, const std::optional<LayerNorm>& norm,
              const TensorView& out) const {
    IndexRowsArgs call{.source = rows, .norm = norm, .pairing = weights_.pairing, .out = out};
    if (args_.layer.cache.rope.shape[2] > 0 && args_.step.positions) {
      call.cos_sin = args_.step.cos_sin;
      call.positions = args_.step.positions;
    }
    pipeline_.call(&KernelTable::index_rows, call);
  }

  Pipeline& pipeline_;
  const PrepareArgs& args_;
  const IndexerWeights& weights_;
  Index tokens_;
  Index width_;
};

}  // namespace

void prepare(Pipeline& pipeline, const PrepareArgs& args) {
  const auto& [layer, step, hidden, queries] = args;
  const Pipeline::Scope scope(pipeline);
  MlaPreprocessArgs call{.hidden = hidden,
                         .weights = layer.weights.attention,
                         .cos_sin = step.cos_sin,
                         .positions = step.positions,
                         .cache = layer.cache,
                         .slots = step.slots,
                         .query_scale = step.query_scale,
                         .absorb = queries.absorbed,
                         .q = queries.q,
                         .q_rope = queries.q_rope};
  if (const auto& down = call.weights.q_down)
    call.q_inner = pipeline.take(hidden.dtype, {hidden.shape[0], down->weight.shape[0]});
  pipeline.call(mla_preprocess, call);
  if (!layer.weights.indexer || !layer.key_cache || !call.q_inner) return;

  const IndexerStage indexer(pipeline, args, *layer.weights.indexer);
  indexer.write_keys(*layer.key_cache);
  if (queries.index_q && queries.index_weights) {
    indexer.project_queries(*call.q_inner, *queries.index_q);
    project_rows(pipeline, hidden, layer.weights.indexer->head_weights, *queries.index_weights);
  }
}

}  // namespace latenta::stages
