#pragma once

#include <cstdint>
#include <optional>

#include "latenta/cache.hpp"
#include "latenta/tensor.hpp"

namespace latenta {

/// More keys for the softmax of mla_decode or sparse_mla: a cache, and a way to name its rows.
/// The cache has the widths and dtype of the call's own, in any form. Exactly one of `indices` and
/// `block_table` is given; each member means what it does in the operator that has it.
struct Segment {
  LatentCache cache{};

  std::optional<TensorView> indices{};
  std::optional<TensorView> counts{};

  std::optional<TensorView> block_table{};
  std::optional<TensorView> seq_lens{};
  std::optional<TensorView> cu_seqlens_q{};
  bool causal = true;
  std::optional<std::int64_t> window{};
};

}  // namespace latenta
