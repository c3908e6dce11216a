#include <algorithm>

#include "core/matmul.hpp"
#include "cpu/matmul/step_weights.hpp"
#include "latenta/attention.hpp"
#include "layer/plain/steps.hpp"

namespace latenta {
namespace {

/// Returns a tensor [B, S, D], which the check has found to be dense, as [T, D].
TensorView tokens_of_batch(const TensorView& batch) {
  return TensorView::dense(batch.data, batch.dtype,
                           {batch.shape[0] * batch.shape[1], batch.shape[2]});
}

Check check_plain_layers(const PlainLayersArgs& args) {
  const Named hidden{"hidden", args.hidden};
  const Check check("plain_layers", hidden);
  check.that(args.hidden.device == Device::kCpu, "hidden must be on the CPU, got ",
             name_of(args.hidden.device));
  check.values(hidden, {{"B"}, {"S"}, {"D"}});
  const auto& shape = args.hidden.shape;
  const Dim steps{"S", shape[1]};
  const Dim width{"D", shape[2]};
  check.values({"out", args.out},
               {{"layers * B", std::ssize(args.layers) * shape[0]}, steps, width}, hidden);
  for (const Named& rows : {hidden, Named("out", args.out)}) {
    const auto& strides = rows.view->strides;
    check.that((shape[1] <= 1 || strides[1] == shape[2]) &&
                   (rows.view->shape[0] <= 1 || strides[0] == shape[1] * shape[2]),
               rows.name, " must be dense, got strides ", strides[0], " and ", strides[1]);
  }
  const Dim tables{"B or 1", args.cos.shape[0] == 1 ? 1 : shape[0]};
  check.values({"cos", args.cos}, {tables, steps, {"R"}});
  check.values({"sin", args.sin}, {tables, steps, {"R", args.cos.shape[2]}}, {"cos", args.cos});
  for (const PlainLayer& layer : args.layers) {
    check.values({"attention_norm.weight", layer.attention_norm.weight}, {width});
    check.values({"mlp_norm.weight", layer.mlp_norm.weight}, {width});
    for (const Named& cache : {Named("k_cache", layer.k_cache), Named("v_cache", layer.v_cache)}) {
      check.values(cache, {{"pages"}, {"page_size"}, {"Hkv"}, {"width"}}, hidden);
      check.that(cache.view->size() > 0, cache.name, " must not be empty");
    }
    const Index head = layer.k_cache.shape[3];
    const Index outputs = layer.q.weight.shape[0];
    check.that(outputs >= head && outputs % head == 0, "q must have whole heads of ", head,
               " outputs, got ", outputs);
  }
  return check;
}

/// Gives `mrope` a row of its table for each token.
void list_angles(Pipeline& pipeline, const PlainLayersArgs& args, MropeArgs& rotation) {
  const Index tokens = rotation.q.shape[0];
  const Index steps = args.cos.shape[1];
  const Index half = args.cos.shape[2] / 2;
  rotation.cos_sin = pipeline.take(args.cos.dtype, {args.cos.shape[0] * steps, 2 * half});
  rotation.positions = pipeline.take(DType::kInt64, {tokens});
  if (!pipeline.is_running()) return;
  const Index rows = rotation.cos_sin.shape[0];
  const Index bytes = half * size_of(args.cos.dtype);
  for (Index i = 0; i < rows; ++i) {
    std::copy_n(args.cos.at(i / steps, i % steps), bytes, rotation.cos_sin.at(i));
    std::copy_n(args.sin.at(i / steps, i % steps), bytes, rotation.cos_sin.at(i, half));
  }
  for (Index t = 0; t < tokens; ++t) write(rotation.positions.at(t), t % rows);
}

/// Leaves the heads' values [T, H * Dv] in `values`.
void attention_steps(Pipeline& pipeline, const PlainLayersArgs& args, const PlainLayer& layer,
                     const TensorView& hidden, const TensorView& values) {
  const Pipeline::Scope scope(pipeline);
  const Index tokens = hidden.shape[0];
  const TensorView normed = pipeline.take(hidden.dtype, {tokens, hidden.shape[1]});
  pipeline.call(&KernelTable::add_norm,
                {.source = hidden, .norm = layer.attention_norm, .normed = normed});
  const auto projected = [&](const Projection& projection, Index heads, Index width) {
    const TensorView rows = pipeline.take(hidden.dtype, {tokens, heads * width});
    plain::project_rows(pipeline, normed, projection, rows);
    return rows.split(1, heads);
  };
  const auto& keys = layer.k_cache.shape;
  const Index heads = layer.q.weight.shape[0] / keys[3];
  MropeArgs rotation{.q = projected(layer.q, heads, keys[3]),
                     .k = projected(layer.k, keys[2], keys[3]),
                     .q_norm = layer.q_norm,
                     .k_norm = layer.k_norm};
  rotation.cache = {.keys = layer.k_cache,
                    .slots = args.slots,
                    .v = projected(layer.v, layer.v_cache.shape[2], layer.v_cache.shape[3]),
                    .values = layer.v_cache};
  list_angles(pipeline, args, rotation);
  pipeline.call(mrope, rotation);
  pipeline.call(paged_attention, {.q = rotation.q,
                                  .k_cache = layer.k_cache,
                                  .v_cache = layer.v_cache,
                                  .block_table = args.block_table,
                                  .seq_lens = args.seq_lens,
                                  .cu_seqlens_q = args.cu_seqlens_q,
                                  .scale = layer.scale,
                                  .round_probabilities = layer.round_probabilities,
                                  .out = values.split(1, heads),
                                  .window = args.window,
                                  .first_visible = args.first_visible});
}

void layer_steps(Pipeline& pipeline, const PlainLayersArgs& args, const PlainLayer& layer,
                 const TensorView& hidden, const TensorView& result) {
  const Pipeline::Scope whole(pipeline);
  const Index heads = layer.q.weight.shape[0] / layer.k_cache.shape[3];
  const TensorView values =
      pipeline.take(hidden.dtype, {hidden.shape[0], heads * layer.v_cache.shape[3]});
  attention_steps(pipeline, args, layer, hidden, values);
  in_stretches(hidden.shape[0], plain::kMlpTokens, [&](Range tokens) {
    const Pipeline::Scope scope(pipeline);
    const auto own = [&](const TensorView& rows) {
      return rows.narrow(0, tokens.begin, tokens.size());
    };
    const TensorView out = own(result);
    const TensorView added = pipeline.take(DType::kFloat32, {tokens.size(), hidden.shape[1]});
    const TensorView normed = pipeline.take(hidden.dtype, {tokens.size(), hidden.shape[1]});
    plain::project_rows(pipeline, own(values), layer.o, added);
    pipeline.call(&KernelTable::add_norm, {own(hidden), added, out, layer.mlp_norm, normed});
    plain::mlp_steps(pipeline, normed, layer.mlp, added);
    pipeline.call(&KernelTable::add_norm, {.source = out, .addend = added, .sum = out});
  });
}

}  // namespace

void plain_layers(const PlainLayersArgs& args, const Context& context) {
  const Check check = check_plain_layers(args);
  const auto steps = [&](Pipeline& pipeline) {
    TensorView hidden = tokens_of_batch(args.hidden);
    const Index tokens = hidden.shape[0];
    for (Index i = 0; const PlainLayer& layer : args.layers) {
      const TensorView out = tokens_of_batch(args.out).narrow(0, tokens * i++, tokens);
      const auto stages = [&](int /*thread*/) { layer_steps(pipeline, args, layer, hidden, out); };
      const MlpWeights& mlp = layer.mlp;
      cpu::StepWeights({&layer.q, &layer.k, &layer.v, &layer.o, &mlp.gate, &mlp.up, &mlp.down})
          .hold_threads_for(tokens, pipeline.is_running() ? pipeline.threads() : 1,
                            cpu::ThreadBody::of(stages));
      hidden = out;
    }
  };
  Pipeline::run(check, context, steps, [&] {
    for (const PlainLayer& layer : args.layers) {
      check.results(
          {{"out", args.out}},
          {{"hidden", args.hidden}, {"k_cache", layer.k_cache}, {"v_cache", layer.v_cache}});
    }
  });
}

}  // namespace latenta
