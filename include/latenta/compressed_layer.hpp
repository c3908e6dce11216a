// One attention layer of DeepSeek-V4 or V4.1, for a packed batch that mixes prefill and decode:
//
//   hidden -- prepare --> queries -- attend --> values -- project_out --> out
//
// Each token has one row of D channels, which is key and value for all H heads. A query sees the
// newest `window` rows, and entries that each pool `rate` tokens. The last R channels turn, in
// adjacent pairs. X is the hidden width, Q the query rank, I an indexer's heads and W their width.
#pragma once

#include <cstddef>
#include <cstdint>
#include <limits>
#include <optional>

#include "latenta/compress.hpp"
#include "latenta/project.hpp"

namespace latenta {

/// The members are those of CompressArgs.
struct CompressorWeights {
  Projection values{};                ///< [n D, X]
  std::optional<Projection> gates{};  ///< [n D, X]
  std::optional<TensorView> position_bias{};
  HeadNorm norm{};
  bool overlap = false;
};

/// Its keys come from `compressor`, or from `k`. With neither, an earlier layer has cached them.
struct EntryIndexerWeights {
  Projection q{};             ///< [I * W, Q]
  Projection head_weights{};  ///< [I, X]
  std::optional<CompressorWeights> compressor{};
  std::optional<Projection> k{};  ///< [W, D], of the layer's entries before they are turned
  HeadNorm k_norm{};
};

/// One layer picks, for each token, its newest block of entries and those with the best scores.
/// The indexers of later layers choose only among them.
struct Candidates {
  std::int64_t block_size = 0;
  std::int64_t blocks = 0;
  bool picks = false;
};

struct CompressedWeights {
  std::int64_t heads = 0;
  Projection q_down{};  ///< [Q, X]
  HeadNorm q_norm{};
  Projection q_up{};                ///< [H * D, Q]
  std::optional<float> head_eps{};  ///< If set, each query head gets a norm without a weight
  Projection kv{};                  ///< [D, X]
  HeadNorm kv_norm{};
  TensorView sink{};                                      ///< [H], float32
  float scale = std::numeric_limits<float>::quiet_NaN();  ///< Of the softmax; required
  std::int64_t groups = 0;                                ///< G, which divides H * D
  Projection out_down{};  ///< [G * O, H * D / G]: each group has rows of its own, as with HeadRows
  Projection out_up{};    ///< [X, G * O]
  std::int64_t window = 0;
  std::int64_t rate = 0;  ///< 0 in a layer that sees only its window
  /// Without one, a layer with a rate reads the entries that an earlier layer has cached.
  std::optional<CompressorWeights> compressor{};
  std::optional<std::int64_t> top_k{};  ///< A sparse layer sees so many entries
  /// Without one, a sparse layer takes an earlier layer's selection.
  std::optional<EntryIndexerWeights> indexer{};
  std::optional<Candidates> candidates{};
};

/// Rows are latents with R = 0. Each cache has a page size of its own.
///
/// Caches with different tables may lie in one pool of blocks, page p of each in block p, if a step
/// uses no page through two tables. That is checked wherever index values are.
struct CompressedCaches {
  LatentCache window{};
  std::optional<LatentCache> entries{};
  std::optional<LatentCache> keys{};      ///< An indexer's
  std::optional<TensorView> state{};      ///< The compressor's, as in CompressArgs; any value dtype
  std::optional<TensorView> key_state{};  ///< That of the indexer's compressor
};

struct CompressedLayer {
  CompressedWeights weights{};
  CompressedCaches caches{};
  bool round_probabilities = false;  ///< As in AttentionArgs
  bool batch_invariant = false;      ///< Likewise
};

/// The new tokens of B sequences, packed one sequence after another.
struct CompressedStep {
  TensorView seq_lens{};      ///< [B], the new tokens included
  TensorView cu_seqlens_q{};  ///< [B + 1]
  /// No sequence is longer. It is all that a step reads on the host, so a captured step can be
  /// replayed with any lengths up to it.
  std::int64_t longest = 0;
  /// [B, columns]. Token p lies in page window_table[b, p / page_size % columns], so the table may
  /// be a ring. Only the pages of the new tokens and their windows are read.
  TensorView window_table{};
  std::optional<TensorView> entry_table{};  ///< [B, pages per sequence], for `entries` and `keys`
  std::optional<TensorView> state_table{};  ///< For both states, as in CompressArgs
  TensorView cos_sin{};                     ///< [P, R]: R/2 cosines, R/2 sines
  std::optional<TensorView> positions{};    ///< [T] rows of cos_sin; by default a token's place
  std::optional<TensorView> entry_positions{};  ///< [T], as `positions` of CompressArgs
  std::optional<TensorView> window_sizes{};     ///< [T], each in [1, window], for a shorter window
  /// [T, top_k], int32. An indexer writes the numbers of its entries there, and a sparse layer
  /// without one reads them. Neither happens while longest / rate is at most top_k.
  std::optional<TensorView> selection{};
  std::optional<TensorView> candidates{};  ///< [T, blocks], int32; likewise
};

struct CompressedQueries {
  TensorView q{};  ///< [T, H, D]
  /// [T, I, W], and [T, I] in float32. Needed if the layer's indexer has to choose.
  std::optional<TensorView> index_q{};
  std::optional<TensorView> index_weights{};
};

struct CompressedPrepareArgs {
  const CompressedLayer& layer;
  const CompressedStep& step;
  TensorView hidden{};          ///< [T, X], in the caches' dtype
  CompressedQueries queries{};  ///< Result
};

struct CompressedAttendArgs {
  const CompressedLayer& layer;
  const CompressedStep& step;
  CompressedQueries queries{};
  TensorView values{};  ///< Result [T, H, D], any value dtype; still turned
};

struct CompressedProjectOutArgs {
  const CompressedWeights& weights;
  TensorView values{};  ///< [T, H, D]
  TensorView cos_sin{};
  TensorView positions{};  ///< [T]
  TensorView out{};        ///< Result [T, X], any value dtype
};

struct CompressedRunArgs {
  const CompressedLayer& layer;
  const CompressedStep& step;
  TensorView hidden{};  ///< [T, X], in the caches' dtype
  TensorView out{};     ///< Result [T, X], any value dtype
};

/// Projects, normalises and rotates; compresses; writes all of the layer's caches.
void prepare(const CompressedPrepareArgs& args, const Context& context);

/// One softmax over the window, the entries and the sink.
void attend(const CompressedAttendArgs& args, const Context& context);

/// Turns the values back by their query's position, and projects each group, then all.
void project_out(const CompressedProjectOutArgs& args, const Context& context);

/// All three. Queries exist for a few hundred tokens at a time.
void run(const CompressedRunArgs& args, const Context& context);

[[nodiscard]] std::size_t workspace_size(const CompressedPrepareArgs& args,
                                         const Context& context = {});
[[nodiscard]] std::size_t workspace_size(const CompressedAttendArgs& args,
                                         const Context& context = {});
[[nodiscard]] std::size_t workspace_size(const CompressedProjectOutArgs& args,
                                         const Context& context = {});
[[nodiscard]] std::size_t workspace_size(const CompressedRunArgs& args,
                                         const Context& context = {});

}  // namespace latenta
