#include <algorithm>
#include <array>
#include <numeric>

#include "support.hpp"

namespace latenta::test {
namespace {

struct Shape {
  Index queries, heads, keys, latent, rope;
};

constexpr std::array kShapes{Shape{1, 1, 1, 1, 0},      Shape{1, 5, 67, 33, 3},
                             Shape{1, 16, 1100, 64, 8}, Shape{3, 2, 0, 8, 2},
                             Shape{70, 4, 130, 9, 1},   Shape{2, 9, 65, 290, 0},
                             Shape{1, 2, 2200, 17, 2}};
constexpr float kScale = 0.3F;

/// One sequence whose keys are the rows of `latent` and `rope`, and whose values are its latents.
struct Sequence {
  Tensor q, q_rope, latent, rope, out, lse;

  [[nodiscard]] std::vector<double> scores(const Shape& shape, Index t, Index h) const {
    std::vector<double> all(std::max<Index>(0, t + 1 + shape.keys - shape.queries));
    for (const auto& [queries, keys] :
         {std::pair{q.view(), latent.view()}, {q_rope.view(), rope.view()}}) {
      for (Index j = 0; j < std::ssize(all); ++j) {
        for (Index c = 0; c < keys.shape[2]; ++c) {
          all[j] += kScale * value_at(queries, t, h, c) * value_at(keys, j, 0, c);
        }
      }
    }
    return all;
  }

  void expect_row(const Shape& shape, Index t, Index h, double tolerance) const {
    std::vector<double> weights = scores(shape, t, h);
    for (double& weight : weights) weight = std::exp(weight);
    const double total = std::reduce(weights.begin(), weights.end());
    if (weights.empty()) {
      ASSERT_EQ(value_at(lse.view(), t, h), -INFINITY);
    } else {
      ASSERT_NEAR(value_at(lse.view(), t, h), std::log(total), 1e-4);
    }
    const TensorView values = latent.view();
    for (Index c = 0; c < shape.latent; ++c) {
      double expected = 0;
      for (Index j = 0; j < std::ssize(weights); ++j)
        expected += weights[j] / total * value_at(values, j, 0, c);
      ASSERT_NEAR(value_at(out.view(), t, h, c), expected, tolerance)
          << t << ", " << h << ", " << c;
    }
  }

  void expect_result(const Shape& shape, double tolerance) const {
    for (Index row = 0; row < shape.queries * shape.heads; row += 3) {
      expect_row(shape, row / shape.heads, row % shape.heads, tolerance);
    }
  }
};

class Attention : public KernelTest {
 protected:
  Sequence sequence(const Shape& shape) {
    return {.q = random({shape.queries, shape.heads, shape.latent}),
            .q_rope = random({shape.queries, shape.heads, shape.rope}),
            .latent = random({shape.keys, 1, shape.latent}),
            .rope = random({shape.keys, 1, shape.rope}),
            .out = Tensor(dtype(), {shape.queries, shape.heads, shape.latent}),
            .lse = Tensor(DType::kFloat32, {shape.queries, shape.heads})};
  }
};

TEST_P(Attention, DecodeMatchesPlainLoops) {
  for (const Shape& shape : kShapes) {
    const Sequence s = sequence(shape);
    std::vector<Index> pages(shape.keys);
    std::iota(pages.begin(), pages.end(), 0);
    for (const bool rounded : {false, true}) {
      run(mla_decode, {.q_latent = s.q.view(),
                       .q_rope = s.q_rope.view(),
                       .cache = {s.latent.view(), s.rope.view()},
                       .block_table = indices(pages).split(0, 1),
                       .seq_lens = indices({shape.keys}),
                       .cu_seqlens_q = indices({0, shape.queries}),
                       .scale = kScale,
                       .round_probabilities = rounded,
                       .out = s.out.view(),
                       .lse = s.lse.view()});
      s.expect_result(shape, epsilon());
    }
  }
}

TEST_P(Attention, VarlenMatchesPlainLoops) {
  for (const Shape& shape : kShapes) {
    const Sequence s = sequence(shape);
    run(varlen_attention, {.q = s.q.view(),
                           .k = s.latent.view(),
                           .v = s.latent.view(),
                           .cu_seqlens_q = indices({0, shape.queries}),
                           .cu_seqlens_k = indices({0, shape.keys}),
                           .q_rope = s.q_rope.view(),
                           .k_rope = s.rope.view(),
                           .scale = kScale,
                           .out = s.out.view(),
                           .lse = s.lse.view()});
    s.expect_result(shape, epsilon());
  }
}

TEST_P(Attention, PagedMatchesPlainLoops) {
  for (const Shape& shape : kShapes) {
    const Sequence s = sequence(shape);
    std::vector<Index> pages(shape.keys);
    std::iota(pages.begin(), pages.end(), 0);
    run(paged_attention, {.q = s.q.view(),
                          .k_cache = s.latent.view().split(1, 1),
                          .v_cache = s.latent.view().split(1, 1),
                          .block_table = indices(pages).split(0, 1),
                          .seq_lens = indices({shape.keys}),
                          .cu_seqlens_q = indices({0, shape.queries}),
                          .q_rope = s.q_rope.view(),
                          .rope_cache = s.rope.view().split(1, 1),
                          .scale = kScale,
                          .out = s.out.view(),
                          .lse = s.lse.view()});
    s.expect_result(shape, epsilon());
  }
}

TEST_P(Attention, OneCallJoinsSegmentsOfDifferentKindsAndNeedsNoLse) {
  const Shape shape{1, 5, 67, 33, 3};
  const Sequence s = sequence(shape);
  std::vector<Index> slots(30);
  std::iota(slots.begin(), slots.end(), 0);
  const std::vector<Index> first{30};
  const std::vector<Index> offsets{0, shape.keys};
  const std::array segments{
      Segment{.cache = {s.latent.view(), s.rope.view()}, .indices = indices(slots).split(0, 1)},
      Segment{.first_visible = indices(first),
              .cu_seqlens_k = indices(offsets),
              .k = s.latent.view(),
              .k_rope = s.rope.view()}};
  AttentionArgs args{.q = s.q.view(),
                     .q_rope = s.q_rope.view(),
                     .segments = segments,
                     .scale = kScale,
                     .out = s.out.view(),
                     .lse = s.lse.view()};
  run(attention, args);
  s.expect_result(shape, epsilon());

  const Tensor alone(dtype(), {shape.queries, shape.heads, shape.latent});
  args.out = alone.view();
  args.lse.reset();
  run(attention, args);
  for (Index c = 0; c < shape.latent; ++c)
    EXPECT_EQ(value_at(alone.view(), 0, 4, c), value_at(s.out.view(), 0, 4, c));
}

TEST_P(Attention, ACacheInStripsUnderAMaskMatchesPlainLoops) {
  constexpr Index kPage = 24;
  for (const Shape& shape : {Shape{1, 2, 67, 48, 16}, {1, 16, 130, 64, 32}, {37, 3, 72, 32, 16}}) {
    const Sequence s = sequence(shape);
    const Index count = ceil_div(shape.keys, kPage);
    const Tensor latents(dtype(), {count, kPage, shape.latent});
    const Tensor ropes(dtype(), {count, kPage, shape.rope});
    const LatentCache cache{.latent = latents.view(), .rope = ropes.view(), .nz = true};
    std::vector<Index> places(shape.keys);
    std::iota(places.begin(), places.end(), 0);
    const auto rows = [&](const Tensor& tensor, Index width) {
      return TensorView::dense(tensor.view().data, dtype(), {shape.keys, width});
    };
    write_cache({rows(s.latent, shape.latent), rows(s.rope, shape.rope), cache, indices(places)});
    const Index strip = 32 / size_of(dtype());
    ASSERT_EQ(
        std::memcmp(cache.latent.at(0) + (kPage + 3) * 32, s.latent.view().at(3, 0, strip), 32), 0);

    // It hides what `causal` would.
    std::vector<std::uint8_t> hide(shape.queries * shape.keys);
    for (Index i = 0; i < std::ssize(hide); ++i)
      hide[i] = i % shape.keys > i / shape.keys + shape.keys - shape.queries ? 1 : 0;
    for (const bool rounded : {false, true}) {
      run(mla_decode,
          {.q_latent = s.q.view(),
           .q_rope = s.q_rope.view(),
           .cache = cache,
           .block_table = indices(places).narrow(0, 0, count).split(0, 1),
           .seq_lens = indices({shape.keys}),
           .cu_seqlens_q = indices({0, shape.queries}),
           .scale = kScale,
           .causal = false,
           .round_probabilities = rounded,
           .out = s.out.view(),
           .lse = s.lse.view(),
           .hide = TensorView::dense(hide.data(), DType::kUInt8, {1, shape.queries, shape.keys})});
      s.expect_result(shape, epsilon());
    }
  }
}

TEST_P(Attention, MergeAveragesStatesOfEqualWeight) {
  for (const Index width : {1, 37}) {
    const std::array outs{random({3, 19, width}), random({3, 19, width})};
    const Tensor weight = Tensor::random(DType::kFloat32, {3, 19}, 1);
    const Tensor out(dtype(), {3, 19, width});
    const Tensor lse(DType::kFloat32, {3, 19});
    run(merge_states, {std::array{outs[0].view(), outs[1].view()},
                       std::array{weight.view(), weight.view()}, out.view(), lse.view()});
    const auto last = [&](const Tensor& tensor) {
      return value_at(tensor.view(), 2, 18, width - 1);
    };
    EXPECT_EQ(last(out), (last(outs[0]) + last(outs[1])) / 2);
    EXPECT_NEAR(value_at(lse.view(), 2, 18), value_at(weight.view(), 2, 18) + std::log(2), 1e-6);
  }
}

INSTANTIATE_TEST_SUITE_P(Kernels, Attention, all_kernels(), kernel_name);

}  // namespace
}  // namespace latenta::test
