#include "cpu/attention/attention_plan.hpp"

#include <gtest/gtest.h>

#include <bit>
#include <map>
#include <random>
#include <tuple>
#include <vector>

namespace latenta::cpu {
namespace {

constexpr AttentionShape kShape{
    .kv_heads = 2, .group = 5, .block_rows = 64, .min_split = 512, .causal = true};

std::vector<SequencePlan> random_batch(unsigned seed) {
  std::minstd_rand generator(seed);
  const auto size = [&](unsigned bits) {
    return static_cast<Index>(generator() % (1U << generator() % bits));
  };
  std::vector<SequencePlan> batch(generator() % 6);
  for (SequencePlan& sequence : batch) sequence = {.tokens = {0, size(8)}, .keys = {0, size(21)}};
  return batch;
}

void expect_within_bounds(const AttentionPlan& plan, const std::vector<SequencePlan>& batch,
                          int threads) {
  BatchBounds known{.sequences = std::ssize(batch), .tokens = 0, .most_keys = 0};
  for (const SequencePlan& sequence : batch) {
    known.tokens += sequence.tokens.size();
    known.most_keys = std::max(known.most_keys, sequence.keys.size());
  }
  const PlanBounds bounds(kShape, known, threads);
  EXPECT_LE(plan.partials(), bounds.partials);
  EXPECT_GE(bounds.workers, std::min<Index>(plan.tasks(), threads));
  for (const SequencePlan& sequence : batch) {
    // Split i is attended beside one state for each binary digit of i that is set.
    for (Index i = 0; i * sequence.split_keys < sequence.keys.size(); ++i)
      EXPECT_LT(std::popcount(static_cast<unsigned>(i)), bounds.merge_depth);
  }
}

void expect_exact_cover(std::vector<SequencePlan> batch, int threads) {
  const AttentionPlan plan(kShape, batch, threads);
  expect_within_bounds(plan, batch, threads);
  std::map<std::tuple<Index, Index, Index>, Index> keys_of_row;
  for (Index i = 0; i < plan.tasks(); ++i) {
    const AttentionTask task = plan.task(i);
    for (Index row = task.rows.begin; row < task.rows.end; ++row) {
      const Index seen = std::min(task.keys.end, plan.visible_keys(task.sequence, row).end);
      keys_of_row[{task.sequence, task.kv_head, row}] += std::max<Index>(0, seen - task.keys.begin);
    }
  }
  Index rows = 0;
  for (const SequencePlan& sequence : batch)
    rows += sequence.tokens.size() * kShape.group * kShape.kv_heads;
  ASSERT_EQ(std::ssize(keys_of_row), rows);
  for (const auto& [place, keys] : keys_of_row) {
    ASSERT_EQ(keys, plan.visible_keys(std::get<0>(place), std::get<2>(place)).end);
  }
}

TEST(AttentionPlan, CoversEveryVisibleKeyOnceWithBoundedScratch) {
  for (unsigned seed = 1; seed < 100; ++seed) {
    for (const int threads : {1, 3, 64}) expect_exact_cover(random_batch(seed), threads);
  }
}

void expect_own_splits(const SequencePlan& sequence) {
  std::vector<SequencePlan> alone{{.tokens = sequence.tokens, .keys = sequence.keys}};
  EXPECT_EQ(AttentionPlan(kShape, alone, 1).sequence(0).split_keys, sequence.split_keys);
  EXPECT_LE(ceil_div(sequence.keys.size(), sequence.split_keys), kMaxSplits);
  EXPECT_EQ(sequence.task_keys % sequence.split_keys, 0);
  EXPECT_TRUE(
      std::has_single_bit(static_cast<std::size_t>(sequence.task_keys / sequence.split_keys)));
}

TEST(AttentionPlan, TasksAreSubtreesOfSplitsThatDependOnTheSequenceAlone) {
  for (unsigned seed = 1; seed < 100; ++seed) {
    std::vector<SequencePlan> batch = random_batch(seed);
    const AttentionPlan plan(kShape, batch, 17);
    for (const SequencePlan& sequence : batch) expect_own_splits(sequence);
  }
}

TEST(AttentionPlan, OneLongSequenceFeeds64Threads) {
  std::vector<SequencePlan> batch{{.tokens = {0, 1}, .keys = {0, 32768}}};
  const AttentionShape decode{.group = 16, .block_rows = 64, .min_split = 512};
  EXPECT_GE(AttentionPlan(decode, batch, 64).tasks(), 64);
}

}  // namespace
}  // namespace latenta::cpu
