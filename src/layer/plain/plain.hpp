// The parts of a model around its attention, each as one call on the CPU. They serve the
// transformers integration, and are not part of the C++ API.
#pragma once

#include <optional>
#include <span>

#include "core/index.hpp"
#include "core/mlp_kernels.hpp"
#include "latenta/context.hpp"
#include "latenta/project.hpp"

namespace latenta {

/// down(gating(gate(x), up(x)))
struct MlpWeights {
  Projection gate{};
  Projection up{};
  Projection down{};
  Gating gating{};
};

/// Which experts each token has chosen, and how their results are weighted.
struct Routing {
  TensorView experts{};  ///< [T, k]; a negative one is none
  TensorView weights{};  ///< [T, k], any value dtype
};

struct MlpArgs {
  TensorView x{};  ///< [T, D]
  /// With `routing`, each tensor has a further first axis, of experts.
  MlpWeights mlp{};
  std::optional<Routing> routing{};
  TensorView out{};  ///< Result [T, N]
};

/// Sums are float32. The gated values are rounded to x's dtype, and the result is rounded once.
void gated_mlp(const MlpArgs& args, const Context& context);

/// A decoder layer as Llama has it: attention and a gated MLP, each after an RMS norm and with a
/// residual connection.
struct PlainLayer {
  HeadNorm attention_norm{};
  Projection q{};
  Projection k{};
  Projection v{};
  Projection o{};
  std::optional<HeadNorm> q_norm{};
  std::optional<HeadNorm> k_norm{};
  HeadNorm mlp_norm{};
  MlpWeights mlp{};
  TensorView k_cache{};
  TensorView v_cache{};
  float scale = 0;
  bool round_probabilities = false;
};

/// The members from `slots` on are those of `mrope` and `paged_attention`.
struct PlainLayersArgs {
  TensorView hidden{};                   ///< [B, S, D], which are T tokens
  std::span<const PlainLayer> layers{};  ///< Each takes the result of the one before.
  TensorView cos{};  ///< [B or 1, S, R]. The second half repeats the first, and is not read.
  TensorView sin{};
  TensorView slots{};
  TensorView block_table{};
  TensorView seq_lens{};
  TensorView cu_seqlens_q{};
  std::optional<TensorView> first_visible{};
  std::optional<Index> window{};
  TensorView out{};  ///< Result [layers * B, S, D]
};

void plain_layers(const PlainLayersArgs& args, const Context& context);

}  // namespace latenta
