#include "cpu/matmul/step_weights.hpp"
#include "latenta/layer.hpp"
#include "layer/mla/check.hpp"
#include "layer/mla/stages.hpp"
#include "ops/decode_step.hpp"

namespace latenta {
namespace {

// Each entry point has its checks of shapes, and its steps.

void steps(Pipeline& pipeline, const PrepareArgs& args) { stages::prepare(pipeline, args); }
void steps(Pipeline& pipeline, const RotateAndCacheArgs& args) {
  stages::rotate_and_cache(pipeline, args);
}
void steps(Pipeline& pipeline, const AttendArgs& args) { stages::attend(pipeline, args); }

void steps(Pipeline& pipeline, const ProjectOutArgs& args) {
  TensorView rows = args.values;
  rows.shape = {rows.shape[0], 1, rows.shape[1] * rows.shape[2]};
  pipeline.call(project, {rows, args.layer.weights.out, std::nullopt, as_one_head(args.out)});
}

/// Whether all tokens enter the latent space at once, so that `prepare` may take them there.
bool absorbs_at_once(const Layer& layer, const Step& step) {
  if (step.plan.size() != 1 || layer.weights.fp8_heads) return false;
  const Route& route = step.plan.front();
  return route.path == Path::kAbsorbed ||
         (route.path == Path::kSparse && route.tokens <= stages::kSparseChunk);
}

/// Whether nothing comes between the three operators of `decode_step`, and it takes them.
bool shares_launches(const Pipeline& pipeline, const RunArgs& args) {
  const Layer& layer = args.layer;
  const LayerWeights& weights = layer.weights;
  if (pipeline.is_on_cpu() || !absorbs_at_once(layer, args.step)) return false;
  const Route& route = args.step.plan.front();
  return route.path == Path::kAbsorbed && route.tokens > 0 &&
         std::max(args.hidden.shape[0], route.sequences) < kDecodeStepLimit &&
         stages::is_fused(weights) && !weights.head_scaling && !weights.gate && !weights.indexer &&
         Cache(layer.cache).reader != Reader::kParts;
}

Queries take_queries(Pipeline& pipeline, const RunArgs& args, const LayerShape& shape) {
  const Layer& layer = args.layer;
  const Index tokens = args.hidden.shape[0];
  const Index heads = layer.weights.attention.heads;
  const DType dtype = args.hidden.dtype;
  const bool absorbed = absorbs_at_once(layer, args.step);
  Queries queries{
      .q = pipeline.take(dtype, {tokens, heads, absorbed ? shape.latent_dim : shape.nope_dim}),
      .q_rope = pipeline.take(dtype, {tokens, heads, shape_of(layer.cache).rope_dim}),
      .absorbed = absorbed};
  if (const auto& indexer = layer.weights.indexer; indexer && stages::has_sparse_route(args.step)) {
    const Index count = indexer->head_weights.weight.shape[0];
    queries.index_q = pipeline.take(dtype, {tokens, count, indexer->k.weight.shape[0]});
    queries.index_weights = pipeline.take(DType::kFloat32, {tokens, count});
  }
  if (const Index gates = stages::gate_width(layer); gates > 0)
    queries.gates = pipeline.take(dtype, {tokens, heads, gates});
  return queries;
}

void steps(Pipeline& pipeline, const RunArgs& args) {
  const auto& [layer, step, hidden, out] = args;
  const LayerShape shape = shape_of(layer);
  const Index heads = layer.weights.attention.heads;
  const TensorView values =
      out.rank == 3 ? out : pipeline.take(hidden.dtype, {hidden.shape[0], heads, shape.value_dim});
  {
    const Pipeline::Scope scope(pipeline);
    const Queries queries = take_queries(pipeline, args, shape);
    if (shares_launches(pipeline, args)) {
      const MlaPreprocessArgs first =
          stages::preprocessing_of(pipeline, {layer, step, hidden, queries});
      stages::attend(pipeline, {layer, step, queries, values}, &first);
    } else {
      stages::prepare(pipeline, {layer, step, hidden, queries});
      stages::attend(pipeline, {layer, step, queries, values});
    }
  }
  if (out.rank != 3) steps(pipeline, ProjectOutArgs{layer, values, out});
}

Check check_shapes(const PrepareArgs& args) {
  const Check check("prepare", {"the cache", args.layer.cache.latent});
  const LayerCheck layer(check, args.layer);
  layer.hidden(args.hidden, args.step);
  layer.queries(args.queries, args.step);
  check.values({"q", args.queries.q}, {{"T"}, {"H"}, {"N or C"}}, {"hidden", args.hidden});
  layer.gates(args.queries, stages::gate_width(args.layer));
  return check;
}

Check check_shapes(const RotateAndCacheArgs& args) {
  const Check check("rotate_and_cache", {"the cache", args.layer.cache.latent});
  const LayerCheck layer(check, args.layer);
  layer.step(args.step, args.step.slots.shape[0]);
  layer.projected(args.projected, args.queries, args.step);
  return check;
}

Check check_shapes(const AttendArgs& args) {
  const Check check("mla_attend", {"the cache", args.layer.cache.latent});
  const LayerCheck layer(check, args.layer);
  layer.step(args.step, args.queries.q.shape[0]);
  layer.routes(args.step);
  layer.selection(args.step);
  layer.queries(args.queries, args.step);
  layer.values({"values", args.values}, args.queries);
  return check;
}

Check check_shapes(const ProjectOutArgs& args) {
  const TensorView& values = args.values;
  const Check check("project_out", {"values", values});
  check.values({"values", values}, {{"T"}, {"H"}, {"V"}});
  check.that(values.shape[1] <= 1 || values.strides[1] == values.shape[2],
             "values must have dense rows, got a stride of ", values.strides[1], " between heads");
  check.values({"out", args.out}, {{"T", values.shape[0]}, {"D"}});
  return check;
}

Check check_shapes(const RunArgs& args) {
  const Check check("mla_layer", {"the cache", args.layer.cache.latent});
  const LayerCheck layer(check, args.layer);
  layer.hidden(args.hidden, args.step);
  layer.selection(args.step);
  const LayerShape shape = shape_of(args.layer);
  check.that(shape.nope_dim >= 0 && shape.value_dim >= 0,
             "the cache must have the rope width of the weights, got ",
             shape_of(args.layer.cache).rope_dim);
  const Dim tokens{"T", args.hidden.shape[0]};
  if (args.out.rank == 3) {
    const Dim heads{"H", args.layer.weights.attention.heads};
    check.values({"out", args.out}, {tokens, heads, {"V", shape.value_dim}},
                 {"hidden", args.hidden});
  } else {
    check.values({"out", args.out}, {tokens, {"D"}});
  }
  if (const auto& indexer = args.layer.weights.indexer) {
    check.that(indexer->head_weights.weight.shape[0] >= 1,
               "indexer.head_weights must have at least one row, got none");
  }
  return check;
}

template <typename Args>
void check_indices(const LayerCheck& layer, const Args& args, HostIndices& host) {
  constexpr bool kWrites = !std::is_same_v<Args, AttendArgs>;
  layer.pages(args.step, host);
  if (kWrites && !stages::is_fused(args.layer.weights)) layer.positions(args.step, host);
  layer.index_pages(args.step, host, kWrites);
}

void check_indices(const LayerCheck& layer, const RotateAndCacheArgs& args, HostIndices& host) {
  layer.positions(args.step, host);
  if (args.projected.index_k) layer.index_pages(args.step, host, true);
}

/// `results` are written after the caches, so they are checked before.
template <typename Args>
void run_steps(const Args& args, const Context& context, std::initializer_list<Named> results) {
  const Check check = check_shapes(args);
  const auto check_values = [&] {
    if constexpr (requires { args.projected; }) {
      const Projected& given = args.projected;
      check.results(results, {{"projected.q", given.q},
                              {"projected.q_rope", given.q_rope},
                              {"projected.latent", given.latent},
                              {"projected.rope", given.rope},
                              {"projected.index_q", given.index_q},
                              {"projected.index_k", given.index_k},
                              {"projected.index_gates", given.index_gates}});
    }
    if constexpr (requires { args.step; }) {
      const LatentCache& cache = args.layer.cache;
      const Step& step = args.step;
      check.results(results, {{"cache.latent", cache.latent},
                              {"cache.rope", cache.rope},
                              {"cache.scale", cache.scale},
                              {"block_table", step.block_table},
                              {"seq_lens", step.seq_lens},
                              {"cu_seqlens_q", step.cu_seqlens_q}});
      if (HostIndices host(check, context); host.readable())
        check_indices(LayerCheck(check, args.layer), args, host);
    }
  };
  const auto all_steps = [&](Pipeline& pipeline) {
    const auto stages = [&](int /*thread*/) { steps(pipeline, args); };
    if constexpr (std::is_same_v<Args, RunArgs>) {
      if (pipeline.is_running() && pipeline.is_on_cpu()) {
        const LayerWeights& weights = args.layer.weights;
        const Index query = weights.attention.q_up.weight.shape[0] / weights.attention.heads;
        return cpu::StepWeights(weights.attention, query - shape_of(args.layer).nope_dim,
                                args.out.rank == 3 ? nullptr : &weights.out)
            .hold_threads_for(args.hidden.shape[0], pipeline.threads(),
                              cpu::ThreadBody::of(stages));
      }
    }
    stages(0);
  };
  Pipeline::run(check, context, all_steps, check_values);
}

template <typename Args>
std::size_t size_of_steps(const Args& args, const Context& context) {
  const Check check = check_shapes(args);
  return Pipeline::size_of(check, context, [&](Pipeline& pipeline) { steps(pipeline, args); });
}

}  // namespace

void prepare(const PrepareArgs& args, const Context& context) {
  const Queries& queries = args.queries;
  run_steps(args, context,
            {{"index_q", queries.index_q},
             {"index_weights", queries.index_weights},
             {"gates", queries.gates}});
}

void rotate_and_cache(const RotateAndCacheArgs& args, const Context& context) {
  const Queries& queries = args.queries;
  if (!args.projected.q) return run_steps(args, context, {{"index_q", queries.index_q}});
  run_steps(args, context,
            {{"q", queries.q}, {"q_rope", queries.q_rope}, {"index_q", queries.index_q}});
}

void attend(const AttendArgs& args, const Context& context) {
  run_steps(args, context, {{"values", args.values}, {"selection", args.step.selection}});
}

void project_out(const ProjectOutArgs& args, const Context& context) {
  run_steps(args, context, {});
}

void run(const RunArgs& args, const Context& context) {
  run_steps(args, context, {{"out", args.out}, {"selection", args.step.selection}});
}

std::size_t workspace_size(const PrepareArgs& args, const Context& context) {
  return size_of_steps(args, context);
}

std::size_t workspace_size(const RotateAndCacheArgs& args, const Context& context) {
  return size_of_steps(args, context);
}

std::size_t workspace_size(const AttendArgs& args, const Context& context) {
  return size_of_steps(args, context);
}

std::size_t workspace_size(const ProjectOutArgs& args, const Context& context) {
  return size_of_steps(args, context);
}

std::size_t workspace_size(const RunArgs& args, const Context& context) {
  return size_of_steps(args, context);
}

}  // namespace latenta
