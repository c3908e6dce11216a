// A layer's decode step from hidden states to values, in five launches. The plan of attention runs
// beside the absorption, and the blocks that project the values first merge the rows that they
// read.
#include "cuda/attention/attention_merge.cuh"
#include "cuda/matmul/gemm_mma.cuh"
#include "cuda/ops/kernels.hpp"
#include "cuda/ops/preprocess.cuh"

namespace latenta::cuda {
namespace {

/// Each block of a head merges all of that head's rows, so wide tiles repeat the least work.
constexpr int kTile = 1;
constexpr int kRows = kGemmTiles[kTile].rows;
constexpr int kColumns = kGemmTiles[kTile].columns;
constexpr int kThreads = kGemmTiles[kTile].threads();

struct MergeAndProduct {
  Attention attention;
  TiledGemm gemm;
};

/// Blocks that share a row all write the same bits to it.
LATENTA_DEVICE void merge_rows(const Attention& a, TilePlace place) {
  const int columns = 8 * a.merging_lanes;
  const int across = parts_of(a.value_width, columns);
  for (int item = warp_id(); item < a.sequences * across; item += kThreads / kWarp) {
    const SequencePlan plan = a.plans[item / across];
    const int first = place.token - plan.first_token;
    const int end = plan.splits > 1 ? lesser(first + kRows, plan.tokens) : 0;
    for (int token = greater(first, 0); token < end; ++token)
      merge_columns(a, plan, token * a.heads + place.head, item % across * columns);
  }
}

template <typename Tile>
__global__ void __launch_bounds__(kThreads, Tile::kResident)
    merge_and_product_kernel(const __grid_constant__ MergeAndProduct p) {
  const auto block = static_cast<int>(blockIdx.x);
  merge_rows(p.attention, p.gemm.place_of<kRows, kColumns>(block));
  sync_block();
  Tile::run(p.gemm, block);
}

template <DType kType>
void merge_and_multiply(const Gpu& gpu, const Attention& a, const Gemm& gemm) {
  MergeAndProduct both{a, TiledGemm(gemm, kRows, kColumns)};
  both.attention.merging_lanes = merging_lanes(a, a.tokens, kThreads / kWarp);
  const bool scaled = gemm.b_scales.has_value();
  gpu.run(scaled ? merge_and_product_kernel<MmaGemm<kType, kTile, true, true>>
                 : merge_and_product_kernel<MmaGemm<kType, kTile, true>>,
          {both.gemm.blocks, kThreads, kGemmTiles[kTile].shared_bytes(scaled)}, both);
}

void merge_and_project(const Gpu& gpu, const Attention& a, const ProjectArgs& values) {
  const Gemm gemm{matmul_of(values.x, values.projection, values.head_rows.value_or(HeadRows{}),
                            values.out.shape[2]),
                  values.out};
  if (decide(a.partial_rows > 0 && gemm.dense_along_k() && best_tile(gemm, gpu.limits()))) {
    (gemm.a.dtype == DType::kBFloat16 ? merge_and_multiply<DType::kBFloat16>
                                      : merge_and_multiply<DType::kFloat16>)(gpu, a, gemm);
    return;
  }
  if (a.partial_rows > 0) run_merge(gpu, a);
  run_gemms(gpu, gemm);
}

std::size_t scratch_size(const DecodeStepCall& call, const Launch& launch) {
  return kMlaPreprocess.workspace_size(call.preprocess, launch) +
         kAttention.workspace_size(call.attention, launch);
}

void run(const DecodeStepCall& call, const Launch& launch) {
  begin_stretch();
  const Gpu gpu(launch);
  Arena arena(launch.workspace);
  AttentionSetup setup(call.attention, gpu.limits(), arena);
  setup.attention.error_word = gpu.error_word();
  Launch own = launch;
  own.workspace = arena.take<std::byte>(0);
  preprocess(call.preprocess, own, &setup.attention);
  setup.attend(gpu);
  merge_and_project(gpu, setup.attention, call.values);
}

}  // namespace

constinit const Kernel<DecodeStepCall> kDecodeStep{run, scratch_size};

}  // namespace latenta::cuda
