#include "cuda/matmul/gemm.cuh"
#include "cuda/ops/kernels.hpp"

namespace latenta::cuda {
namespace {

template <typename Args>
void run(const Args& args, const Launch& launch) {
  run_gemms(Gpu(launch), {matmul_of(args), args.out});
}

}  // namespace

constinit const Kernel<BmmTransposeArgs> kBmmTranspose{run};
constinit const Kernel<BmmTransposeFp8Args> kBmmTransposeFp8{run};

}  // namespace latenta::cuda
