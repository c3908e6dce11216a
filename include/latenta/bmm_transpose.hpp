#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>

#include "latenta/context.hpp"
#include "latenta/tensor.hpp"

namespace latenta {

struct BmmTransposeArgs {
  TensorView a{};  ///< [T, H, K]
  /// [H, K, N], dense along K or along N. It has a's dtype, or any value dtype if a is float32.
  TensorView b{};
  std::optional<TensorView> bias{};  ///< [H, N], any value dtype
  TensorView out{};                  ///< Result [T, H, N], any value dtype
  /// `b` has the shape and strides of a dense [H, N, K], transposed, but holds what `pack_weight`
  /// makes of that as [H * N, K]. N is a multiple of kPackedColumns. Only on the CPU.
  bool packed = false;
};

/// out[t,h,n] = sum_k a[t,h,k] * b[h,k,n] + bias[h,n], summed in float32.
void bmm_transpose(const BmmTransposeArgs& args, const Context& context);

[[nodiscard]] std::size_t workspace_size(const BmmTransposeArgs& args, const Context& context = {});

struct BmmTransposeFp8Args {
  TensorView a{};  ///< [T, H, K]
  /// [H, K, N]: kFloat8E4M3, kFloat8E4M3Fnuz or kInt8; dense along K or along N
  TensorView b{};
  TensorView b_scale{};  ///< [1] or [H], float32
  std::int64_t group_size = 128;
  TensorView out{};                  ///< Result [T, H, N], any value dtype
  std::optional<TensorView> bias{};  ///< [H, N], any value dtype
  /// As AITER's kernel does: rounds to the bias's dtype, both before and after adding it.
  bool round_to_bias = false;
  /// `a` is not rounded, so out = b_scale * (a . b) + bias, whatever `group_size` is.
  bool weight_only = false;
};

/// out = b_scale * sum_g s_g * (code(a_g / s_g) . b_g) + bias, over the groups along K of each row
/// of `a`; the last may be short. `code` rounds to b's dtype, and s_g is max(max|a_g|, 1e-10) over
/// that dtype's largest value: 448, 240 or 127. Needs no fp8 arithmetic.
void bmm_transpose_fp8(const BmmTransposeFp8Args& args, const Context& context);

[[nodiscard]] std::size_t workspace_size(const BmmTransposeFp8Args& args,
                                         const Context& context = {});

}  // namespace latenta
