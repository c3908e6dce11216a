// The small kernels between the products of an MLP and of a plain decoder layer. They run only on
// the CPU. The layer checks their arguments, or makes them itself.
#pragma once

#include <optional>

#include "latenta/mrope.hpp"
#include "latenta/tensor.hpp"

namespace latenta {

/// Adds a row to the residual stream, and normalises the rounded sum.
struct AddNormArgs {
  TensorView source{};                 ///< [T, D]
  std::optional<TensorView> addend{};  ///< [T, D]
  std::optional<TensorView> sum{};     ///< Result [T, D], needed with `addend`; may be `source`
  HeadNorm norm{};
  std::optional<TensorView> normed{};  ///< Result [T, D]
};

/// activation(min(gate, limit)) * clamp(up, -limit, limit)
struct Gating {
  bool tanh_gelu = false;  ///< Otherwise the activation is SiLU.
  std::optional<float> limit{};
};

struct GateRowsArgs {
  TensorView gate{};  ///< [T, I], float32
  TensorView up{};    ///< [T, I], float32
  Gating gating{};
  TensorView out{};  ///< Result [T, I]
};

/// For each i, with (t, j) = divmod(choices[i], k): sums[t] += weights[t, j] * rows[i].
struct AddChosenArgs {
  TensorView rows{};     ///< [n, D], float32
  TensorView choices{};  ///< [n]
  TensorView weights{};  ///< [T, k], any value dtype
  TensorView sums{};     ///< [T, D], float32
};

}  // namespace latenta
