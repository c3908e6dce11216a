// One block's tile of a product, on tensor cores.
#pragma once

#include "cuda/load/shared_tile.cuh"
#include "cuda/matmul/gemm.cuh"

namespace latenta::cuda {

/// kType is that of `a`. If kScaled, `b` is 8-bit and widens to kType in shared memory, exactly,
/// and its scales multiply short sums. Only scales along k have to be rounded into the weights.
template <DType kType, int kTile, bool kDenseAlongK, bool kScaled = false>
class MmaGemm {
 public:
  static constexpr int kThreads = kGemmTiles[kTile].threads();
  /// Blocks that fit a multiprocessor's registers
  static constexpr int kResident = kScaled ? 1 : 2;

  LATENTA_DEVICE static void run(const TiledGemm& gemm, int block) {
    const TilePlace place = gemm.place_of<kRows, kColumns>(block);
    for (int i = 0; i < kStages - 1; ++i)
      start_copies(gemm, place, i * kStageValues, i * kStageBytes);
    Sums sums = {};
    int stage = 0;
    for (int k = 0; k < gemm.depth; k += kStageValues) {
      wait_for_copies<kStages - 2>();
      if constexpr (kScaled) widen(gemm, place, k, stage);
      // This stage has landed for all threads, and all are done with the one before it.
      sync_block();
      start_copies(gemm, place, k + (kStages - 1) * kStageValues,
                   stage == 0 ? kLastStage : stage - kStageBytes);
      if constexpr (kScaled) {
#pragma unroll
        for (int stretch = 0; stretch < kStretches; ++stretch) {
          Sums more = {};
          multiply<kDepthSteps / kStretches>(stage, stretch * kDepthSteps / kStretches, more);
          add_scaled(more, stage, stretch, sums);
        }
      } else if constexpr (kSumsAfresh) {
        Sums more = {};
        multiply<kDepthSteps>(stage, 0, more);
        add(more, sums);
      } else {
        multiply<kDepthSteps>(stage, 0, sums);
      }
      stage = stage == kLastStage ? 0 : stage + kStageBytes;
    }
    // The sums take the stages' place, from where whole rows are stored at once.
    sync_block();
    share(sums);
    sync_block();
    gemm.store_tile<kRows, kColumns, kSumPitch, kDepthWarps, kThreads, kIntegers>(place);
  }

 private:
  static constexpr int kRows = kGemmTiles[kTile].rows;
  static constexpr int kColumns = kGemmTiles[kTile].columns;
  static constexpr int kDepth = kGemmTiles[kTile].depth;
  static constexpr int kRowWarps = kGemmTiles[kTile].row_warps;
  static constexpr int kColumnWarps = kGemmTiles[kTile].column_warps;
  static constexpr int kDepthWarps = kGemmTiles[kTile].depth_warps;
  static constexpr int kStages = kGemmTiles[kTile].stages;
  static constexpr int kStageBytes = kGemmTiles[kTile].stage_bytes(kScaled);
  static constexpr bool kIntegers = kType == DType::kInt8;
  static constexpr int kStageValues = kIntegers ? 2 * kDepth : kDepth;
  static constexpr bool kSumsAfresh = !kIntegers && kGemmTiles[kTile].sums_afresh();
  static constexpr int kLastStage = (kStages - 1) * kStageBytes;

  // Of 16 x 16 values, a warp has so many along each axis.
  static constexpr int kRowSteps = kRows / 16 / kRowWarps;
  static constexpr int kColumnSteps = kColumns / 16 / kColumnWarps;
  static constexpr int kDepthSteps = kDepth / 16 / kDepthWarps;
  using Sums = float[kRowSteps][kColumnSteps][2][4];

  using TileA = SharedTile<kDepth>;
  using TileB = SharedTile<kDenseAlongK ? kDepth : kColumns>;
  static constexpr int kBInStage = kRows * TileA::kPitch;
  static constexpr int kBRows = kDenseAlongK ? kColumns : kDepth;
  static constexpr int kBWidth = kDenseAlongK ? kDepth : kColumns;
  static constexpr int kStretches = kDepth / kScaleStretch;
  static constexpr int kFactorsInStage = kBInStage + kBRows * TileB::kPitch;
  static constexpr int kSumPitch = kColumns + 8;
  static_assert(4 * kDepthWarps * kRows * kSumPitch <= kStages * kStageBytes);

  LATENTA_DEVICE static int first_row() { return warp_id() % kRowWarps * kRowSteps * 16; }
  LATENTA_DEVICE static int first_column() {
    return warp_id() / kRowWarps % kColumnWarps * kColumnSteps * 16;
  }
  LATENTA_DEVICE static int depth_warp() { return warp_id() / (kRowWarps * kColumnWarps); }

  template <typename Tile, int kCount, bool kWidens = false>
  LATENTA_DEVICE static void copy_rows(int tile, const std::byte* origin, Index stride, int rows,
                                       int width) {
    using Rows = RowsOfThread<kCount, kThreads>;
#pragma unroll
    for (int i = 0; i < Rows::kCount; ++i) {
      const int row = Rows::row(i);
      const int count = row < rows ? width : 0;
      if constexpr (kWidens) {
        Tile::template copy_bytes<kBWidth>(tile, row, origin + row * stride, count);
      } else {
        Tile::copy_row(tile, row,
                       Run(origin + row * stride, 0, count / (kIntegers ? kChunk : kChunkValues)));
      }
    }
  }

  /// The offset of a stretch's factor for row i, or for column i - kRows.
  LATENTA_DEVICE static int factor(int stage, int stretch, int i) {
    return stage + kFactorsInStage + 4 * (stretch * (kRows + kColumns) + i);
  }

  LATENTA_DEVICE static void copy_factors(const TiledGemm& gemm, TilePlace place, int k,
                                          int stage) {
    for (int i = thread_id(); i < kStretches * kColumns; i += kThreads) {
      const int target = factor(stage, i / kColumns, kRows + i % kColumns);
      const int at = k + i / kColumns * kScaleStretch;
      const int column = place.column + i % kColumns;
      if (gemm.b_scales.rows_along_k) {
        *shared_at<float>(target) = 1;
      } else {
        copy_word_async(target, gemm.b_scales.at(place.head, at, column),
                        at < gemm.depth && column < gemm.columns);
      }
    }
  }

  /// Brings what this thread copied to the form that is multiplied.
  LATENTA_DEVICE static void widen(const TiledGemm& gemm, TilePlace place, int k, int stage) {
    using WeightRows = RowsOfThread<kBRows, kThreads>;
#pragma unroll
    for (int i = 0; i < WeightRows::kCount; ++i) {
      const int row = WeightRows::row(i);
      TileB::template widen_bytes<kType, kBWidth>(
          gemm.b.dtype, stage + kBInStage, row, [&](int first) {
            const int column = place.column + first;
            const bool folds = !kDenseAlongK && gemm.b_scales.rows_along_k &&
                               k + row < gemm.depth && column < gemm.columns;
            return folds ? gemm.b_scales.of(place.head, k + row, column) : 1;
          });
    }
    using Rows = RowsOfThread<kRows, kThreads>;
    for (int i = 0; i < Rows::kCount * kStretches; ++i) {
      const int row = Rows::row(i / kStretches);
      const int stretch = i % kStretches;
      float scale = 1;
      if (gemm.a_group > 0) {
        scale =
            gemm.group_scale<kRowLanes>(place.token + row, place.head, k + stretch * kScaleStretch);
        Words& words = *shared_at<Words>(
            stage + TileA::offset(row, stretch * kRowLanes + lane_id() % kRowLanes));
        Words rounded = words;
#pragma unroll
        for (std::uint32_t& pair : rounded.at) {
          const Floats<2> values = widen_pair<kType>(pair);
          pair = round_pair<kType>(round_to(gemm.grid, values.at[0] / scale),
                                   round_to(gemm.grid, values.at[1] / scale));
        }
        words = rounded;
      }
      if (lane_id() % kRowLanes == 0) *shared_at<float>(factor(stage, stretch, row)) = scale;
    }
  }

  /// One group of copies, which is empty past the end.
  LATENTA_DEVICE static void start_copies(const TiledGemm& gemm, TilePlace place, int k,
                                          int stage) {
    if (k < gemm.depth) {
      const int depth = gemm.depth - k;
      const int columns = gemm.columns - place.column;
      const std::byte* b = gemm.b.at(place.head, k, place.column);
      copy_rows<TileA, kRows>(stage, gemm.a.at(place.token, place.head, k), gemm.a.strides[0],
                              gemm.tokens - place.token, depth);
      if constexpr (kDenseAlongK) {
        copy_rows<TileB, kColumns, kScaled>(stage + kBInStage, b, gemm.b.strides[2], columns,
                                            depth);
      } else {
        copy_rows<TileB, kDepth, kScaled>(stage + kBInStage, b, gemm.b.strides[1], depth, columns);
      }
      if constexpr (kScaled) copy_factors(gemm, place, k, stage);
    }
    commit_copies();
  }

  template <int kSteps>
  LATENTA_DEVICE static void multiply(int stage, int first, Sums& sums) {
    static_assert(kDenseAlongK || kDepthWarps == 1);
    const int a_origin = stage + TileA::down_then_across(first_row(), 2 * depth_warp());
    const int b_origin = stage + kBInStage +
                         (kDenseAlongK ? TileB::across_then_down(first_column(), 2 * depth_warp())
                                       : TileB::down_then_across(0, first_column() / kChunkValues));
#pragma unroll
    for (int k = first; k < first + kSteps; ++k) {
      const int chunks = 2 * kDepthWarps * k;
      Fragment b[kColumnSteps];
#pragma unroll
      for (int n = 0; n < kColumnSteps; ++n) {
        b[n] = load_matrices<!kDenseAlongK>(kDenseAlongK ? TileB::moved(b_origin, 16 * n, chunks)
                                                         : TileB::moved(b_origin, 16 * k, 2 * n));
      }
#pragma unroll
      for (int m = 0; m < kRowSteps; ++m) {
        const Fragment a = load_matrices<false>(TileA::moved(a_origin, 16 * m, chunks));
#pragma unroll
        for (int n = 0; n < kColumnSteps; ++n) mma_pair<kType>(sums[m][n], a, b[n]);
      }
    }
  }

  LATENTA_DEVICE static void add(const Sums& more, Sums& sums) {
#pragma unroll
    for (int m = 0; m < kRowSteps; ++m) {
#pragma unroll
      for (int i = 0; i < 8 * kColumnSteps; ++i)
        sums[m][i / 8][i / 4 % 2][i % 4] += more[m][i / 8][i / 4 % 2][i % 4];
    }
  }

  LATENTA_DEVICE static void add_scaled(const Sums& more, int stage, int stretch, Sums& sums) {
    const float* of_rows = shared_at<float>(factor(stage, stretch, first_row() + lane_id() / 4));
    const float* of_columns =
        shared_at<float>(factor(stage, stretch, kRows + first_column() + lane_id() % 4 * 2));
#pragma unroll
    for (int m = 0; m < kRowSteps; ++m) {
#pragma unroll
      for (int i = 0; i < 8 * kColumnSteps; ++i) {
        float& sum = sums[m][i / 8][i / 4 % 2][i % 4];
        sum = fmaf(more[m][i / 8][i / 4 % 2][i % 4] * of_rows[16 * m + i % 4 / 2 * 8],
                   of_columns[i / 4 * 8 + i % 2], sum);
      }
    }
  }

  LATENTA_DEVICE static void share(const Sums& sums) {
    const int row = depth_warp() * kRows + first_row() + lane_id() / 4;
    float* origin = shared_at<float>(4 * (row * kSumPitch + first_column() + lane_id() % 4 * 2));
#pragma unroll
    for (int m = 0; m < 2 * kRowSteps; ++m) {
#pragma unroll
      for (int n = 0; n < 2 * kColumnSteps; ++n) {
        const int first = m % 2 * 2;
        const float (&four)[4] = sums[m / 2][n / 2][n % 2];
        *reinterpret_cast<Floats<2>*>(origin + Index{8} * (m * kSumPitch + n)) = {
            {four[first], four[first + 1]}};
      }
    }
  }
};

/// Calls `body.operator()<dtype, tile>()` for the dtype of `a` and a tile that takes the layout.
template <bool kDenseAlongK, int kTile = 0, typename Body>
void with_gemm_tile(DType dtype, int tile, const Body& body) {
  if constexpr (kTile < std::ssize(kGemmTiles)) {
    if constexpr (kGemmTiles[kTile].takes(kDenseAlongK)) {
      if (tile == kTile) {
        if constexpr (kDenseAlongK) {
          if (dtype == DType::kInt8) return body.template operator()<DType::kInt8, kTile>();
        }
        if (dtype == DType::kBFloat16) return body.template operator()<DType::kBFloat16, kTile>();
        return body.template operator()<DType::kFloat16, kTile>();
      }
    }
    with_gemm_tile<kDenseAlongK, kTile + 1>(dtype, tile, body);
  }
}

}  // namespace latenta::cuda
