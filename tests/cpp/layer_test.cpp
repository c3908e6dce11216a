#include <array>
#include <deque>
#include <numeric>

#include "support.hpp"

namespace latenta::test {
namespace {

constexpr Index kTokens = 40;
constexpr Index kHidden = 24;
constexpr Index kRank = 16;
constexpr Index kHeads = 2;
constexpr Index kLatent = 48;
constexpr Index kRope = 4;
constexpr Index kHead = 8;  // N, V, and an indexer's width
constexpr Index kPage = 8;

/// One sequence, on pages in order.
class LayerTest : public KernelTest {
 protected:
  TensorView keep(Tensor tensor) { return tensors_.emplace_back(std::move(tensor)).view(); }
  TensorView values(std::initializer_list<Index> shape) { return keep(random(shape)); }
  TensorView room(std::initializer_list<Index> shape) { return keep(Tensor(dtype(), shape)); }
  TensorView list(std::vector<Index> entries) {
    return indices(lists_.emplace_back(std::move(entries)));
  }

  Layer new_layer(std::optional<Index> top_k) {
    Layer layer{.weights = {.attention = {.heads = kHeads,
                                          .q_down = Projection{values({kRank, kHidden})},
                                          .q_norm = RmsNorm{values({kRank})},
                                          .q_up = {values({kHeads * (kHead + kRope), kRank})},
                                          .kv_down = {values({kLatent + kRope, kHidden})},
                                          .kv_norm = {values({kLatent})},
                                          .kv_up = {values({kHeads * 2 * kHead, kLatent})}},
                            .out = {values({kHidden, kHeads * kHead})},
                            .scale = 0.05F,
                            .top_k = top_k},
                .cache = {room({5, kPage, kLatent}), room({5, kPage, kRope})},
                .options = {.context_chunk = 6}};
    if (!top_k) return layer;
    layer.weights.indexer = {.q = {values({16 * kHead, kRank})},
                             .k = {values({kHead, kHidden})},
                             .k_norm = {values({kHead}), values({kHead})},
                             .head_weights = {values({16, kHidden})}};
    layer.key_cache = {room({5, kPage, kHead}), room({5, kPage, 0})};
    return layer;
  }

  Step step_for(const Layer& layer, Range tokens) {
    std::vector<Index> places(tokens.size());
    std::iota(places.begin(), places.end(), tokens.begin);
    if (!cos_sin_) cos_sin_ = values({kTokens, kRope});
    const Index top_k = layer.weights.top_k.value_or(1);
    return {.plan = plans_.emplace_back(
                plan(shape_of(layer), std::array{tokens.end}, std::array{tokens.size()})),
            .block_table = list({0, 1, 2, 3, 4}).split(0, 1),
            .seq_lens = list({tokens.end}),
            .cu_seqlens_q = list({0, tokens.size()}),
            .slots = list(places),
            .positions = list(places),
            .cos_sin = cos_sin_,
            .selection = keep(Tensor(DType::kInt64, {tokens.size(), top_k}))};
  }

  /// Runs `hidden` in steps that end at `ends`, and notes their paths.
  TensorView in_steps(const Layer& layer, const TensorView& hidden,
                      const std::vector<Index>& ends) {
    const TensorView out = room({kTokens, kHidden});
    paths.clear();
    for (Index first = 0; const Index end : ends) {
      const Step step = step_for(layer, {first, end});
      paths.push_back(step.plan.front().path);
      test::run(latenta::run, RunArgs{layer, step, hidden.narrow(0, first, end - first),
                                      out.narrow(0, first, end - first)});
      first = end;
    }
    return out;
  }

  static void expect_near(const TensorView& got, const TensorView& expected, double share) {
    for (Index t = 0; t < kTokens; ++t) {
      double largest = 0;
      for (Index d = 0; d < kHidden; ++d)
        largest = std::max(largest, std::abs(value_at(expected, t, d)));
      for (Index d = 0; d < kHidden; ++d)
        ASSERT_NEAR(value_at(got, t, d), value_at(expected, t, d), share * largest) << t;
    }
  }

  std::vector<Path> paths;

 private:
  std::deque<Tensor> tensors_;
  std::deque<std::vector<Index>> lists_;
  std::deque<std::vector<Route>> plans_;
  std::optional<TensorView> cos_sin_;
};

TEST_P(LayerTest, AllPathsAgree) {
  const Layer layer = new_layer(std::nullopt);
  const TensorView hidden = values({kTokens, kHidden});
  const TensorView whole = in_steps(layer, hidden, {kTokens});
  const TensorView stepped = in_steps(layer, hidden, {14, 15, 39, kTokens});
  EXPECT_EQ(paths, (std::vector{Path::kFresh, Path::kAbsorbed, Path::kContinued, Path::kAbsorbed}));
  expect_near(stepped, whole, 8 * epsilon());
}

TEST_P(LayerTest, TheStagesOfASparseLayerAreItsRun) {
  const Layer layer = new_layer(9);
  const TensorView hidden = values({kTokens, kHidden});
  const TensorView whole = in_steps(layer, hidden, {kTokens});
  EXPECT_EQ(paths, std::vector{Path::kSparse});

  const Step step = step_for(layer, {0, kTokens});
  const Queries queries{.q = room({kTokens, kHeads, kLatent}),
                        .q_rope = room({kTokens, kHeads, kRope}),
                        .absorbed = true,
                        .index_q = room({kTokens, 16, kHead}),
                        .index_weights = keep(Tensor(DType::kFloat32, {kTokens, 16}))};
  const TensorView attended = room({kTokens, kHeads, kHead});
  const TensorView out = room({kTokens, kHidden});
  test::run(prepare, PrepareArgs{layer, step, hidden, queries});
  test::run(attend, AttendArgs{layer, step, queries, attended});
  test::run(project_out, ProjectOutArgs{layer, attended, out});
  expect_near(out, whole, 0);
}

TEST_P(LayerTest, RotateAndCacheTakesAnEnginesOwnProjections) {
  const Layer layer = new_layer(std::nullopt);
  const Step step = step_for(layer, {0, kTokens});
  const TensorView q_rope = values({kTokens, kHeads, kRope});
  const TensorView latent = values({kTokens, kLatent});
  const TensorView rope = values({kTokens, kRope});
  RotateAndCacheArgs args{layer,
                          step,
                          {values({kTokens, kHeads, kHead}), q_rope, latent, rope},
                          {room({kTokens, kHeads, kHead}), room({kTokens, kHeads, kRope})}};
  args.projected.rope = rope.narrow(1, 0, 2);
  EXPECT_THROW(test::run(rotate_and_cache, args), Error);
  EXPECT_TRUE(std::isnan(value_at(layer.cache.latent, 0)));
  args.projected.rope = rope;
  test::run(rotate_and_cache, args);

  const TensorView angles = step.cos_sin.value_or(TensorView{});
  for (Index t = 0; t < kTokens; ++t) {
    const auto expect_rotated = [&](double got, double first, double second) {
      const double expected = first * value_at(angles, t, 0) - second * value_at(angles, t, 2);
      EXPECT_NEAR(got, expected, epsilon() * (1 + std::abs(expected))) << t;
    };
    expect_rotated(value_at(args.queries.q_rope, t, 1, 0), value_at(q_rope, t, 1, 0),
                   value_at(q_rope, t, 1, 2));
    expect_rotated(value_at(layer.cache.rope, t / kPage, t % kPage, 0), value_at(rope, t, 0),
                   value_at(rope, t, 2));
    EXPECT_EQ(value_at(layer.cache.latent, t / kPage, t % kPage, 5), value_at(latent, t, 5));
  }
}

TEST_P(LayerTest, AFaultOfALateStageComesBeforeAnyWrite) {
  Layer layer = new_layer(std::nullopt);
  Step step = step_for(layer, {0, kTokens});
  const RunArgs args{layer, step, values({kTokens, kHidden}), room({kTokens, kHidden})};
  step.seq_lens = list({kTokens - 1});
  EXPECT_THROW(test::run(latenta::run, args), Error);
  step.seq_lens = list({kTokens});
  layer.weights.out.weight = values({kHidden, 3});
  EXPECT_THROW(test::run(latenta::run, args), Error);
  EXPECT_TRUE(std::isnan(value_at(layer.cache.latent, 0)));
}

TEST_P(LayerTest, AnExecutorRunsEveryStage) {
  const Layer layer = new_layer(9);
  const Step step = step_for(layer, {0, kTokens});
  const TensorView hidden = values({kTokens, kHidden});
  const TensorView out = room({kTokens, kHidden});
  int runs = 0;
  const Executor backwards = [&](int count, const std::function<void(int)>& body) {
    ++runs;
    for (int i = count; i-- > 0;) body(i);
  };
  test::run(latenta::run, RunArgs{layer, step, hidden, out}, {.threads = 4, .executor = backwards});
  EXPECT_GT(runs, 0);
  expect_near(out, in_steps(layer, hidden, {kTokens}), 0);
}

INSTANTIATE_TEST_SUITE_P(Kernels, LayerTest, all_kernels(), kernel_name);

}  // namespace
}  // namespace latenta::test
