#include "latenta/topk_indices.hpp"

#include <limits>

#include "ops/checks/check.hpp"
#include "ops/checks/host_indices.hpp"
#include "ops/launch.hpp"

namespace latenta {
namespace {

Check check_shapes(const TopkIndicesArgs& args) {
  const Check check("topk_indices", {"scores", args.scores});
  check.values({"scores", args.scores}, {{"T"}, {"N"}});
  check.that(args.scores.shape[1] <= std::numeric_limits<std::int32_t>::max(),
             "scores must have fewer than 2^31 columns, got ", args.scores.shape[1]);
  const Dim tokens{"T", args.scores.shape[0]};
  check.indices({"lengths", args.lengths}, {tokens});
  check.exactly(DType::kInt32, {"out", args.out}, {tokens, {"k"}});
  return check;
}

}  // namespace

void topk_indices(const TopkIndicesArgs& args, const Context& context) {
  const Check check = check_shapes(args);
  check.results({{"out", args.out}}, {{"scores", args.scores}, {"lengths", args.lengths}});
  if (HostIndices host(check, context); host.readable()) {
    const TensorView lengths = host(args.lengths);
    check.lengths({"lengths", lengths}, args.scores.shape[1]);
  }
  launch(check, &KernelTable::topk_indices, args, context);
}

std::size_t workspace_size(const TopkIndicesArgs& args, const Context& context) {
  return scratch_size(check_shapes(args), &KernelTable::topk_indices, args, context);
}

}  // namespace latenta
