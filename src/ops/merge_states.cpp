#include "latenta/merge_states.hpp"

#include "core/overlap.hpp"
#include "ops/checks/check.hpp"
#include "ops/launch.hpp"

namespace latenta {
namespace {

Check check_shapes(const MergeStatesArgs& args) {
  const Check check("merge_states", {"out", args.out});
  check.that(!args.outs.empty(), "outs must hold at least one state, got none");
  check.that(args.lses.size() == args.outs.size(), "lses must hold as many tensors as outs, ",
             args.outs.size(), ", got ", args.lses.size());
  const TensorView& first = args.outs.front();
  check.values({"outs[0]", first}, {{"T"}, {"H"}, {"D"}});
  const Dim tokens{"T", first.shape[0]};
  const Dim heads{"H", first.shape[1]};
  const Dim width{"D", first.shape[2]};
  for (std::size_t i = 0; i < args.outs.size(); ++i) {
    check.values({message("outs[", i, "]"), args.outs[i]}, {tokens, heads, width});
    check.exactly(DType::kFloat32, {message("lses[", i, "]"), args.lses[i]}, {tokens, heads});
  }
  check.values({"out", args.out}, {tokens, heads, width});
  check.exactly(DType::kFloat32, {"lse", args.lse}, {tokens, heads});
  check.exactly(DType::kFloat32, {"sink", args.sink}, {heads});
  return check;
}

}  // namespace

void merge_states(const MergeStatesArgs& args, const Context& context) {
  const Check check = check_shapes(args);
  const Named out{"out", args.out};
  const Named lse{"lse", args.lse};
  check.results({out, lse}, {{"sink", args.sink}});
  for (std::size_t i = 0; i < args.outs.size(); ++i) {
    if (!same_elements(args.out, args.outs[i]))
      check.disjoint(out, {"a part of outs", args.outs[i]});
    if (!same_elements(args.lse, args.lses[i]))
      check.disjoint(lse, {"a part of lses", args.lses[i]});
    check.disjoint(out, {"lses", args.lses[i]});
    check.disjoint(lse, {"outs", args.outs[i]});
  }
  launch(check, &KernelTable::merge_states, args, context);
}

std::size_t workspace_size(const MergeStatesArgs& args, const Context& context) {
  return scratch_size(check_shapes(args), &KernelTable::merge_states, args, context);
}

}  // namespace latenta
