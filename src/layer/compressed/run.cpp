// The entry points of a compressed layer.
#include "cpu/matmul/step_weights.hpp"
#include "layer/common/rows.hpp"
#include "layer/compressed/check.hpp"
#include "layer/compressed/stages.hpp"

namespace latenta {
namespace {

using stages::CompressedStages;
using stages::rows_of;

/// Calls `body(rows)` for stretches of tokens whose queries, 64 KB each in V4-Flash, are alive at
/// once. A CPU's products take 256 tokens at a time anyway.
template <typename Body>
void in_chunks(Pipeline& pipeline, Index tokens, const Body& body) {
  in_stretches(tokens, pipeline.is_on_cpu() ? 256 : 2048, [&](Range rows) {
    const Pipeline::Scope scope(pipeline);
    body(rows);
  });
}

CompressedQueries some_of(const CompressedQueries& all, Range rows) {
  CompressedQueries some{rows_of(all.q, rows)};
  if (all.index_q) some.index_q = rows_of(*all.index_q, rows);
  if (all.index_weights) some.index_weights = rows_of(*all.index_weights, rows);
  return some;
}

TensorView take_like(Pipeline& pipeline, const TensorView& heads) {
  return pipeline.take(heads.dtype, {heads.shape[0], heads.shape[1], heads.shape[2]});
}

void steps(Pipeline& pipeline, const CompressedPrepareArgs& args) {
  const Index tokens = args.hidden.shape[0];
  const CompressedStages stage(pipeline, args.layer, args.step, args.hidden);
  stage.write_caches(args.hidden);
  stage.project_queries({0, tokens}, args.hidden, args.queries);
}

void steps(Pipeline& pipeline, const CompressedAttendArgs& args) {
  const CompressedStages stage(pipeline, args.layer, args.step, args.queries.q);
  in_chunks(pipeline, args.values.shape[0], [&](Range rows) {
    stage.attend(rows, some_of(args.queries, rows), rows_of(args.values, rows));
  });
}

void steps(Pipeline& pipeline, const CompressedProjectOutArgs& args) {
  in_chunks(pipeline, args.values.shape[0], [&](Range rows) {
    const TensorView given = rows_of(args.values, rows);
    const TensorView copy = take_like(pipeline, given);
    stages::copy_rows(pipeline, given, copy);
    stages::project_out(pipeline, {args.weights, copy, args.cos_sin, rows_of(args.positions, rows),
                                   rows_of(args.out, rows)});
  });
}

void all_stages(Pipeline& pipeline, const CompressedRunArgs& args) {
  const CompressedStages stage(pipeline, args.layer, args.step, args.hidden);
  stage.write_caches(args.hidden);
  in_chunks(pipeline, args.hidden.shape[0], [&](Range rows) {
    const CompressedQueries queries = stage.take_queries(rows.size());
    const TensorView values = take_like(pipeline, queries.q);
    stage.project_queries(rows, rows_of(args.hidden, rows), queries);
    stage.attend(rows, queries, values);
    stages::project_out(pipeline, {args.layer.weights, values, args.step.cos_sin,
                                   rows_of(stage.positions(), rows), rows_of(args.out, rows)});
  });
}

cpu::StepWeights weights_in_order(const CompressedRunArgs& args) {
  const CompressedWeights& weights = args.layer.weights;
  const auto address = [](const auto& optional) { return optional ? &*optional : nullptr; };
  const EntryIndexerWeights* indexer = address(weights.indexer);
  const CompressorWeights* own = address(weights.compressor);
  const CompressorWeights* keys = indexer != nullptr ? address(indexer->compressor) : nullptr;
  const bool chooses = indexer != nullptr && stages::must_choose(weights, args.step);
  return {&weights.kv,
          own != nullptr ? &own->values : nullptr,
          own != nullptr ? address(own->gates) : nullptr,
          keys != nullptr ? &keys->values : nullptr,
          keys != nullptr ? address(keys->gates) : nullptr,
          &weights.q_down,
          &weights.q_up,
          chooses ? &indexer->q : nullptr,
          chooses ? &indexer->head_weights : nullptr,
          &weights.out_down,
          &weights.out_up};
}

void steps(Pipeline& pipeline, const CompressedRunArgs& args) {
  if (!pipeline.is_running() || !pipeline.is_on_cpu()) return all_stages(pipeline, args);
  const auto body = [&](int /*thread*/) { all_stages(pipeline, args); };
  weights_in_order(args).hold_threads_for(args.hidden.shape[0], pipeline.threads(),
                                          cpu::ThreadBody::of(body));
}

// Each of these checks the shapes, and then calls `body(check, check_contents)`.

template <typename Body>
auto checked(const CompressedPrepareArgs& args, const Context& context, const Body& body) {
  const Check check("compressed_prepare", {"hidden", args.hidden});
  const CompressedCheck layer(check, args.layer, args.step, args.hidden.shape[0]);
  const CompressedQueries& queries = args.queries;
  layer.hidden(args.hidden);
  layer.queries(queries);
  return body(check, [&] {
    layer.contents(
        {{"q", queries.q}, {"index_q", queries.index_q}, {"index_weights", queries.index_weights}},
        {{"hidden", args.hidden}}, context);
  });
}

template <typename Body>
auto checked(const CompressedAttendArgs& args, const Context& context, const Body& body) {
  const CompressedQueries& queries = args.queries;
  const Check check("compressed_attend", {"q", queries.q});
  const CompressedCheck layer(check, args.layer, args.step, queries.q.shape[0]);
  layer.queries(queries);
  check.values({"values", args.values},
               {{"T", queries.q.shape[0]}, {"H", queries.q.shape[1]}, {"D", layer.width()}});
  return body(check, [&] {
    layer.contents(
        {{"values", args.values}},
        {{"q", queries.q}, {"index_q", queries.index_q}, {"index_weights", queries.index_weights}},
        context);
  });
}

template <typename Body>
auto checked(const CompressedProjectOutArgs& args, const Context& context, const Body& body) {
  const Named values{"values", args.values};
  const Check check("compressed_project_out", values);
  check.values(values, {{"T"}, {"H", args.weights.heads}, {"D"}});
  const Index tokens = args.values.shape[0];
  check_output(check, args.weights, args.values.shape[2], values, {"out", args.out}, tokens);
  check.values({"cos_sin", args.cos_sin}, {{"P"}, {"R"}});
  check.that(args.cos_sin.shape[1] <= args.values.shape[2], "cos_sin must be at most ",
             args.values.shape[2], " wide, got ", args.cos_sin.shape[1]);
  check.indices({"positions", args.positions}, {{"T", tokens}});
  return body(check, [&] {
    check.results({{"out", args.out}},
                  {values, {"cos_sin", args.cos_sin}, {"positions", args.positions}});
    if (HostIndices host(check, context); host.readable())
      check.lengths({"positions", host(args.positions)}, args.cos_sin.shape[0] - 1);
  });
}

template <typename Body>
auto checked(const CompressedRunArgs& args, const Context& context, const Body& body) {
  const Named hidden{"hidden", args.hidden};
  const Check check("compressed_layer", hidden);
  const CompressedCheck layer(check, args.layer, args.step, args.hidden.shape[0]);
  layer.hidden(args.hidden);
  check_output(check, args.layer.weights, layer.width(), hidden, {"out", args.out},
               args.hidden.shape[0]);
  return body(check, [&] { layer.contents({{"out", args.out}}, {hidden}, context); });
}

template <typename Args>
void run_steps(const Args& args, const Context& context) {
  checked(args, context, [&](const Check& check, const auto& check_contents) {
    Pipeline::run(
        check, context, [&](Pipeline& pipeline) { steps(pipeline, args); }, check_contents);
  });
}

template <typename Args>
std::size_t size_of_steps(const Args& args, const Context& context) {
  return checked(args, context, [&](const Check& check, const auto& /*check_contents*/) {
    return Pipeline::size_of(check, context, [&](Pipeline& pipeline) { steps(pipeline, args); });
  });
}

}  // namespace

void prepare(const CompressedPrepareArgs& args, const Context& context) {
  run_steps(args, context);
}
void attend(const CompressedAttendArgs& args, const Context& context) { run_steps(args, context); }
void run(const CompressedRunArgs& args, const Context& context) { run_steps(args, context); }

void project_out(const CompressedProjectOutArgs& args, const Context& context) {
  run_steps(args, context);
}

std::size_t workspace_size(const CompressedPrepareArgs& args, const Context& context) {
  return size_of_steps(args, context);
}

std::size_t workspace_size(const CompressedAttendArgs& args, const Context& context) {
  return size_of_steps(args, context);
}

std::size_t workspace_size(const CompressedProjectOutArgs& args, const Context& context) {
  return size_of_steps(args, context);
}

std::size_t workspace_size(const CompressedRunArgs& args, const Context& context) {
  return size_of_steps(args, context);
}

}  // namespace latenta
