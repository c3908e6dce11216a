// The parts of mla_preprocess that other files launch.
#pragma once

#include "cuda/attention/attention.cuh"
#include "cuda/load/rows.cuh"
#include "cuda/matmul/gemm.cuh"

namespace latenta::cuda {

inline constexpr int kRowThreads = 128;

/// A warp normalises a token's c_q.
struct QueryNorm {
  RowNorm norm;
  Strided c_q;
  Strided q_inner;
  Strided exact;  ///< If present, it gets the same in float32
  Index tokens;
  Strided query_scale{};
  Strided factors{};  ///< If present, it gets 1 / rms(c_q), times any `query_scale`
};

void run_query_norm(const Gpu& gpu, const QueryNorm& norm);

/// Says whether `run_norm_beside` takes this product.
bool can_norm_beside(const Gpu& gpu, const Gemm& gemm);

/// Runs both in one launch, so the product must not need the norm's results.
void run_norm_beside(const Gpu& gpu, const Gemm& gemm, const QueryNorm& norm);

/// If `attention` is given, one more block of the last launch plans it.
void preprocess(const MlaPreprocessArgs& args, const Launch& launch, const Attention* attention);

}  // namespace latenta::cuda
