// The first stage: projections and norms, whose results go on to RotateAndCache.
#include "latenta/mrope.hpp"
#include "layer/mla/stages.hpp"

namespace latenta::stages {
namespace {

class Prepare {
 public:
  Prepare(Pipeline& pipeline, const PrepareArgs& args)
      : pipeline_(pipeline),
        layer_(args.layer),
        step_(args.step),
        hidden_(args.hidden),
        out_(args.queries),
        weights_(layer_.weights),
        attention_(weights_.attention),
        next_(pipeline, layer_, step_, out_),
        tokens_(hidden_.shape[0]),
        dtype_(hidden_.dtype) {}

  void run() const {
    const TensorView q_inner = is_fused(weights_) ? fused() : unfused();
    if (weights_.gate && out_.gates)
      project_rows(pipeline_, hidden_, *weights_.gate, flattened(*out_.gates));
    if (!weights_.indexer) return;
    index_keys(*weights_.indexer);
    index_queries(*weights_.indexer, q_inner);
  }

 private:
  /// Returns q_inner, or the hidden state in a layer without query rank.
  [[nodiscard]] TensorView fused() const {
    const MlaPreprocessArgs call = preprocessing_of(pipeline_, {layer_, step_, hidden_, out_});
    pipeline_.call(mla_preprocess, call);
    if (weights_.head_scaling) next_.scale_queries();
    return call.q_inner.value_or(hidden_);
  }

  /// Does the same in separate steps, for the layers that `mla_preprocess` does not fit.
  [[nodiscard]] TensorView unfused() const {
    const TensorView zeros = pipeline_.take(DType::kInt64, {tokens_});
    pipeline_.call(&KernelTable::count_indices, {.step = 0, .out = zeros});
    const TensorView inputs = query_inputs(zeros);
    queries(inputs);
    if (!weights_.shares_latents) keys(zeros);
    return attention_.q_down ? inputs.narrow(1, 0, attention_.q_down->weight.shape[0]) : hidden_;
  }

  /// Returns what `q_up` takes: q_inner, and with gated queries q_down's own result after it.
  [[nodiscard]] TensorView query_inputs(const TensorView& zeros) const {
    if (!attention_.q_down || !attention_.q_norm) return hidden_;
    const Index rank = attention_.q_down->weight.shape[0];
    const TensorView both = pipeline_.take(dtype_, {tokens_, weights_.gated_queries ? 2 : 1, rank});
    const TensorView exact = projected(hidden_, *attention_.q_down, DType::kFloat32);
    if (weights_.gated_queries) copy_rows(pipeline_, as_one_head(exact), both.narrow(1, 1, 1));
    normalise(exact, *attention_.q_norm, zeros);
    copy_rows(pipeline_, as_one_head(exact), both.narrow(1, 0, 1));
    return flattened(both);
  }

  void queries(const TensorView& inputs) const {
    const Pipeline::Scope scope(pipeline_);
    const Index nope = shape_of(layer_).nope_dim;
    const Index end = nope + out_.q_rope.shape[2];
    const TensorView heads = projected(inputs, attention_.q_up, dtype_).split(1, attention_.heads);
    next_.queries(heads.narrow(2, 0, nope), heads.narrow(2, nope, end - nope));
    if (weights_.gated_queries && out_.gates)
      copy_rows(pipeline_, heads.narrow(2, end, heads.shape[2] - end), *out_.gates);
  }

  void keys(const TensorView& zeros) const {
    const Pipeline::Scope scope(pipeline_);
    const Index width = shape_of(layer_).latent_dim;
    const TensorView both =
        pipeline_.take(DType::kFloat32, {tokens_, width + out_.q_rope.shape[2]});
    const TensorView latent = both.narrow(1, 0, width);
    const TensorView rope = both.narrow(1, width, both.shape[1] - width);
    project_rows(pipeline_, hidden_, attention_.kv_down, both);
    normalise(latent, attention_.kv_norm, zeros);
    if (weights_.rope_norm) normalise(rope, *weights_.rope_norm, zeros);
    pipeline_.call(&KernelTable::scale_heads,
                   {.heads = as_one_head(latent), .factor = attention_.latent_scale});
    next_.keys(latent, rope, dtype_);
  }

  void index_keys(const IndexerWeights& indexer) const {
    const Pipeline::Scope scope(pipeline_);
    const TensorView keys = projected(hidden_, indexer.k, DType::kFloat32);
    std::optional<TensorView> gates;
    if (indexer.pooling) gates = projected(hidden_, indexer.pooling->gates, dtype_);
    next_.index_keys(keys, indexer.k_norm, gates, dtype_);
  }

  void index_queries(const IndexerWeights& indexer, TensorView input) const {
    if (!out_.index_q || !out_.index_weights) return;
    const Pipeline::Scope scope(pipeline_);
    if (indexer.input_norm) {
      input = pipeline_.take(dtype_, {tokens_, hidden_.shape[1]});
      pipeline_.call(
          &KernelTable::index_rows,
          {.source = as_one_head(hidden_), .norm = indexer.input_norm, .out = as_one_head(input)});
    }
    const auto& shape = out_.index_q->shape;
    const TensorView heads = pipeline_.take(dtype_, {tokens_, shape[1], shape[2]});
    project_rows(pipeline_, input, indexer.q, flattened(heads));
    next_.index_queries(heads);
    project_rows(pipeline_, hidden_, indexer.head_weights, *out_.index_weights);
  }

  [[nodiscard]] TensorView projected(const TensorView& rows, const Projection& projection,
                                     DType dtype) const {
    const TensorView out = pipeline_.take(dtype, {tokens_, projection.weight.shape[0]});
    project_rows(pipeline_, rows, projection, out);
    return out;
  }

  /// `mrope` with a table of no channels only normalises. `zeros` are its positions.
  void normalise(const TensorView& rows, const RmsNorm& norm, const TensorView& zeros) const {
    pipeline_.call(mrope, {.q = as_one_head(rows),
                           .positions = zeros,
                           .cos_sin = no_angles(rows),
                           .q_norm = HeadNorm{norm.weight, norm.eps}});
  }

  Pipeline& pipeline_;
  const Layer& layer_;
  const Step& step_;
  const TensorView& hidden_;
  const Queries& out_;
  const LayerWeights& weights_;
  const MlaWeights& attention_;
  RotateAndCache next_;
  Index tokens_;
  DType dtype_;
};

}  // namespace

MlaPreprocessArgs preprocessing_of(Pipeline& pipeline, const PrepareArgs& args) {
  const auto& [layer, step, hidden, out] = args;
  MlaPreprocessArgs call{
      .hidden = hidden,
      .weights = layer.weights.attention,
      .cos_sin = step.cos_sin,
      .positions = step.positions,
      .cache = layer.cache,
      .slots = step.slots,
      .query_scale = layer.weights.head_scaling ? std::nullopt : step.query_scale,
      .absorb = out.absorbed,
      .q = out.q,
      .q_rope = out.q_rope};
  if (const auto& down = call.weights.q_down)
    call.q_inner = pipeline.take(hidden.dtype, {hidden.shape[0], down->weight.shape[0]});
  return call;
}

void prepare(Pipeline& pipeline, const PrepareArgs& args) {
  const Pipeline::Scope scope(pipeline);
  Prepare(pipeline, args).run();
}

}  // namespace latenta::stages
