// Matrix products, head by head: on tensor cores, in a general kernel, or through cuBLAS.
#pragma once

#include <initializer_list>
#include <optional>

#include "cuda/gpu.hpp"
#include "cuda/load/bytes.cuh"

namespace latenta::cuda {

/// out[t,h,n] = row_scale[t] * the product
struct Gemm : Matmul {
  TensorView out;
  std::optional<TensorView> row_scale{};
  bool intermediate = false;  ///< What follows from `out` is rounded to the dtype of `a`
  /// With these, `gained` [T, N] also gets each result times its column's gain.
  std::optional<TensorView> gains{};
  std::optional<TensorView> gained{};
  std::byte* scratch = nullptr;  ///< From `take_for_cublas`
};

/// Takes the memory that 8-bit projections need to go through cuBLAS in turn, if they may.
std::byte* take_for_cublas(Arena& arena, Index tokens,
                           std::initializer_list<Projection> projections);

/// Says whether tensor cores would truncate too much of a sum that they make in one go.
bool is_deep(const Gemm& gemm);

/// Says whether `multiply_codes_with_cublas` should take the product.
bool codes_suit_cublas(const Gpu& gpu, const Gemm& gemm);

/// Returns false if cuBLAS declines the product after all.
bool multiply_codes_with_cublas(const Gpu& gpu, const Gemm& gemm);

/// Fills `target` from `input` [T, K], if the projection takes its input as int8.
void quantise_input(const Gpu& gpu, const TensorView& input, const Projection& projection,
                    const QuantisedRows& target);

/// Products of one input that take like tiles share a launch.
void run_gemms(const Gpu& gpu, const Gemm& first, const std::optional<Gemm>& second = {});

/// An index in kGemmTiles; none if the product needs the general kernel.
std::optional<int> best_tile(const Gemm& gemm, const DeviceLimits& limits);

/// Returns the same, or in a sample the tile of the real call.
std::optional<int> tile_for(const Gemm& gemm, const DeviceLimits& limits);

/// Where a block's tile starts in the result.
struct TilePlace {
  int token;
  int head;
  int column;
};

/// BlockScales, as kernels see them.
struct WeightScales {
  WeightScales() = default;

  explicit WeightScales(const BlockScales& scales)
      : grid(scales.grid),
        block_rows(scales.block_rows),
        first_row(scales.first_row),
        head_rows(scales.head_rows),
        block_columns(static_cast<int>(scales.block_columns)),
        rows_along_k(scales.rows_along_k) {}

  /// That of b[head, k, n].
  [[nodiscard]] LATENTA_DEVICE const std::byte* at(int head, int k, int n) const {
    return grid.at((first_row + head * head_rows + (rows_along_k ? k : n)) / block_rows,
                   (rows_along_k ? n : k) / block_columns);
  }

  [[nodiscard]] LATENTA_DEVICE float of(int head, int k, int n) const {
    return *reinterpret_cast<const float*>(at(head, k, n));
  }

  Strided grid;
  Index block_rows = 1;
  Index first_row = 0;
  Index head_rows = 0;
  int block_columns = 1;
  bool rows_along_k = false;
};

/// A product as kernels see it, cut into tiles.
struct TiledGemm {
  TiledGemm() = default;

  TiledGemm(const Gemm& gemm, int tile_rows, int tile_columns)
      : a(gemm.a),
        b(gemm.b),
        bias(gemm.bias),
        row_scale(gemm.integers ? gemm.integers->row_scale : gemm.row_scale),
        column_scale(gemm.integers ? Strided(gemm.integers->column_scale) : Strided()),
        int_bias(gemm.integers ? Strided(gemm.integers->bias) : Strided()),
        b_scales(gemm.b_scales ? WeightScales(*gemm.b_scales) : WeightScales()),
        a_group(static_cast<int>(gemm.a_group)),
        grid(grid_of(gemm.b.dtype)),
        round_to_bias(gemm.round_to_bias),
        out(gemm.out),
        gains(gemm.gains),
        gained(gemm.gained),
        tokens(static_cast<int>(gemm.a.shape[0])),
        depth(static_cast<int>(gemm.a.shape[2])),
        columns(static_cast<int>(gemm.b.shape[2])),
        dense_along_k(gemm.dense_along_k()),
        blocks(gemm.a.shape[1] * ceil_div(tokens, tile_rows) * ceil_div(columns, tile_columns)) {}

  /// Blocks that read the same weights run together.
  template <int kRows, int kColumns>
  [[nodiscard]] LATENTA_DEVICE TilePlace place_of(int block) const {
    const int down = parts_of(tokens, kRows);
    const int across = parts_of(columns, kColumns);
    return {block % down * kRows, block / down / across, block / down % across * kColumns};
  }

  /// Adds up kParts tiles of sums, which lie at the start of shared memory as rows of kPitch
  /// floats or int32, and stores the result.
  template <int kRows, int kColumns, int kPitch, int kParts, int kThreads, bool kIntegers = false>
  LATENTA_DEVICE void store_tile(TilePlace place) const {
    constexpr int kAcross = kColumns / 8;
    for (int item = thread_id(); item < kRows * kAcross; item += kThreads) {
      const int token = place.token + item / kAcross;
      const int column = place.column + item % kAcross * 8;
      if (token >= tokens || column >= columns) continue;
      Floats<8> sums{};
#pragma unroll
      for (int part = 0; part < kParts; ++part) {
        const Floats<8> more = *shared_at<Floats<8>>(
            4 * ((part * kRows + item / kAcross) * kPitch + item % kAcross * 8));
#pragma unroll
        for (int i = 0; i < 8; ++i) {
          sums.at[i] = kIntegers ? from_bits(bits_of(sums.at[i]) + bits_of(more.at[i]))
                                 : sums.at[i] + more.at[i];
        }
      }
      store_sums<kIntegers>({token, place.head, column}, sums);
    }
  }

  /// Applies scales and bias to the sums of eight columns, which are floats or int32, and stores
  /// them.
  template <bool kIntegers>
  LATENTA_DEVICE void store_sums(TilePlace place, const Floats<8>& sums) const {
    const auto [token, head, column] = place;
    Floats<8> values = bias.present && !round_to_bias
                           ? load_eight(bias.dtype, bias.at(head), column, columns)
                           : Floats<8>{};
    const float factor = row_scale.present ? row_scale.number(token) : 1;
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      if constexpr (kIntegers) {
        const int n = lesser(column + i, columns - 1);
        const Index sum = static_cast<std::int32_t>(bits_of(sums.at[i])) +
                          (int_bias.present ? int_bias.index(n) : 0);
        values.at[i] += static_cast<float>(sum) * factor * column_scale.number(n);
      } else {
        values.at[i] = (values.at[i] + sums.at[i]) * factor;
      }
    }
    if (!kIntegers && round_to_bias) add_rounded(head, column, values);
    store_eight(out.dtype, out.at(token, head), column, columns, values);
    if (!gained.present) return;
    const Floats<8> own = load_eight(gains.dtype, gains.data, column, columns);
#pragma unroll
    for (int i = 0; i < 8; ++i) values.at[i] *= own.at[i];
    store_eight(gained.dtype, gained.at(token), column, columns, values);
  }

  LATENTA_DEVICE void add_rounded(int head, int column, Floats<8>& sums) const {
    const Floats<8> more = load_eight(bias.dtype, bias.at(head), column, columns);
#pragma unroll
    for (int i = 0; i < 8; ++i)
      sums.at[i] = rounded_to(bias.dtype, rounded_to(bias.dtype, sums.at[i]) + more.at[i]);
  }

  /// The scale of the group of `a` that holds `k`, which each kLanes neighbours find together. A
  /// token or a `k` past the end gets any.
  template <int kLanes>
  [[nodiscard]] LATENTA_DEVICE float group_scale(int token, int head, int k) const {
    const int first = k / a_group * a_group;
    const int end = token < tokens ? first + lesser(a_group, depth - first) : 0;
    const std::byte* row = a.at(token, head);
    const float largest =
        largest_magnitude<kLanes>(first, end, [&](int i) { return load_value(a.dtype, row, i); });
    return greater(largest, kLeastGroupSize) / grid.largest;
  }

  Strided a;
  Strided b;
  Strided bias;
  Strided row_scale;
  Strided column_scale;  ///< Present if the sums are integers
  Strided int_bias;
  WeightScales b_scales;
  int a_group = 0;
  CodeGrid grid{};
  bool round_to_bias = false;
  Strided out;
  Strided gains;
  Strided gained;
  int tokens = 0;
  int depth = 0;
  int columns = 0;
  bool dense_along_k = false;
  Index blocks = 0;
};

void run_general(const Gpu& gpu, const Gemm& gemm);

}  // namespace latenta::cuda
