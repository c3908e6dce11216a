// Large products of 8-bit weights, through cuBLAS. It multiplies int8 by int8 itself. Other weights
// are first widened to the activations' dtype, a band of columns at a time.
#include <algorithm>

#include "core/arena.hpp"
#include "cuda/matmul/cublas.hpp"
#include "cuda/matmul/gemm.cuh"

namespace latenta::cuda {
namespace {

constexpr int kThreads = 256;

/// Widening moves three bytes for each weight. From about this many tokens on, cuBLAS should gain
/// more than that takes.
constexpr Index kLeastTokens = 256;

/// A band's weights take about this many bytes, and so do its sums for kBandTokens.
constexpr Index kBandBytes = Index{128} << 20;
constexpr Index kBandTokens = 2048;

/// The scratch memory of one band.
struct Band {
  Band(Arena& arena, Index tokens, Index outputs, Index inputs)
      : rows(std::min(tokens, kBandTokens)),
        columns(
            std::min(round_up(outputs, 8),
                     round_up(ceil_div(kBandBytes, std::max(2 * inputs, 4 * kBandTokens)), 128))),
        weights(arena.take<std::byte>(2 * columns * inputs)),
        units(arena.take<float>(columns)),
        sums(arena.take<float>(rows * columns)) {}

  Index rows;
  Index columns;
  std::byte* weights;
  float* units;  ///< Of each column's widened weights
  float* sums;
};

struct Widening {
  TiledGemm gemm;
  Strided weights;
  float* units;  ///< If null, each unit is 1
  int first_column;
  int columns;
};

/// A warp takes a column. Its unit is its largest scale, so float16 has the range for its weights,
/// and those with one scale stay exact.
template <DType kType>
__global__ void __launch_bounds__(kThreads, kLightResident<kThreads>)
    widen_kernel(const __grid_constant__ Widening p) {
  const TiledGemm& gemm = p.gemm;
  const auto own = static_cast<int>(grid_warp());
  if (own >= p.columns) return;
  const int column = p.first_column + own;
  const int block = gemm.b_scales.block_columns;
  float unit = 1;
  if (p.units != nullptr) {
    unit = largest_magnitude(0, parts_of(gemm.depth, block),
                             [&](int i) { return gemm.b_scales.of(0, i * block, column); });
    if (lane_id() == 0) p.units[own] = unit;
  }
  for (int k = lane_id() * kCodeRun; k < gemm.depth; k += kWarp * kCodeRun) {
    const Words codes = *reinterpret_cast<const Words*>(gemm.b.at(0, k, column));
    const float factor = unit == 0 ? 0 : gemm.b_scales.of(0, k, column) / unit;
    auto* target = reinterpret_cast<Words*>(p.weights.at(own, k));
    target[0] = widen_eight<kType>(gemm.b.dtype, codes.at[0], codes.at[1], factor);
    target[1] = widen_eight<kType>(gemm.b.dtype, codes.at[2], codes.at[3], factor);
  }
}

struct BandSums {
  TiledGemm gemm;
  Strided sums;
  const float* units;
  int first_token;
  int tokens;
  int first_column;
  int eights;  ///< Of columns
};

template <bool kIntegers>
__global__ void __launch_bounds__(kThreads, kLightResident<kThreads>)
    store_band_kernel(const __grid_constant__ BandSums p) {
  const auto token = static_cast<int>(static_cast<unsigned>(grid_thread()) / p.eights);
  const auto column = static_cast<int>(static_cast<unsigned>(grid_thread()) % p.eights * 8);
  if (token >= p.tokens) return;
  Floats<8> sums = *reinterpret_cast<const Floats<8>*>(p.sums.at(token, 0, column));
  if constexpr (!kIntegers) {
    const Floats<8> units = *reinterpret_cast<const Floats<8>*>(p.units + column);
#pragma unroll
    for (int i = 0; i < 8; ++i) sums.at[i] *= units.at[i];
  }
  p.gemm.store_sums<kIntegers>({p.first_token + token, 0, p.first_column + column}, sums);
}

/// Returns `b` for the band's columns, in the activations' dtype.
TensorView widened(const Gpu& gpu, const Gemm& gemm, const Band& band, Range columns,
                   bool has_units) {
  const TensorView weights =
      TensorView::dense(band.weights, gemm.a.dtype, {columns.size(), gemm.a.shape[2]});
  gpu.run(gemm.a.dtype == DType::kBFloat16 ? widen_kernel<DType::kBFloat16>
                                           : widen_kernel<DType::kFloat16>,
          {ceil_div(columns.size(), kThreads / kWarp), kThreads},
          Widening{TiledGemm(gemm, 1, 1), Strided(weights), has_units ? band.units : nullptr,
                   static_cast<int>(columns.begin), static_cast<int>(columns.size())});
  return weights.split(0, 1).transpose(1, 2);
}

/// Leaves the sums in the band, and has a kernel of ours scale and store them.
bool multiply_and_store(const Gpu& gpu, const Gemm& gemm, const Band& band, const TensorView& b,
                        Range columns) {
  const Index eights = ceil_div(columns.size(), 8);
  for (Index first = 0; first < gemm.a.shape[0]; first += band.rows) {
    const Index count = std::min(band.rows, gemm.a.shape[0] - first);
    const TensorView sums = TensorView::dense(
        band.sums, gemm.integers ? DType::kInt32 : DType::kFloat32, {count, 1, band.columns});
    if (!multiply_with_cublas(gpu, {gemm.a.narrow(0, first, count), b},
                              sums.narrow(2, 0, columns.size())))
      return false;
    gpu.run(gemm.integers ? store_band_kernel<true> : store_band_kernel<false>,
            {ceil_div(count * eights, kThreads), kThreads},
            BandSums{TiledGemm(gemm, 1, 1), Strided(sums), band.units, static_cast<int>(first),
                     static_cast<int>(count), static_cast<int>(columns.begin),
                     static_cast<int>(eights)});
  }
  return true;
}

}  // namespace

std::byte* take_for_cublas(Arena& arena, Index tokens,
                           std::initializer_list<Projection> projections) {
  Index bytes = 0;
  for (const Projection& each : projections) {
    if (!is_quantised(each.weight.dtype) || (tokens < kLeastTokens && !is_replaying())) continue;
    Arena counting;
    const Band band(counting, tokens, each.weight.shape[0], each.weight.shape[1]);
    bytes = std::max(bytes, counting.used());
  }
  return bytes > 0 ? arena.take<std::byte>(bytes) : nullptr;
}

bool codes_suit_cublas(const Gpu& gpu, const Gemm& gemm) {
  if (gemm.scratch == nullptr || gemm.a.shape[0] < kLeastTokens || gemm.a.shape[1] != 1 ||
      !gemm.dense_along_k() || !rows_are_aligned(gemm.a, 2, kChunk) ||
      !rows_are_aligned(gemm.b, 1, kChunk) || !cublas_takes(gpu, gemm, gemm.out))
    return false;
  if (gemm.integers) return true;
  Gemm wide = gemm;
  wide.b.dtype = gemm.a.dtype;
  // A weight that is rounded to 16 bits would not keep the bound of a float32 result.
  return gemm.b_scales && !gemm.b_scales->rows_along_k && size_of(gemm.a.dtype) == 2 &&
         (gemm.out.dtype == gemm.a.dtype || gemm.intermediate) && !is_deep(wide);
}

bool multiply_codes_with_cublas(const Gpu& gpu, const Gemm& gemm) {
  Arena arena(gemm.scratch);
  const Index outputs = gemm.b.shape[2];
  const Band band(arena, gemm.a.shape[0], outputs, gemm.a.shape[2]);
  // bfloat16 has the range for any scale, so cuBLAS can often write the result itself.
  const bool is_final = gemm.a.dtype == DType::kBFloat16 && !gemm.bias && !gemm.row_scale;
  for (Index first = 0; first < outputs; first += band.columns) {
    const Range columns{first, std::min(first + band.columns, outputs)};
    const TensorView b = gemm.integers ? gemm.b.narrow(2, first, columns.size())
                                       : widened(gpu, gemm, band, columns, !is_final);
    const bool ran =
        is_final ? multiply_with_cublas(gpu, {gemm.a, b}, gemm.out.narrow(2, first, columns.size()))
                 : multiply_and_store(gpu, gemm, band, b, columns);
    if (!ran) return false;
  }
  return true;
}

}  // namespace latenta::cuda
