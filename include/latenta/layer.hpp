// One MLA layer, dense or sparse, for a packed batch that mixes prefill and decode:
//
//   hidden -- prepare --> queries -- attend --> values -- project_out --> out
//
// `plan` looks at a step's lengths, once for all layers. `run` then does all three stages in one
// call. An engine that runs the first projections itself calls `rotate_and_cache` in place of
// `prepare`. D is the hidden width, I an indexer's heads and W their width.
#pragma once

#include <cstddef>
#include <cstdint>
#include <limits>
#include <optional>
#include <span>
#include <vector>

#include "latenta/mla_preprocess.hpp"

namespace latenta {

/// (x - mean(x)) / sqrt(variance(x) + eps) * weight + bias
struct LayerNorm {
  TensorView weight{};  ///< [width], any value dtype
  TensorView bias{};
  float eps = 1e-6F;
};

/// Head h of a query takes slope[h] * (query_scale[t] - 1) + bias[h] in place of query_scale[t].
struct HeadScaling {
  TensorView slope{};  ///< [heads], any value dtype
  TensorView bias{};
};

/// An index key pools m tokens' keys, as in CompressArgs. A query sees all tokens of its best
/// top_k / m groups and of the unfinished one, so top_k + 1 is a multiple of m.
struct KeyPooling {
  Projection gates{};          ///< [W, D]
  TensorView position_bias{};  ///< [m, W]
};

/// Chooses the keys of a sparse layer. The first R channels of its queries and keys rotate.
struct IndexerWeights {
  Projection q{};             ///< [I * W, query rank]
  Projection k{};             ///< [W, D]
  LayerNorm k_norm{};         ///< [W]
  Projection head_weights{};  ///< [I, D]; may have a dtype of its own
  Pairing pairing = Pairing::kHalves;
  bool turns_last = false;                ///< The last R channels rotate instead
  std::optional<LayerNorm> input_norm{};  ///< [D]. With it, `q` takes the normalised hidden state
  std::optional<HeadScaling> head_scaling{};
  std::optional<KeyPooling> pooling{};
};

/// Copies of W_uk and W_uv for bmm_transpose_fp8, each with a float32 scale [H].
struct Fp8Heads {
  TensorView w_uk{};  ///< [H, N, C]
  TensorView w_uk_scale{};
  TensorView w_uv{};  ///< [H, C, V]
  TensorView w_uv_scale{};
};

struct LayerWeights {
  MlaWeights attention{};  ///< `attend` needs only its `heads` and `kv_up`
  Projection out{};        ///< [D, H * V]
  float scale = std::numeric_limits<float>::quiet_NaN();  ///< Of the softmax; required
  std::optional<std::int64_t> top_k{};      ///< A sparse layer attends to so many keys
  std::optional<IndexerWeights> indexer{};  ///< Without one, it takes an earlier layer's choice
  std::optional<Fp8Heads> fp8_heads{};      ///< If set, they enter and leave the latent space
  /// [H, D] or [H * V, D]. The values are multiplied by the sigmoid of its result.
  std::optional<Projection> gate{};
  /// `q_up` takes q_inner and then q_down's own result, and gives each head V gates after its
  /// query.
  bool gated_queries = false;
  std::optional<TensorView> sink{};      ///< As in AttentionArgs
  std::optional<std::int64_t> window{};  ///< Likewise; not in a sparse layer
  std::optional<RmsNorm> rope_norm{};    ///< [R], of the rope key before it is rotated
  std::optional<HeadScaling> head_scaling{};
  /// An earlier layer writes the cache, and `kv_down` and `kv_norm` are not read.
  bool shares_latents = false;
};

/// The last three are those of AttentionArgs.
struct LayerOptions {
  std::int64_t context_chunk = 2048;  ///< Earlier tokens whose keys are expanded at once
  bool round_probabilities = false;
  bool batch_invariant = false;
  bool integer_products = false;
};

struct Layer {
  LayerWeights weights{};
  LatentCache cache{};
  std::optional<LatentCache> key_cache{};  ///< An indexer's keys, as latents with R = 0
  LayerOptions options{};
  std::optional<TensorView> key_state{};  ///< With KeyPooling: `state` of CompressArgs
};

enum class Path : std::uint8_t {
  kAbsorbed,   ///< Attends in the latent space
  kFresh,      ///< Expands its keys for each head; all of them are new
  kContinued,  ///< Expands its keys, the earlier ones in chunks
  kSparse,     ///< Attends in the latent space, to the keys that an indexer chose
};

/// Neighbouring sequences that take one path together.
struct Route {
  Path path = Path::kAbsorbed;
  std::int64_t first_sequence = 0;
  std::int64_t sequences = 0;
  std::int64_t first_token = 0;
  std::int64_t tokens = 0;
  std::int64_t longest = 0;  ///< No sequence has more keys. Exact for a lone prefill.
};

/// What a plan depends on. Layers that agree in these can share one.
struct LayerShape {
  std::int64_t latent_dim = 0;
  std::int64_t nope_dim = 0;
  std::int64_t value_dim = 0;
  std::optional<std::int64_t> top_k{};
};

[[nodiscard]] LayerShape shape_of(const Layer& layer);

/// Gives each sequence the path that costs it fewer flops. `lengths` and `new_tokens` are on the
/// host, and say what the step's `seq_lens` and `cu_seqlens_q` do.
[[nodiscard]] std::vector<Route> plan(const LayerShape& shape,
                                      std::span<const std::int64_t> lengths,
                                      std::span<const std::int64_t> new_tokens, bool causal = true);

/// For few new tokens a sequence. It holds for any lengths up to `longest`, so a step with this
/// plan can be captured in a graph and replayed.
[[nodiscard]] std::vector<Route> plan_decode(const LayerShape& shape, std::int64_t sequences,
                                             std::int64_t tokens, std::int64_t longest);

/// The new tokens of B sequences, packed one sequence after another. All layers share it.
struct Step {
  std::span<const Route> plan{};
  TensorView block_table{};                 ///< [B, pages per sequence]
  TensorView seq_lens{};                    ///< [B], the new tokens included
  TensorView cu_seqlens_q{};                ///< [B + 1]
  TensorView slots{};                       ///< [T]; negative: not cached
  std::optional<TensorView> positions{};    ///< [T] rows of cos_sin
  std::optional<TensorView> cos_sin{};      ///< As in MlaPreprocessArgs, like the next
  std::optional<TensorView> query_scale{};  ///< [T]
  /// If false, the new tokens are not among their sequences' keys, and each sees all of those.
  bool causal = true;
  /// [T, top_k], int64 and dense; needed if the plan has a sparse route. A layer with an indexer
  /// writes the slots that it chooses there, and a layer without one reads them.
  std::optional<TensorView> selection{};
  std::optional<TensorView> key_block_table{};  ///< Of `key_cache`; by default `block_table`
  std::optional<TensorView> key_slots{};        ///< Likewise
  std::optional<TensorView> state_table{};      ///< Of `key_state`; by default `block_table`
};

/// What `prepare` leaves for `attend`.
struct Queries {
  TensorView q{};         ///< [T, H, C] if `absorbed`, else [T, H, N]
  TensorView q_rope{};    ///< [T, H, R]
  bool absorbed = false;  ///< Needs a plan whose routes are all absorbed or sparse
  /// [T, I, W] and [T, I]. With them, `attend` chooses the keys of sparse routes.
  std::optional<TensorView> index_q{};
  std::optional<TensorView> index_weights{};
  std::optional<TensorView> gates{};  ///< [T, H, 1 or V]; their sigmoid scales the values
};

struct PrepareArgs {
  const Layer& layer;
  const Step& step;
  TensorView hidden{};  ///< [T, D], in the cache's dtype
  Queries queries{};    ///< Result
};

/// What an engine's own modules have projected and normalised, in the activations' dtype. Nothing
/// is rotated yet. Each of the four groups may be left out, and is then skipped.
struct Projected {
  std::optional<TensorView> q{};            ///< [T, H, N]
  std::optional<TensorView> q_rope{};       ///< [T, H, R]; given with `q`
  std::optional<TensorView> latent{};       ///< [T, C], already multiplied by `latent_scale`
  std::optional<TensorView> rope{};         ///< [T, R]; given with `latent`
  std::optional<TensorView> index_q{};      ///< [T, I, W]
  std::optional<TensorView> index_k{};      ///< [T, W]
  std::optional<TensorView> index_gates{};  ///< [T, W]; given with `index_k` under KeyPooling
};

struct RotateAndCacheArgs {
  const Layer& layer;  ///< Of its projections and norms, only `kv_up` is read
  const Step& step;    ///< Its plan is not read
  Projected projected{};
  Queries queries{};  ///< Result: `q`, `q_rope` and `index_q`, each if it was projected
};

struct AttendArgs {
  const Layer& layer;
  const Step& step;
  Queries queries{};
  TensorView values{};  ///< Result [T, H, V], in the cache's dtype
};

struct ProjectOutArgs {
  const Layer& layer;
  TensorView values{};  ///< [T, H, V], with dense rows
  TensorView out{};     ///< Result [T, D], any value dtype
};

struct RunArgs {
  const Layer& layer;
  const Step& step;
  TensorView hidden{};  ///< [T, D], in the cache's dtype
  TensorView out{};     ///< Result [T, D]; or [T, H, V], to stop before `project_out`
};

/// Projects, normalises and rotates; writes the new keys to the layer's caches.
void prepare(const PrepareArgs& args, const Context& context);

/// The part of `prepare` that follows the projections and norms: rotates queries and keys, scales
/// the queries, and writes the keys to the layer's caches.
void rotate_and_cache(const RotateAndCacheArgs& args, const Context& context);

/// Attends to the caches, which must hold the new keys already.
void attend(const AttendArgs& args, const Context& context);

void project_out(const ProjectOutArgs& args, const Context& context);

/// Runs `prepare`, `attend` and `project_out`. Memory grows with the new tokens, and not with the
/// context.
void run(const RunArgs& args, const Context& context);

[[nodiscard]] std::size_t workspace_size(const PrepareArgs& args, const Context& context = {});
[[nodiscard]] std::size_t workspace_size(const RotateAndCacheArgs& args,
                                         const Context& context = {});
[[nodiscard]] std::size_t workspace_size(const AttendArgs& args, const Context& context = {});
[[nodiscard]] std::size_t workspace_size(const ProjectOutArgs& args, const Context& context = {});
[[nodiscard]] std::size_t workspace_size(const RunArgs& args, const Context& context = {});

}  // namespace latenta
