#include "latenta/mrope.hpp"
#include "layer/mla/stages.hpp"

namespace latenta::stages {
namespace {

class Unfused {
 public:
  Unfused(Pipeline& pipeline, const PrepareArgs& args)
      : pipeline_(pipeline),
        args_(args),
        all_(args.layer.weights),
        weights_(all_.attention),
        tokens_(args.hidden.shape[0]),
        dtype_(args.hidden.dtype),
        rope_(shape_of(args.layer.cache).rope_dim),
        zeros_(pipeline.take(DType::kInt64, {tokens_})) {
    pipeline.call(&KernelTable::count_indices, {.step = 0, .out = zeros_});
  }

  /// What `q_up` takes: q_inner, and with gated queries q_down's own result after it.
  [[nodiscard]] TensorView query_inputs() const {
    if (!weights_.q_down || !weights_.q_norm) return args_.hidden;
    const Index rank = weights_.q_down->weight.shape[0];
    const TensorView both = pipeline_.take(dtype_, {tokens_, (all_.gated_queries ? 2 : 1) * rank});
    const TensorView exact = pipeline_.take(DType::kFloat32, {tokens_, rank});
    project_rows(pipeline_, args_.hidden, *weights_.q_down, exact);
    if (all_.gated_queries) copy(as_one_head(exact), as_one_head(both.narrow(1, rank, rank)));
    normalise(exact, *weights_.q_norm);
    copy(as_one_head(exact), as_one_head(both.narrow(1, 0, rank)));
    return both;
  }

  void project_queries(const TensorView& inputs) const {
    const Pipeline::Scope scope(pipeline_);
    const Queries& queries = args_.queries;
    const Index nope = shape_of(args_.layer).nope_dim;
    const Index width = weights_.q_up.weight.shape[0] / weights_.heads;
    const TensorView heads = pipeline_.take(dtype_, {tokens_, weights_.heads, width});
    project_rows(pipeline_, inputs, weights_.q_up, flattened(heads));
    if (queries.absorbed) {
      pipeline_.call(project,
                     {heads.narrow(2, 0, nope), weights_.kv_up, HeadRows{0, true}, queries.q});
    } else {
      copy(heads.narrow(2, 0, nope), queries.q);
    }
    rotate(heads.narrow(2, nope, rope_), queries.q_rope);
    if (all_.gated_queries && queries.gates)
      copy(heads.narrow(2, nope + rope_, width - nope - rope_), *queries.gates);
  }

  void write_keys() const {
    const Pipeline::Scope scope(pipeline_);
    const Index width = shape_of(args_.layer.cache).latent_dim;
    const TensorView exact = pipeline_.take(DType::kFloat32, {tokens_, width + rope_});
    const TensorView rows = pipeline_.take(dtype_, {tokens_, width + rope_});
    const auto latent = [&](const TensorView& both) { return both.narrow(1, 0, width); };
    const auto rope = [&](const TensorView& both) { return both.narrow(1, width, rope_); };
    project_rows(pipeline_, args_.hidden, weights_.kv_down, exact);
    normalise(latent(exact), weights_.kv_norm);
    if (all_.rope_norm) normalise(rope(exact), *all_.rope_norm);
    pipeline_.call(&KernelTable::scale_heads,
                   {.heads = as_one_head(latent(exact)), .factor = weights_.latent_scale});
    copy(as_one_head(latent(exact)), as_one_head(latent(rows)));
    rotate(as_one_head(rope(exact)), as_one_head(rope(rows)));
    pipeline_.call(write_cache, {latent(rows), rope(rows), args_.layer.cache, args_.step.slots});
  }

 private:
  void copy(const TensorView& source, const TensorView& out) const {
    pipeline_.call(&KernelTable::index_rows, {.source = source, .out = out});
  }

  void normalise(const TensorView& rows, const RmsNorm& norm) const {
    pipeline_.call(mrope, {.q = as_one_head(rows),
                           .positions = zeros_,
                           .cos_sin = no_angles(rows),
                           .q_norm = HeadNorm{norm.weight, norm.eps}});
  }

  void rotate(const TensorView& source, const TensorView& out) const {
    if (weights_.pairing == Pairing::kNone || rope_ == 0) return copy(source, out);
    const Step& step = args_.step;
    pipeline_.call(&KernelTable::index_rows, {source, std::nullopt, weights_.pairing, step.cos_sin,
                                              step.positions, out, step.slots});
  }

  Pipeline& pipeline_;
  const PrepareArgs& args_;
  const LayerWeights& all_;
  const MlaWeights& weights_;
  Index tokens_;
  DType dtype_;
  Index rope_;
  TensorView zeros_;
};

}  // namespace

std::optional<TensorView> preprocess_unfused(Pipeline& pipeline, const PrepareArgs& args) {
  const Unfused steps(pipeline, args);
  const TensorView inputs = steps.query_inputs();
  steps.project_queries(inputs);
  if (!args.layer.weights.shares_latents) steps.write_keys();
  const auto& down = args.layer.weights.attention.q_down;
  return down ? std::optional(inputs.narrow(1, 0, down->weight.shape[0])) : std::nullopt;
}

}  // namespace latenta::stages
