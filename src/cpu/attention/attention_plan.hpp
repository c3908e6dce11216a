// This cuts attention into tasks. It uses only integers, and is the same for every instruction set.
//
// The query rows that share keys (a sequence's tokens times the heads of one key head) are cut into
// blocks, and a sequence's keys into splits. A block's result is defined as the pairwise merge of
// its splits' states: (0,1), (2,3), ..., then those in pairs, and so on. Splits depend on the
// sequence alone. The batch and the thread count decide only how many splits one task takes. That
// is always an aligned power of two, and so a whole subtree, which is why they never change a bit.
// They may also make blocks smaller, or give a task several key heads, because no row's arithmetic
// depends on another row.
#pragma once

#include <array>
#include <optional>
#include <span>

#include "core/index.hpp"

namespace latenta::cpu {

/// One pass of score, softmax and accumulate covers at most this many keys. The stored rows of this
/// tile and of the next, which is being prefetched, fill 288 KB of L2 at MLA's widths. A panel of
/// values, as pairs of bfloat16, fills 16 KB of L1. A tile of floats has half as many keys.
inline constexpr Index kKeyTile = 128;

/// Where the keys are too few for all threads, blocks are cut into these numbers of rows.
inline constexpr std::array<Index, 3> kSmallerBlocks{64, 32, 16};

inline constexpr Index kMaxSplits = 128;

/// If no key head has more query rows than this, a task may take several heads of its keys. It then
/// reads each row of the cache from end to end, which memory delivers much faster than pieces.
inline constexpr Index kHeadRows = 16;

struct AttentionShape {
  Index kv_heads = 1;
  Index group = 1;             ///< Query heads for each key head
  Index block_rows = 1;        ///< Most rows in a block
  Index task_heads = 1;        ///< Key heads in a task; it divides `kv_heads`
  Index min_split = kKeyTile;  ///< In keys; it is halved if a sequence would feed few threads.
  Index tile = kKeyTile;
  bool causal = false;
  const TensorView* visible = nullptr;  ///< If set, each token sees at most this many keys.
  std::optional<Index> window{};        ///< If set, a token sees only the newest of those keys.
  const TensorView* first_visible = nullptr;  ///< If set, each token skips this many keys.
};

struct SequencePlan {
  Range tokens;  ///< Filled by the caller
  Range keys;    ///< Filled by the caller. The plan drops those before every window.
  Index dropped = 0;
  Index blocks = 0;      ///< For each key head
  Index split_keys = 0;  ///< Keys in a split
  Index task_keys = 0;   ///< Keys in a task
  Index pieces = 0;      ///< Tasks for each block; if several, each leaves a partial state
  Index first_task = 0;
  Index first_partial = 0;
};

struct AttentionTask {
  Index sequence = -1;   ///< Negative when the tasks have run out
  Index kv_head = 0;     ///< The first of its key heads
  Range rows;            ///< Row r is token r / group of the sequence, and head r % group
  Range keys;            ///< Counted from the sequence's first key that was not dropped
  Index first_tile = 0;  ///< Where, among `keys`, the first tile starts that any row may see
  Index partial = -1;    ///< Where the state goes; negative if it is the final result
};

/// This much is known of a batch before it is planned.
struct BatchBounds {
  Index sequences;
  Index tokens;
  Index most_keys;  ///< Of any one sequence
};

/// No plan for such a batch exceeds these bounds. Each grows with each of the batch's bounds.
struct PlanBounds {
  PlanBounds(const AttentionShape& shape, const BatchBounds& batch, int threads);

  Index workers;      ///< Threads that find a task
  Index partials;     ///< States that tasks leave to be merged
  Index merge_depth;  ///< States alive at once while a task merges its splits in order
};

/// Returns the rows of a block, or one of kSmallerBlocks if threads would otherwise wait.
Index block_rows_for(const AttentionShape& shape, std::span<const SequencePlan> sequences,
                     int threads);

/// Returns the most key heads for a task, up to `most`, that leave no thread waiting.
Index task_heads_for(AttentionShape shape, Index most, std::span<const SequencePlan> sequences,
                     int threads);

class AttentionPlan {
 public:
  AttentionPlan(const AttentionShape& shape, std::span<SequencePlan> sequences, int threads);

  [[nodiscard]] Index tasks() const { return tasks_; }
  [[nodiscard]] Index partials() const { return partials_; }
  [[nodiscard]] const SequencePlan& sequence(Index b) const { return sequences_[b]; }

  /// The pieces of one block are consecutive tasks, with consecutive partial states.
  [[nodiscard]] AttentionTask task(Index i) const;

  /// Returns the task that leaves partial state `i`.
  [[nodiscard]] AttentionTask task_of_partial(Index i) const;

  /// Returns the keys of its sequence that a row sees.
  [[nodiscard]] Range visible_keys(Index b, Index row) const;

 private:
  /// Returns the least range that holds the keys of all those rows.
  [[nodiscard]] Range visible_to_any(Index b, Range rows) const;
  void drop_unseen_keys(Index b);

  AttentionShape shape_;
  std::span<SequencePlan> sequences_;
  Index tasks_ = 0;
  Index partials_ = 0;
};

}  // namespace latenta::cpu
