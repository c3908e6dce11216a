// The norm between the two projections of the queries. It is linear but for one factor for each
// token, so a later launch may apply that factor, and the second projection need not wait for it.
#include "cuda/matmul/gemm_mma.cuh"
#include "cuda/ops/preprocess.cuh"

namespace latenta::cuda {
namespace {

LATENTA_DEVICE void normalise(const QueryNorm& p) {
  const Index token = grid_warp();
  if (token >= p.tokens) return;
  const TypedRow source{p.c_q.dtype, p.c_q.at(token)};
  p.norm.apply(source, 1, {p.q_inner.dtype, p.q_inner.at(token)});
  if (p.exact.present) p.norm.apply(source, 1, {DType::kFloat32, p.exact.at(token)});
  if (!p.factors.present) return;
  const float factor =
      p.norm.inverse_of(source) * (p.query_scale.present ? p.query_scale.number(token) : 1);
  if (lane_id() == 0) p.factors.number(token) = factor;
}

__global__ void __launch_bounds__(kRowThreads, 4)
    query_norm_kernel(const __grid_constant__ QueryNorm p) {
  normalise(p);
}

struct NormAndProduct {
  QueryNorm norm;
  TiledGemm gemm;
  int norm_blocks;
};

template <typename Tile>
__global__ void __launch_bounds__(kRowThreads, Tile::kResident)
    norm_and_product_kernel(const __grid_constant__ NormAndProduct p) {
  static_assert(Tile::kThreads == kRowThreads);
  const int block = static_cast<int>(blockIdx.x) - p.norm_blocks;
  if (block < 0) {
    normalise(p.norm);
  } else {
    Tile::run(p.gemm, block);
  }
}

Index blocks_for(const QueryNorm& norm) { return ceil_div(norm.tokens, kRowThreads / kWarp); }

template <int kTile>
void launch(const Gpu& gpu, const Gemm& gemm, const QueryNorm& norm) {
  constexpr GemmTile kShape = kGemmTiles[kTile];
  const NormAndProduct both{norm, TiledGemm(gemm, kShape.rows, kShape.columns),
                            static_cast<int>(blocks_for(norm))};
  const bool scaled = gemm.b_scales.has_value();
  gpu.run(scaled ? norm_and_product_kernel<MmaGemm<DType::kBFloat16, kTile, true, true>>
                 : norm_and_product_kernel<MmaGemm<DType::kBFloat16, kTile, true>>,
          {both.norm_blocks + both.gemm.blocks, kRowThreads, kShape.shared_bytes(scaled)}, both);
}

}  // namespace

void run_query_norm(const Gpu& gpu, const QueryNorm& norm) {
  gpu.run(query_norm_kernel, {blocks_for(norm), kRowThreads}, norm);
}

bool can_norm_beside(const Gpu& gpu, const Gemm& gemm) {
  // float16 lacks the range for rows that are not normalised.
  const std::optional<int> tile = best_tile(gemm, gpu.limits());
  return gemm.a.dtype == DType::kBFloat16 && !gemm.bias && gemm.dense_along_k() &&
         gemm.a.shape[0] < kCublasTokens && tile && kGemmTiles.at(*tile).threads() == kRowThreads;
}

void run_norm_beside(const Gpu& gpu, const Gemm& gemm, const QueryNorm& norm) {
  (tile_for(gemm, gpu.limits()) == 1 ? launch<1> : launch<2>)(gpu, gemm, norm);
}

}  // namespace latenta::cuda
