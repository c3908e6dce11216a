// What a matrix product is, for all back ends, and how projections become one.
#pragma once

#include <optional>

#include "core/index.hpp"
#include "latenta/bmm_transpose.hpp"
#include "latenta/project.hpp"

namespace latenta {

inline constexpr float kLargestFloat8 = 448;
inline constexpr float kLargestInt8 = 127;

/// bmm_transpose_fp8 takes a group's largest magnitude to be at least this.
inline constexpr float kLeastGroupSize = 1e-10F;

constexpr bool is_quantised(DType dtype) {
  return dtype == DType::kFloat8E4M3 || dtype == DType::kInt8;
}

/// The values of an 8-bit dtype: three bits of fraction, but steps of at least `least_power` / 8.
struct CodeGrid {
  float largest;
  float least_power;
  std::uint32_t exponent_bits;  ///< Of a float; none if all steps are the least
};

constexpr CodeGrid grid_of(DType codes) {
  if (codes == DType::kInt8) return {kLargestInt8, 8, 0};
  if (codes == DType::kFloat8E4M3Fnuz) return {240, 1.0F / 128, 0x7F800000};
  return {kLargestFloat8, 1.0F / 64, 0x7F800000};
}

/// Scales of blocks of a matrix, whose rows `b` [H, K, N] draws on head by head.
struct BlockScales {
  TensorView grid;  ///< [blocks down, blocks across], float32
  Index block_rows;
  Index block_columns;
  Index first_row;    ///< Of head 0
  Index head_rows;    ///< From one head's first row to the next's
  bool rows_along_k;  ///< Otherwise along n
};

/// How rows become int8: by their largest magnitude, unless `scale` is given.
struct RowQuantiser {
  std::optional<TensorView> scale;
  std::optional<TensorView> offset;
};

/// These make each int32 sum of a product (sum + bias[n]) * row_scale[t] * column_scale[n].
struct IntegerScales {
  TensorView row_scale;
  TensorView column_scale;
  std::optional<TensorView> bias;
};

/// sum_k a[t,h,k] * b[h,k,n] + bias[h,n]
struct Matmul {
  TensorView a;
  TensorView b;
  std::optional<TensorView> bias{};
  std::optional<BlockScales> b_scales{};    ///< `b` is 8-bit, and `a` is not
  std::optional<IntegerScales> integers{};  ///< Both are int8, with one head
  Index a_group = 0;    ///< If set, `a` is rounded to b's dtype in groups of so many
  bool packed = false;  ///< `b` has only the shape of a weight from `pack_weight`
  bool round_to_bias = false;

  /// Whether each output column's weights are stored together, as in a torch.nn.Linear.
  [[nodiscard]] bool dense_along_k() const { return b.strides[2] != 1 && b.shape[2] > 1; }
};

/// A buffer for the int8 form of a projection's input.
struct QuantisedRows {
  TensorView values;             ///< [T, inputs]
  TensorView scales;             ///< [T]
  bool through_float16 = false;  ///< Values are rounded to that first

  /// The part of it that `input` [T, inputs] fills.
  [[nodiscard]] QuantisedRows fitted_to(const TensorView& input) const;
};

class Arena;

/// Takes no memory unless the projection quantises its input.
QuantisedRows take_quantised_rows(Arena& arena, Index tokens, const Projection& projection,
                                  bool through_float16 = false);

/// Returns nothing unless the projection quantises its input.
std::optional<RowQuantiser> quantiser_of(const Projection& projection);

/// A projection of `input` [T, inputs], which is stored in `quantised` if the projection has a
/// quantiser.
Matmul matmul_of(const TensorView& input, const Projection& projection,
                 const QuantisedRows& quantised);

/// Of `x` [T, H, K], with `count` rows of each head.
Matmul matmul_of(const TensorView& x, const Projection& projection, HeadRows rows, Index count);

Matmul matmul_of(const BmmTransposeArgs& args);
Matmul matmul_of(const BmmTransposeFp8Args& args);

/// Calls `body(range)` for even stretches of at most `most` tokens. A last one of a few tokens
/// would be summed in another order than the rest.
template <typename Body>
void in_stretches(Index tokens, Index most, const Body& body) {
  const Index count = ceil_div(tokens, most);
  for (Index i = 0; i < count; ++i) body(Range{tokens * i / count, tokens * (i + 1) / count});
}

struct ProjectStretch {
  TensorView input;  ///< [T, K], to be quantised if the product has integers
  Matmul matmul;
  TensorView out;
};

/// Calls `body(stretch)` for all of `project`'s tokens: at once, unless they must be quantised.
template <typename Body>
void for_each_product(const ProjectArgs& args, Index most, const QuantisedRows& quantised,
                      const Body& body) {
  if (args.head_rows) {
    const Index count = (args.head_rows->transposed ? args.x : args.out).shape[2];
    return body(
        ProjectStretch{{}, matmul_of(args.x, args.projection, *args.head_rows, count), args.out});
  }
  const Index tokens = args.x.shape[0];
  in_stretches(tokens, quantiser_of(args.projection) ? most : tokens + 1, [&](Range range) {
    TensorView input = args.x.narrow(0, range.begin, range.size()).transpose(1, 2);
    input.rank = 2;
    body(ProjectStretch{input, matmul_of(input, args.projection, quantised),
                        args.out.narrow(0, range.begin, range.size())});
  });
}

}  // namespace latenta
