#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>

#include "latenta/context.hpp"
#include "latenta/tensor.hpp"

namespace latenta {

struct BmmTransposeArgs {
  TensorView a{};                    ///< [T, H, K]
  TensorView b{};                    ///< [H, K, N], in a's dtype; dense along K or along N
  std::optional<TensorView> bias{};  ///< [H, N], any value dtype
  TensorView out{};                  ///< Result [T, H, N], any value dtype
};

/// out[t,h,n] = sum_k a[t,h,k] * b[h,k,n] + bias[h,n], summed in float32.
void bmm_transpose(const BmmTransposeArgs& args, const Context& context);

[[nodiscard]] std::size_t workspace_size(const BmmTransposeArgs& args, const Context& context = {});

struct BmmTransposeFp8Args {
  TensorView a{};        ///< [T, H, K]
  TensorView b{};        ///< [H, K, N], kFloat8E4M3; dense along K or along N
  TensorView b_scale{};  ///< [1] or [H], float32
  std::int64_t group_size = 128;
  TensorView out{};  ///< Result [T, H, N], any value dtype
};

/// out = b_scale * sum_g s_g * (e4m3(a_g / s_g) . b_g), over the groups along K of each row of `a`,
/// with s_g = max(max|a_g|, 1e-10) / 448. The last group may be short. Needs no fp8 arithmetic.
void bmm_transpose_fp8(const BmmTransposeFp8Args& args, const Context& context);

[[nodiscard]] std::size_t workspace_size(const BmmTransposeFp8Args& args,
                                         const Context& context = {});

}  // namespace latenta
