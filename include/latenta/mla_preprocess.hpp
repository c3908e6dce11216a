#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>

#include "latenta/cache.hpp"
#include "latenta/context.hpp"
#include "latenta/pairing.hpp"
#include "latenta/project.hpp"
#include "latenta/tensor.hpp"

namespace latenta {

/// x / sqrt(mean(x^2) + eps) * weight + bias
struct RmsNorm {
  TensorView weight{};  ///< [width], any value dtype
  std::optional<TensorView> bias{};
  float eps = 1e-6F;
};

/// D hidden width, Q query rank, N no-rope key width, V value width.
struct MlaWeights {
  std::int64_t heads = 0;
  std::optional<Projection> q_down{};  ///< [Q, D]; absent in a model without query rank
  std::optional<RmsNorm> q_norm{};     ///< [Q]; present exactly when q_down is
  Projection q_up{};                   ///< [H * (N + R), Q], or [H * (N + R), D] without q_down
  Projection kv_down{};                ///< [C + R, D]
  RmsNorm kv_norm{};                   ///< [C]
  Projection kv_up{};                  ///< [H * (N + V), C]; taken as with HeadRows
  Pairing pairing = Pairing::kHalves;
  float latent_scale = 1;  ///< Multiplies the normalised latent
};

struct MlaPreprocessArgs {
  TensorView hidden{};  ///< [T, D], in the cache's dtype or float32
  MlaWeights weights{};
  std::optional<TensorView> cos_sin{};    ///< [P, R]: R/2 cosines, R/2 sines. Needed to rotate.
  std::optional<TensorView> positions{};  ///< [T] rows of cos_sin. Needed to rotate.
  LatentCache cache{};                    ///< Result
  TensorView slots{};  ///< [T]; negative: not cached, and the position may hold anything
  std::optional<TensorView> query_scale{};  ///< [T], float32; multiplies q and q_rope
  bool absorb = true;
  TensorView q{};                       ///< Result [T, H, C] if absorb, else [T, H, N]
  TensorView q_rope{};                  ///< Result [T, H, R]
  std::optional<TensorView> q_inner{};  ///< Result [T, Q]; present exactly when q_down is
  /// [H], float32. `q` is then kInt8: the absorbed query, rounded as ever, times its head's factor.
  std::optional<TensorView> q_factors{};
  /// `cos_sin` is [P, 2R], with a cosine and a sine for each channel. Needs Pairing::kHalves.
  bool per_channel = false;
  /// Rounds where Ascend's kernel does: each projection's result to the activations' dtype, and
  /// each value to float16 before it becomes int8. An int8 q_up takes q_inner unrounded.
  bool ascend_rounding = false;
};

/// Everything between the hidden state and attention:
///
///   q_inner = q_norm(q_down(hidden));  [q_nope | q_pe] = q_up(q_inner), head by head
///   [c | k_pe] = kv_down(hidden);      cache[slots] = (kv_norm(c), rotate(k_pe))
///   q_rope = rotate(q_pe);             q = absorb ? q_nope . W_uk : q_nope
///
/// W_uk[h] is the first N rows of head h in kv_up. Throws Error for a slot past the end of the
/// cache, and for a cached token whose position is outside cos_sin.
void mla_preprocess(const MlaPreprocessArgs& args, const Context& context);

[[nodiscard]] std::size_t workspace_size(const MlaPreprocessArgs& args,
                                         const Context& context = {});

}  // namespace latenta
