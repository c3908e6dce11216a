#include <algorithm>

#include "core/arena.hpp"
#include "cuda/matmul/gemm.cuh"
#include "cuda/ops/kernels.hpp"

namespace latenta::cuda {
namespace {

/// Tokens that are quantised together; it bounds the scratch memory.
constexpr Index kStageTokens = 2048;

QuantisedRows scratch_for(Arena& arena, const ProjectArgs& args) {
  return take_quantised_rows(arena, args.head_rows ? 0 : std::min(kStageTokens, args.x.shape[0]),
                             args.projection);
}

void run(const ProjectArgs& args, const Launch& launch) {
  const Gpu gpu(launch);
  Arena arena(launch.workspace);
  const QuantisedRows quantised = scratch_for(arena, args);
  for_each_product(args, kStageTokens, quantised, [&](const ProjectStretch& stretch) {
    begin_stretch();
    if (stretch.matmul.integers) quantise_input(gpu, stretch.input, args.projection, quantised);
    run_gemms(gpu, {stretch.matmul, stretch.out});
  });
}

std::size_t scratch_size(const ProjectArgs& args, const Launch& /*launch*/) {
  Arena arena;
  scratch_for(arena, args);
  return arena.used() == 0 ? 0 : arena.workspace_size();
}

}  // namespace

constinit const Kernel<ProjectArgs> kProject{run, scratch_size};

}  // namespace latenta::cuda
