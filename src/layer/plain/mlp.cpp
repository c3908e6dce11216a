#include <algorithm>
#include <numeric>

#include "core/matmul.hpp"
#include "cpu/matmul/step_weights.hpp"
#include "cpu/threads/parallel.hpp"
#include "layer/plain/steps.hpp"

namespace latenta {
namespace {

/// Tokens whose sums over experts are held together. Each stretch reads the weights again.
constexpr Index kRoutedTokens = 4096;

template <typename Form, typename Visit>
void each_tensor(Form& projection, const Visit& visit) {
  visit(projection.weight);
  for (auto* member : {&projection.bias, &projection.scale, &projection.input_scale,
                       &projection.input_offset, &projection.int_bias}) {
    if (*member) visit(**member);
  }
}

MlpWeights weights_of_expert(MlpWeights mlp, Index expert) {
  for (Projection* projection : {&mlp.gate, &mlp.up, &mlp.down}) {
    each_tensor(*projection, [expert](TensorView& tensor) {
      tensor.data = tensor.at(expert);
      std::shift_left(tensor.shape.begin(), tensor.shape.end(), 1);
      std::shift_left(tensor.strides.begin(), tensor.strides.end(), 1);
      --tensor.rank;
    });
  }
  return mlp;
}

/// Returns the outputs of a projection, whatever axes come before its matrix.
Index outputs_of(const Projection& projection) {
  return projection.weight.shape.at(std::clamp(projection.weight.rank - 2, 0, 1));
}

Check check_mlp(const MlpArgs& args) {
  const Check check("gated_mlp", {"x", args.x});
  check.that(args.x.device == Device::kCpu, "x must be on the CPU, got ", name_of(args.x.device));
  check.values({"x", args.x}, {{"T"}, {"D"}});
  const Dim tokens{"T", args.x.shape[0]};
  check.values({"out", args.out}, {tokens, {"N", outputs_of(args.mlp.down)}});
  if (!args.routing) return check;
  check.indices({"routing.experts", args.routing->experts}, {tokens, {"k"}});
  check.values({"routing.weights", args.routing->weights},
               {tokens, {"k", args.routing->experts.shape[1]}});
  const Index experts = args.mlp.gate.weight.shape[0];
  for (const Projection* projection : {&args.mlp.gate, &args.mlp.up, &args.mlp.down}) {
    each_tensor(*projection, [&](const TensorView& tensor) {
      check.that(tensor.rank >= 2 && tensor.rank <= 3 && tensor.shape[0] == experts && experts > 0,
                 "each tensor of mlp must have a first axis of the same experts, got ",
                 tensor.shape[0], " and ", experts);
    });
  }
  return check;
}

void check_choices(const Check& check, const TensorView& chosen, Index experts) {
  for (Index t = 0; t < chosen.shape[0]; ++t) {
    for (Index j = 0; j < chosen.shape[1]; ++j) {
      check.that(index_at(chosen, t, j) < experts, "routing.experts must be below ", experts,
                 ", got ", index_at(chosen, t, j));
    }
  }
}

/// Lists the choices t * k + j by their experts. Those of expert e end at `ends[e]`.
void sort_choices(const TensorView& chosen, std::span<Index> ends, Index* choices) {
  const Index each = chosen.shape[1];
  const auto for_each_choice = [&](const auto& visit) {
    for (Index i = 0; i < chosen.size(); ++i) {
      if (const Index expert = index_at(chosen, i / each, i % each); expert >= 0) visit(expert, i);
    }
  };
  std::ranges::fill(ends, 0);
  for_each_choice([&](Index expert, Index /*choice*/) { ++ends[expert]; });
  std::exclusive_scan(ends.begin(), ends.end(), ends.begin(), Index{0});
  for_each_choice([&](Index expert, Index choice) { choices[ends[expert]++] = choice; });
}

/// Adds one expert's results to the sums of the tokens that chose it.
void expert_steps(Pipeline& pipeline, const TensorView& x, const MlpWeights& mlp,
                  AddChosenArgs adding) {
  const Pipeline::Scope scope(pipeline);
  const Index count = adding.choices.shape[0];
  const TensorView inputs = pipeline.take(x.dtype, {count, x.shape[1]});
  adding.rows = pipeline.take(DType::kFloat32, {count, adding.sums.shape[1]});
  if (pipeline.is_running()) {
    const Index bytes = x.shape[1] * size_of(x.dtype);
    const int threads = cpu::threads_for(static_cast<double>(count * bytes), pipeline.threads());
    cpu::parallel_for(count, threads, [&](Index i, int /*thread*/) {
      const Index token = index_at(adding.choices, i) / adding.weights.shape[1];
      std::copy_n(x.at(token), bytes, inputs.at(i));
    });
  }
  plain::mlp_steps(pipeline, inputs, mlp, adding.rows);
  pipeline.call(&KernelTable::add_chosen, adding);
}

/// The experts take turns, and all threads share each one's weights. A token's results are added in
/// the order of its experts' numbers.
void routed_steps(Pipeline& pipeline, const MlpArgs& args, const Routing& routing, Range tokens) {
  const Pipeline::Scope scope(pipeline);
  const auto own = [&](const TensorView& rows) {
    return rows.narrow(0, tokens.begin, tokens.size());
  };
  const TensorView chosen = own(routing.experts);
  const Index experts = args.mlp.gate.weight.shape[0];
  const TensorView ends = pipeline.take(DType::kInt64, {experts});
  const TensorView choices = pipeline.take(DType::kInt64, {chosen.size()});
  const TensorView sums = pipeline.take(DType::kFloat32, {tokens.size(), args.out.shape[1]});
  const auto run_expert = [&](const MlpWeights& mlp, Index first, Index count) {
    expert_steps(pipeline, own(args.x), mlp,
                 {.choices = choices.narrow(0, first, count),
                  .weights = own(routing.weights),
                  .sums = sums});
  };
  if (!pipeline.is_running()) {  // All experts have one shape, and most rows need the most memory.
    return run_expert(weights_of_expert(args.mlp, 0), 0,
                      std::min(chosen.size(), plain::kMlpTokens));
  }
  sort_choices(chosen, {static_cast<Index*>(ends.data), static_cast<std::size_t>(experts)},
               static_cast<Index*>(choices.data));
  std::fill_n(static_cast<float*>(sums.data), sums.size(), 0.0F);
  for (Index expert = 0, first = 0; expert < experts; first = index_at(ends, expert++)) {
    in_stretches(index_at(ends, expert) - first, plain::kMlpTokens, [&](Range rows) {
      run_expert(weights_of_expert(args.mlp, expert), first + rows.begin, rows.size());
    });
  }
  pipeline.call(&KernelTable::add_norm, {.source = sums, .sum = own(args.out)});
}

void all_mlp_steps(Pipeline& pipeline, const MlpArgs& args) {
  in_stretches(args.x.shape[0], args.routing ? kRoutedTokens : plain::kMlpTokens, [&](Range rows) {
    if (args.routing) return routed_steps(pipeline, args, *args.routing, rows);
    plain::mlp_steps(pipeline, args.x.narrow(0, rows.begin, rows.size()), args.mlp,
                     args.out.narrow(0, rows.begin, rows.size()));
  });
}

}  // namespace

void plain::mlp_steps(Pipeline& pipeline, const TensorView& x, const MlpWeights& mlp,
                      const TensorView& out) {
  const Pipeline::Scope scope(pipeline);
  const auto take = [&](DType dtype) {
    return pipeline.take(dtype, {x.shape[0], mlp.gate.weight.shape[0]});
  };
  const GateRowsArgs gating{take(DType::kFloat32), take(DType::kFloat32), mlp.gating,
                            take(x.dtype)};
  project_rows(pipeline, x, mlp.gate, gating.gate);
  project_rows(pipeline, x, mlp.up, gating.up);
  pipeline.call(&KernelTable::gate_rows, gating);
  project_rows(pipeline, gating.out, mlp.down, out);
}

void gated_mlp(const MlpArgs& args, const Context& context) {
  const Check check = check_mlp(args);
  const auto check_values = [&] {
    check.results({{"out", args.out}}, {{"x", args.x}});
    if (args.routing) check_choices(check, args.routing->experts, args.mlp.gate.weight.shape[0]);
  };
  const auto steps = [&](Pipeline& pipeline) {
    const auto stages = [&](int /*thread*/) { all_mlp_steps(pipeline, args); };
    if (!pipeline.is_running()) return stages(0);
    const MlpWeights& mlp = args.mlp;
    if (args.routing) {
      const double work = static_cast<double>(args.routing->experts.size()) *
                          static_cast<double>(weights_of_expert(mlp, 0).gate.weight.size());
      return cpu::hold_threads(cpu::threads_for(work, pipeline.threads()), {},
                               cpu::ThreadBody::of(stages));
    }
    cpu::StepWeights({&mlp.gate, &mlp.up, &mlp.down})
        .hold_threads_for(args.x.shape[0], pipeline.threads(), cpu::ThreadBody::of(stages));
  };
  Pipeline::run(check, context, steps, check_values);
}

}  // namespace latenta
