#include "cpu/matmul/gemm.hpp"
#include "cpu/ops/kernels.hpp"

namespace latenta::cpu::LATENTA_ISA {
namespace {

template <typename Args>
GemmScratch scratch_for(Arena& arena, const Args& args, int threads) {
  return {arena,
          threads,
          {.tokens = args.a.shape[0],
           .weights = args.b.size(),
           .packed = matmul_of(args).packed,
           .strips = strips_of(args.b, 3).run > 0}};
}

template <typename Args>
void run(const Args& args, const Launch& launch) {
  Arena arena(launch.workspace);
  const StoreSink sink(args.out);
  Gemm gemm{matmul_of(args), &sink};
  gemm.b = without_strips(args.b, 3);
  gemm.strips = strips_of(args.b, 3);
  scratch_for(arena, args, launch.threads).run({&gemm, 1});
}

template <typename Args>
std::size_t scratch_size(const Args& args, const Launch& launch) {
  Arena arena;
  scratch_for(arena, args, launch.threads);
  return arena.workspace_size();
}

}  // namespace

constinit const Kernel<BmmTransposeArgs> kBmmTranspose{run, scratch_size};
constinit const Kernel<BmmTransposeFp8Args> kBmmTransposeFp8{run, scratch_size};

}  // namespace latenta::cpu::LATENTA_ISA
