#include <algorithm>

#include "core/arena.hpp"
#include "cuda/matmul/gemm.cuh"
#include "cuda/ops/kernels.hpp"

namespace latenta::cuda {
namespace {

/// Tokens that are quantised together; it bounds the scratch memory.
constexpr Index kStageTokens = 2048;

struct Scratch {
  Scratch(Arena& arena, const ProjectArgs& args)
      : quantised(take_quantised_rows(
            arena, args.head_rows ? 0 : std::min(kStageTokens, args.x.shape[0]), args.projection)),
        for_cublas(args.x.shape[1] == 1 ? take_for_cublas(arena, args.x.shape[0], {args.projection})
                                        : nullptr) {}

  QuantisedRows quantised;
  std::byte* for_cublas;
};

void run(const ProjectArgs& args, const Launch& launch) {
  const Gpu gpu(launch);
  Arena arena(launch.workspace);
  const Scratch scratch(arena, args);
  const QuantisedRows& quantised = scratch.quantised;
  for_each_product(args, kStageTokens, quantised, [&](const ProjectStretch& stretch) {
    begin_stretch();
    if (stretch.matmul.integers) quantise_input(gpu, stretch.input, args.projection, quantised);
    Gemm gemm{stretch.matmul, stretch.out};
    gemm.scratch = scratch.for_cublas;
    run_gemms(gpu, gemm);
  });
}

std::size_t scratch_size(const ProjectArgs& args, const Launch& /*launch*/) {
  Arena arena;
  const Scratch scratch(arena, args);
  return arena.used() == 0 ? 0 : arena.workspace_size();
}

}  // namespace

constinit const Kernel<ProjectArgs> kProject{run, scratch_size};

}  // namespace latenta::cuda
