#include <algorithm>

#include "cpu/load/quantise.hpp"
#include "cpu/matmul/gemm.hpp"
#include "cpu/ops/kernels.hpp"

namespace latenta::cpu::LATENTA_ISA {
namespace {

/// Tokens that are quantised together; it bounds the scratch memory.
constexpr Index kQuantisedTokens = 512;

struct ProjectScratch {
  ProjectScratch(Arena& arena, const ProjectArgs& args, int threads)
      : quantised(take_quantised_rows(
            arena, args.head_rows ? 0 : std::min(kQuantisedTokens, args.x.shape[0]),
            args.projection)),
        gemm(arena, threads,
             {.tokens = args.x.shape[0],
              .weights = args.projection.weight.size(),
              .packed = args.projection.packed}) {}

  QuantisedRows quantised;
  GemmScratch gemm;
};

void run(const ProjectArgs& args, const Launch& launch) {
  Arena arena(launch.workspace);
  const ProjectScratch scratch(arena, args, launch.threads);
  for_each_product(args, kQuantisedTokens, scratch.quantised, [&](const ProjectStretch& stretch) {
    if (stretch.matmul.integers)
      quantise_input(stretch.input, args.projection, scratch.quantised, launch.threads);
    const StoreSink sink(stretch.out);
    const Gemm gemm{stretch.matmul, &sink, 1, args.out.dtype == DType::kBFloat16};
    scratch.gemm.run({&gemm, 1});
  });
}

std::size_t scratch_size(const ProjectArgs& args, const Launch& launch) {
  Arena arena;
  const ProjectScratch scratch(arena, args, launch.threads);
  return arena.workspace_size();
}

}  // namespace

constinit const Kernel<ProjectArgs> kProject{run, scratch_size};

}  // namespace latenta::cpu::LATENTA_ISA
