#include "cpu/blocks/gemm.hpp"
#include "cpu/kernels/kernels.hpp"

namespace latenta::cpu::LATENTA_ISA {
namespace {

GemmScratch scratch_for(Arena& arena, const TensorView& a, int threads) {
  return {arena, threads, {.tokens = a.shape[0], .column_unit = 1}};
}

template <typename Args>
void run(const Args& args, const Launch& launch) {
  Arena arena(launch.workspace);
  const StoreSink sink(args.out);
  const Gemm gemm{matmul_of(args), &sink};
  run_gemms({&gemm, 1}, scratch_for(arena, args.a, launch.threads), launch.threads);
}

template <typename Args>
std::size_t scratch_size(const Args& args, const Launch& launch) {
  Arena arena;
  scratch_for(arena, args.a, launch.threads);
  return arena.workspace_size();
}

}  // namespace

constinit const Kernel<BmmTransposeArgs> kBmmTranspose{run, scratch_size};
constinit const Kernel<BmmTransposeFp8Args> kBmmTransposeFp8{run, scratch_size};

}  // namespace latenta::cpu::LATENTA_ISA
