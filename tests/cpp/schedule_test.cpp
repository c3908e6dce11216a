// One decode step in DeepSeek-V3's shape keeps 64 threads busy, in little memory.
#include <algorithm>
#include <numeric>

#include "cpu/attention/attention_plan.hpp"
#include "cpu/matmul/gemm_plan.hpp"
#include "cpu/threads/parallel.hpp"
#include "support.hpp"

namespace latenta::cpu {
namespace {

constexpr int kThreads = 64;
constexpr double kMostOfMean = 1.3;

double most_of_mean(const std::vector<Index>& work) {
  return static_cast<double>(std::ranges::max(work) * std::ssize(work)) /
         static_cast<double>(std::reduce(work.begin(), work.end()));
}

/// Each thread's own share of products that run together; none takes from another.
std::vector<Index> work_of(std::initializer_list<GemmExtent> products, int threads) {
  std::vector<Index> work(threads);
  Index expected = 0;
  for (const GemmExtent& extent : products) {
    const GemmPlan plan(extent, threads, threads * kPartialSums);
    expected += extent.tokens * extent.heads * extent.columns * extent.depth;
    for (int thread = 0; thread < threads; ++thread) {
      const Range own = share_of(plan.tasks(), thread, threads);
      for (Index i = own.begin; i < own.end; ++i) {
        const GemmTask task = plan.task(i);
        work[thread] += task.tokens.size() * task.columns.size() * task.depth.size();
      }
    }
  }
  EXPECT_EQ(std::reduce(work.begin(), work.end()), expected);
  return work;
}

TEST(Schedule, EveryProjectionOfADecodeStepIsEven) {
  for (const Weights weights : {Weights::kPacked, Weights::kInPlace}) {
    const auto of = [&](Index columns, Index depth, Index unit = 1) {
      return extent_of(
          {1, 1, columns, depth, unit, 0, weights == Weights::kPacked ? kStreamedSlice : 0},
          weights);
    };
    EXPECT_LE(most_of_mean(work_of({of(1536, 7168), of(576, 7168)}, kThreads)), kMostOfMean);
    EXPECT_LE(most_of_mean(work_of({of(24576, 1536, 192)}, kThreads)), kMostOfMean);
    EXPECT_LE(most_of_mean(work_of({of(7168, 16384)}, kThreads)), kMostOfMean);
  }
  const GemmExtent absorb = extent_of({1, 128, 512, 128, 1}, Weights::kLaidOutAsUsed);
  EXPECT_LE(most_of_mean(work_of({absorb}, kThreads)), kMostOfMean);
  const GemmExtent expand = extent_of({1, 128, 128, 512, 1}, Weights::kInPlace);
  EXPECT_LE(most_of_mean(work_of({expand}, kThreads)), kMostOfMean);
}

TEST(Schedule, AnyProductIsCoveredByTasksThatAreNotEmpty) {
  for (unsigned round = 1; round < 300; ++round) {
    std::mt19937 generator(round);
    const auto size = [&](unsigned most) { return static_cast<Index>(generator() % most) + 1; };
    const Index unit = round % 2 == 0 ? 1 : size(200);
    const GemmExtent extent = extent_of({size(round % 3 == 0 ? 600 : 16), 1, 64 * unit * size(9),
                                         size(5000), unit, 0, round % 4 < 2 ? kStreamedSlice : 0},
                                        static_cast<Weights>(generator() % 3));
    const auto threads = static_cast<int>(size(70));
    work_of({extent}, threads);
    const GemmPlan plan(extent, threads, threads * kPartialSums);
    const GemmTask last = plan.task(plan.tasks() - 1);
    EXPECT_GT(std::min({last.tokens.size(), last.columns.size(), last.depth.size()}), 0);
    EXPECT_EQ(last.columns.begin % unit, 0);
  }
}

TEST(Schedule, AttentionOfOneSequenceIsEven) {
  for (const Index keys : {2048, 4096, 32768}) {  // The first is a sparse layer's
    std::vector<SequencePlan> batch{{.tokens = {0, 1}, .keys = {0, keys}}};
    AttentionShape shape{.group = 128, .block_rows = 128, .min_split = 512};
    shape.block_rows = block_rows_for(shape, batch, kThreads);
    const AttentionPlan plan(shape, batch, kThreads);
    std::vector<Index> work(kThreads);
    for (Index i = 0; i < plan.tasks(); ++i)
      *std::ranges::min_element(work) += plan.task(i).rows.size() * plan.task(i).keys.size();
    EXPECT_LE(most_of_mean(work), kMostOfMean) << keys << " keys";
  }
}

TEST(Schedule, ASmallProductTakesNoMoreScratchOnManyThreads) {
  const test::Tensor x(DType::kBFloat16, {1, 1, 512});
  const test::Tensor weight(DType::kBFloat16, {256, 512});
  const test::Tensor out(DType::kBFloat16, {1, 1, 256});
  const ProjectArgs args{.x = x.view(), .projection = {weight.view()}, .out = out.view()};
  EXPECT_EQ(workspace_size(args, test::on_threads(kThreads)),
            workspace_size(args, test::on_threads(2)));
}

}  // namespace
}  // namespace latenta::cpu
