// FLASH_ATTN_EXT.
#pragma once

#include "mask.hpp"

namespace latenta_ggml {

/// A node, or some of its streams and heads.
struct Attention {
  /// Tells whether latenta knows all of a node's inputs, parameters and types.
  static bool takes(const ggml_tensor& node);

  explicit Attention(const ggml_tensor& node);

  /// Tells whether the values are the keys' first channels, as in MLA.
  [[nodiscard]] bool is_latent() const;

  /// Tells whether one call can take all streams.
  [[nodiscard]] bool streams_join() const;

  [[nodiscard]] MaskSource mask_source() const;

  /// Returns the arguments that do not depend on the tensors' layout.
  [[nodiscard]] latenta_attention_args options() const;

  /// Returns [H] sinks, or an absent tensor.
  [[nodiscard]] latenta_tensor sink(Index first_head, Index heads) const;

  Rows q;
  Rows k;
  Rows v;
  Rows out;
  const ggml_tensor* mask;
  const ggml_tensor* sinks;
  const ggml_tensor* kv_rows;
  float scale;
  float max_bias;
  float softcap;
  Index first_stream = 0;
};

void run_attention(const ggml_tensor& node, Masks& masks, Team& team);

}  // namespace latenta_ggml
