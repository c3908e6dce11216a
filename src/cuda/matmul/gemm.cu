#include <algorithm>

#include "cuda/matmul/cublas.hpp"
#include "cuda/matmul/gemm_mma.cuh"

namespace latenta::cuda {
namespace {

struct GemmPair {
  TiledGemm gemms[2];
};

template <typename Tile>
__global__ void __launch_bounds__(Tile::kThreads, Tile::kResident)
    mma_gemm_kernel(const __grid_constant__ GemmPair pair) {
  const auto block = static_cast<int>(blockIdx.x);
  const bool second = block >= pair.gemms[0].blocks;
  Tile::run(pair.gemms[second ? 1 : 0],
            second ? block - static_cast<int>(pair.gemms[0].blocks) : block);
}

template <bool kDenseAlongK>
void run_tile(const Gpu& gpu, int tile, const Gemm& first, const std::optional<Gemm>& second) {
  const GemmTile& shape = kGemmTiles[tile];
  const GemmPair pair{{TiledGemm(first, shape.rows, shape.columns),
                       second ? TiledGemm(*second, shape.rows, shape.columns) : TiledGemm()}};
  const Grid grid{pair.gemms[0].blocks + pair.gemms[1].blocks, shape.threads(),
                  shape.shared_bytes(first.b_scales.has_value())};
  with_gemm_tile<kDenseAlongK>(first.a.dtype, tile, [&]<DType kType, int kTile>() {
    if constexpr (kType != DType::kInt8) {
      if (first.b_scales)
        return gpu.run(mma_gemm_kernel<MmaGemm<kType, kTile, kDenseAlongK, true>>, grid, pair);
    }
    gpu.run(mma_gemm_kernel<MmaGemm<kType, kTile, kDenseAlongK>>, grid, pair);
  });
}

void run_tile(const Gpu& gpu, int tile, const Gemm& first, const std::optional<Gemm>& second) {
  (first.dense_along_k() ? run_tile<true> : run_tile<false>)(gpu, tile, first, second);
}

bool suits_cublas(const Gpu& gpu, const Gemm& gemm) {
  const bool plain = gemm.a.shape[1] == 1 && !gemm.bias && !gemm.row_scale && !gemm.gained &&
                     size_of(gemm.b.dtype) > 1 && gemm.a.dtype == gemm.b.dtype;
  const bool suits = plain && !is_deep(gemm) &&
                     (gemm.a.shape[0] >= kCublasTokens || gemm.a.dtype == DType::kFloat32) &&
                     cublas_takes(gpu, gemm, gemm.out);
  return decide(Decision::kCublas, suits || codes_suit_cublas(gpu, gemm) ? 1 : 0) != 0;
}

/// Whether the tensor-core kernel can apply the product's scales.
bool scales_suit(const Gemm& gemm) {
  if (gemm.integers) return gemm.dense_along_k();
  if (gemm.b_scales && gemm.b_scales->rows_along_k)
    return !gemm.dense_along_k() && gemm.out.dtype == gemm.a.dtype;
  return gemm.a_group % kScaleStretch == 0;
}

void run_gemm(const Gpu& gpu, const Gemm& gemm) {
  if (suits_cublas(gpu, gemm) &&
      (size_of(gemm.b.dtype) == 1 ? multiply_codes_with_cublas(gpu, gemm)
                                  : multiply_with_cublas(gpu, gemm, gemm.out)))
    return;
  if (const std::optional<int> tile = tile_for(gemm, gpu.limits())) {
    run_tile(gpu, *tile, gemm, std::nullopt);
  } else {
    run_general(gpu, gemm);
  }
}

}  // namespace

/// Tensor cores truncate each term of a sum, in cuBLAS too: on sm_80 to sm_89 they lose up to
/// 1.25 * 2^-24 of the sum for each. Into float32 and bfloat16, these depths keep the error bound
/// even then. Into float16 they keep it for terms of one sign that lose two fifths of that.
bool is_deep(const Gemm& gemm) {
  const DType rounded = gemm.intermediate ? gemm.a.dtype : gemm.out.dtype;
  const Index most = rounded == DType::kFloat32 ? 256 : rounded == DType::kFloat16 ? 16384 : 32768;
  return size_of(gemm.b.dtype) == 2 && gemm.a.shape[2] > most;
}

std::optional<int> best_tile(const Gemm& gemm, const DeviceLimits& limits) {
  if (gemm.a.dtype == DType::kFloat32 || !scales_suit(gemm) ||
      !rows_are_aligned(gemm.a, 2, kChunk) ||
      !rows_are_aligned(gemm.b, gemm.dense_along_k() ? 1 : 2, kChunk)) {
    return std::nullopt;
  }
  return choose_gemm({.tokens = gemm.a.shape[0],
                      .heads = gemm.a.shape[1],
                      .columns = gemm.b.shape[2],
                      .dense_along_k = gemm.dense_along_k(),
                      .deep = is_deep(gemm),
                      .scaled = gemm.b_scales.has_value()},
                     limits);
}

std::optional<int> tile_for(const Gemm& gemm, const DeviceLimits& limits) {
  const int tile = decide(Decision::kGemmTile, best_tile(gemm, limits).value_or(kGeneral));
  return tile == kGeneral ? std::nullopt : std::optional(tile);
}

void run_gemms(const Gpu& gpu, const Gemm& first, const std::optional<Gemm>& second) {
  if (second && !suits_cublas(gpu, first) && !suits_cublas(gpu, *second) &&
      first.dense_along_k() == second->dense_along_k() && first.a.dtype == second->a.dtype &&
      first.b.dtype == second->b.dtype) {
    const std::optional<int> tile = tile_for(first, gpu.limits());
    const std::optional<int> other = tile_for(*second, gpu.limits());
    // Only the largest tile gains more over a smaller one than a launch costs.
    if (tile && other && (*tile == 0) == (*other == 0))
      return run_tile(gpu, std::max(*tile, *other), first, second);
  }
  run_gemm(gpu, first);
  if (second) run_gemm(gpu, *second);
}

}  // namespace latenta::cuda
