#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>

#include "latenta/context.hpp"
#include "latenta/tensor.hpp"

namespace latenta {

/// Rows and columns of an fp8 weight that share a scale.
inline constexpr std::int64_t kWeightBlock = 128;

/// The most inputs of an int8 projection; any sum of that many products fits 32 bits.
inline constexpr std::int64_t kMaxInt8Inputs = (1 << 17) - 1;

/// x . weight^T + bias, in the form that the weight's dtype and `input_scale` give it:
///
///   a value dtype           x . weight^T
///   kFloat8E4M3             x . (weight[n,k] * scale[n / 128, k / 128])^T
///   the same, scale [n]     x . (weight[n,k] * scale[n])^T
///   kInt8 with weight_only  x . (weight[n,k] * scale[n])^T
///   kInt8                   (i8(x / s) . weight^T) * s * scale[n], with s = max|x| / 127 a token
///   kInt8 with input_scale  (i8(x / input_scale + input_offset) . weight^T + int_bias) * scale[n]
///
/// i8 rounds half to even, and saturates. Sums of integers are exact. A weight of values has x's
/// dtype, or any value dtype if x is float32. Only i8 rounds x.
struct Projection {
  TensorView weight{};                       ///< [outputs, inputs], dense along either axis
  std::optional<TensorView> bias{};          ///< [outputs], any value dtype
  std::optional<TensorView> scale{};         ///< float32, with any strides
  std::optional<TensorView> input_scale{};   ///< [1], float32
  std::optional<TensorView> input_offset{};  ///< [1], float32
  std::optional<TensorView> int_bias{};      ///< [outputs], int32
  /// `weight` is the dense result of `pack_weight`. Only on the CPU. With `HeadRows`, it is not
  /// int8, and each head takes all of its rows, which are whole panels.
  bool packed = false;
  /// An int8 weight is dequantised, and x is not rounded. It then takes no `input_scale`.
  bool weight_only = false;
};

/// Outputs in a panel of a packed weight.
inline constexpr std::int64_t kPackedColumns = 64;

/// Consecutive inputs of one output that are stored together in it.
[[nodiscard]] constexpr std::int64_t packed_run(DType dtype) {
  if (dtype == DType::kInt8) return 4;
  return dtype == DType::kBFloat16 || dtype == DType::kFloat8E4M3 ? 2 : 1;
}

/// Copies a weight [outputs, inputs] to `packed`, which is dense and of the same shape and dtype,
/// in the order that the CPU's kernels read: [outputs / 64, inputs / run, 64, run]. Both must
/// divide. Each thread is the first to write the part that it will read.
void pack_weight(const TensorView& weight, const TensorView& packed, const Context& context = {});

/// The rows of a weight that each of H heads uses: some of its outputs / H.
struct HeadRows {
  std::int64_t first = 0;
  /// Sum over those rows, as in x . weight, rather than along them. On a GPU, a dequantised weight
  /// is then rounded to x's dtype, unless `out` is float32.
  bool transposed = false;
};

struct ProjectArgs {
  TensorView x{};  ///< [T, H, K]; H is 1 without `head_rows`
  Projection projection{};
  /// With this, int8 weights are dequantised and x stays as it is; no bias or input_scale is taken.
  std::optional<HeadRows> head_rows{};
  TensorView out{};  ///< Result [T, H, N], any value dtype
};

/// Applies a projection of any form, or each head's part of one.
void project(const ProjectArgs& args, const Context& context);

[[nodiscard]] std::size_t workspace_size(const ProjectArgs& args, const Context& context = {});

}  // namespace latenta
