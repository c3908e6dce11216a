#include "cpu/attention/attention_plan.hpp"

#include <algorithm>
#include <bit>
#include <cstdint>

namespace latenta::cpu {
namespace {

/// Each thread should get this many tasks. More would shorten the wait for the last one, but each
/// piece of a block leaves a state to merge.
constexpr Index kTasksPerThread = 4;

/// Returns the last sequence whose `first` is at most `i`. Sequences that own nothing come before
/// it.
Index owner_of(std::span<const SequencePlan> sequences, Index SequencePlan::* first, Index i) {
  return std::ranges::upper_bound(sequences, i, {}, first) - sequences.begin() - 1;
}

/// Tasks with fewer keys than this are joined, unless a thread would then finish later.
constexpr Index kShortTask = 2048;

/// A single sequence should have work for this many threads.
constexpr Index kManyThreads = 64;

Index least_split(const AttentionShape& shape) { return std::max(shape.min_split / 2, shape.tile); }

Index splits_wanted(const AttentionShape& shape, Index rows) {
  const Index blocks = shape.kv_heads * ceil_div(rows, kSmallerBlocks.back());
  return ceil_div(kManyThreads, std::max<Index>(blocks, 1));
}

Index split_keys_of(const AttentionShape& shape, Index rows, Index keys) {
  const Index wanted = ceil_div(keys, splits_wanted(shape, rows));
  const Index least = std::max(std::min(wanted, shape.min_split), least_split(shape));
  return round_up(std::max(least, ceil_div(keys, kMaxSplits)), shape.tile);
}

Index head_runs(const AttentionShape& shape) { return shape.kv_heads / shape.task_heads; }

bool feeds_all(const AttentionShape& shape, Index block_rows,
               std::span<const SequencePlan> sequences, int threads) {
  Index tasks = 0;
  for (const SequencePlan& plan : sequences) {
    const Index rows = plan.tokens.size() * shape.group;
    const Index keys = std::min(plan.keys.size(), shape.window.value_or(plan.keys.size()));
    tasks += head_runs(shape) * ceil_div(rows, block_rows) *
             ceil_div(keys, split_keys_of(shape, rows, keys));
  }
  return kTasksPerThread * round_up(tasks, threads) <= (kTasksPerThread + 1) * tasks;
}

}  // namespace

Index task_heads_for(AttentionShape shape, Index most, std::span<const SequencePlan> sequences,
                     int threads) {
  const auto has_few_rows = [&](const SequencePlan& plan) {
    return plan.tokens.size() * shape.group <= kHeadRows;
  };
  if (most == 1 || !std::ranges::all_of(sequences, has_few_rows)) return 1;
  for (shape.task_heads = most; shape.task_heads > 1; --shape.task_heads) {
    if (shape.kv_heads % shape.task_heads == 0 && feeds_all(shape, kHeadRows, sequences, threads))
      break;
  }
  return shape.task_heads;
}

Index block_rows_for(const AttentionShape& shape, std::span<const SequencePlan> sequences,
                     int threads) {
  Index rows = shape.block_rows;
  for (const Index fewer : kSmallerBlocks) {
    if (fewer < rows && !feeds_all(shape, rows, sequences, threads)) rows = fewer;
  }
  return rows;
}

PlanBounds::PlanBounds(const AttentionShape& shape, const BatchBounds& batch, int threads) {
  const Index most_splits = std::clamp(ceil_div(batch.most_keys, shape.min_split),
                                       splits_wanted(shape, shape.group), kMaxSplits);
  const Index splits =
      std::clamp<Index>(ceil_div(batch.most_keys, least_split(shape)), 1, most_splits);
  const Index blocks =
      batch.tokens * shape.group / shape.block_rows + std::min(batch.sequences, batch.tokens);
  const Index tasks = shape.kv_heads * blocks * splits;
  workers = std::clamp<Index>(tasks, 1, threads);
  // A block is cut only if its work w exceeds task_work, and then into pieces of more than half of
  // task_work: fewer than 2w / task_work + 1 <= 3w / task_work of them.
  partials = threads == 1 || splits == 1
                 ? 0
                 : std::min(tasks / shape.task_heads, 3 * kTasksPerThread * threads);
  merge_depth = static_cast<Index>(std::bit_width(static_cast<std::uint64_t>(splits)));
}

AttentionPlan::AttentionPlan(const AttentionShape& shape, std::span<SequencePlan> sequences,
                             int threads)
    : shape_(shape), sequences_(sequences) {
  const auto rows_of = [&](const SequencePlan& plan) { return plan.tokens.size() * shape.group; };
  const auto block_of = [&](const SequencePlan& plan) {
    return std::min(rows_of(plan), shape.block_rows);
  };

  Index work = 0;  // In rows times keys
  for (Index b = 0; b < std::ssize(sequences); ++b) {
    if (shape.window) drop_unseen_keys(b);
    SequencePlan& plan = sequences[b];
    plan.blocks = ceil_div(rows_of(plan), shape.block_rows);
    work += head_runs(shape) * plan.blocks * block_of(plan) * plan.keys.size();
  }
  const Index task_work = threads == 1 ? work : ceil_div(work, threads * kTasksPerThread);

  for (SequencePlan& plan : sequences) {
    const Index keys = plan.keys.size();
    plan.split_keys = split_keys_of(shape, rows_of(plan), keys);
    const bool whole = block_of(plan) * keys <= task_work;
    plan.task_keys = plan.split_keys;
    while (plan.task_keys < keys && (whole || block_of(plan) * plan.task_keys * 2 <= task_work)) {
      plan.task_keys *= 2;
    }
    // A state that another core must fetch costs as much as some dozens of keys.
    const auto span_with = [&](Index task_keys) {
      return ceil_div(head_runs(shape) * plan.blocks * ceil_div(keys, task_keys), threads) *
             task_keys;
    };
    while (plan.task_keys < std::min(keys, kShortTask) &&
           span_with(2 * plan.task_keys) <= span_with(plan.task_keys))
      plan.task_keys *= 2;
    plan.pieces = std::max<Index>(1, ceil_div(keys, plan.task_keys));
    plan.first_task = tasks_;
    plan.first_partial = partials_;
    const Index count = head_runs(shape) * plan.blocks * plan.pieces;
    tasks_ += count;
    if (plan.pieces > 1) partials_ += count;
  }
}

AttentionTask AttentionPlan::task(Index i) const {
  if (i >= tasks_) return {};
  const Index b = owner_of(sequences_, &SequencePlan::first_task, i);
  const SequencePlan& plan = sequences_[b];
  const Index local = i - plan.first_task;
  const Index unit = local / plan.pieces;
  // Later blocks see more keys under a causal mask, so they go first.
  const Index first_row = (plan.blocks - 1 - unit % plan.blocks) * shape_.block_rows;
  const Index end_row = std::min(first_row + shape_.block_rows, plan.tokens.size() * shape_.group);
  const Index first_key = local % plan.pieces * plan.task_keys;
  const Range seen = visible_to_any(b, {first_row, end_row});
  const Index end_key = std::clamp(seen.end, first_key, first_key + plan.task_keys);
  return {.sequence = b,
          .kv_head = unit / plan.blocks * shape_.task_heads,
          .rows = {first_row, end_row},
          .keys = {first_key, end_key},
          .first_tile = std::clamp(seen.begin / shape_.tile * shape_.tile, first_key, end_key),
          .partial = plan.pieces > 1 ? plan.first_partial + local : -1};
}

AttentionTask AttentionPlan::task_of_partial(Index i) const {
  const SequencePlan& plan = sequences_[owner_of(sequences_, &SequencePlan::first_partial, i)];
  return task(plan.first_task + i - plan.first_partial);
}

Range AttentionPlan::visible_keys(Index b, Index row) const {
  const SequencePlan& plan = sequences_[b];
  const Index token = plan.tokens.begin + row / shape_.group;
  Index end = plan.keys.size() - (shape_.causal ? plan.tokens.end - 1 - token : 0);
  if (shape_.visible != nullptr)
    end = std::min(end, std::max<Index>(index_at(*shape_.visible, token), 0) - plan.dropped);
  end = std::max<Index>(end, 0);
  Index begin = std::max<Index>(end - shape_.window.value_or(end), 0);
  if (shape_.first_visible != nullptr) {
    const Index first = std::max<Index>(index_at(*shape_.first_visible, token), 0) - plan.dropped;
    begin = std::clamp(first, begin, end);
  }
  return {begin, end};
}

Range AttentionPlan::visible_to_any(Index b, Range rows) const {
  Range any{visible_keys(b, rows.begin).begin, visible_keys(b, rows.end - 1).end};
  // A later token sees less only if it has bounds of its own. The last step may end within a token.
  const bool any_order = shape_.visible != nullptr || shape_.first_visible != nullptr;
  for (Index row = rows.begin; any_order && row < rows.end + shape_.group; row += shape_.group) {
    const Range own = visible_keys(b, std::min(row, rows.end - 1));
    any = {std::min(any.begin, own.begin), std::max(any.end, own.end)};
  }
  return any;
}

void AttentionPlan::drop_unseen_keys(Index b) {
  SequencePlan& plan = sequences_[b];
  const Index rows = plan.tokens.size() * shape_.group;
  if (rows == 0) return;
  plan.dropped = visible_to_any(b, {0, rows}).begin;
  plan.keys.begin += plan.dropped;
}

}  // namespace latenta::cpu
