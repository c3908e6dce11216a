// 8-bit and sparse kernels at the edges of their tiles, where a sanitizer sees any stray access.
#include <numeric>

#include "support.hpp"

namespace latenta::test {
namespace {

/// Whole numbers in [-3, 3].
Tensor codes(DType dtype, std::initializer_list<Index> shape) {
  constexpr std::array<std::uint8_t, 7> kFloat8{0xC4, 0xC0, 0xB8, 0, 0x38, 0x40, 0x44};
  Tensor tensor(dtype, shape);
  for (Index i = 0; i < tensor.view().size(); ++i) {
    write(tensor.view().at(0) + i,
          dtype == DType::kInt8 ? static_cast<std::uint8_t>(i * i % 7 - 3) : kFloat8[i * i % 7]);
  }
  return tensor;
}

double code_at(const TensorView& view, Index i, Index j) {
  const Index place = i * view.strides[0] + j * view.strides[1];
  return static_cast<double>(place * place % 7 - 3);
}

class Quantised : public KernelTest {
 protected:
  void expect_exact_projection(DType stored, Index tokens, Index inputs, Index outputs,
                               bool transposed) {
    const Tensor x = random({tokens, 1, inputs});
    const Tensor weight =
        transposed ? codes(stored, {inputs, outputs}) : codes(stored, {outputs, inputs});
    const bool fp8 = stored == DType::kFloat8E4M3;
    const Tensor scale =
        fp8 ? Tensor::random(DType::kFloat32, {ceil_div(outputs, 128), ceil_div(inputs, 128)}, 1)
            : Tensor::random(DType::kFloat32, {outputs}, 1);
    const float step = 0.125F;
    Projection projection{.weight = transposed ? weight.view().transpose(0, 1) : weight.view(),
                          .scale = scale.view()};
    if (!fp8) projection.input_scale = TensorView::dense(&step, DType::kFloat32, {1});
    const Tensor out(DType::kFloat32, {tokens, 1, outputs});
    run(project, {.x = x.view(), .projection = projection, .out = out.view()});
    const Tensor packed(stored, {outputs, inputs});
    if (outputs % kPackedColumns == 0) {
      Projection prepared = projection;
      pack_weight(projection.weight, packed.view());
      prepared.weight = packed.view();
      prepared.packed = true;
      const Tensor again(DType::kFloat32, {tokens, 1, outputs});
      run(project, {.x = x.view(), .projection = prepared, .out = again.view()});
      ASSERT_EQ(std::memcmp(again.view().data, out.view().data, 4 * tokens * outputs), 0) << tokens;
    }
    for (Index n = outputs - 1; n >= 0; n -= 7) {
      double sum = 0;
      for (Index k = 0; k < inputs; ++k) {
        const double factor =
            fp8 ? value_at(scale.view(), n / 128, k / 128) : value_at(scale.view(), n) / step;
        sum += value_at(x.view(), tokens - 1, 0, k) * code_at(projection.weight, n, k) * factor;
      }
      ASSERT_EQ(value_at(out.view(), tokens - 1, 0, n), sum)
          << tokens << " x " << inputs << ", column " << n;
    }
  }
};

INSTANTIATE_TEST_SUITE_P(Kernels, Quantised, all_kernels(), kernel_name);

TEST_P(Quantised, ProjectionsAreExactInEveryForm) {
  for (const DType stored : {DType::kFloat8E4M3, DType::kInt8}) {
    for (const Index tokens : {1, 7, 33}) {
      for (const bool transposed : {false, true}) {
        expect_exact_projection(stored, tokens, 3, 5, transposed);
        expect_exact_projection(stored, tokens, 147, 131, transposed);
        expect_exact_projection(stored, tokens, 260, 64, transposed);
      }
    }
    expect_exact_projection(stored, 5, 1100, 64, false);  // Threads share its sums.
  }
}

TEST_P(Quantised, ProductsOfCodesAreExactInEveryType) {
  constexpr Index kDepth = 147;
  constexpr Index kOutputs = 37;
  const float one = 1;
  // The bytes of e4m3 stand for half as much in e4m3fnuz.
  for (const auto& [stored, factor] :
       {std::pair{DType::kFloat8E4M3, 1.0}, {DType::kFloat8E4M3Fnuz, 0.5}, {DType::kInt8, 1.0}}) {
    for (const Index tokens : {1, 33}) {
      // Values of -1, 0 and 1 are rounded to themselves.
      std::vector<float> a(tokens * kDepth);
      for (Index i = 0; i < std::ssize(a); ++i) a[i] = static_cast<float>(i * i % 5 % 3 - 1);
      const Tensor b = codes(stored, {kOutputs, kDepth});
      const Tensor bias = random({1, kOutputs});
      const Tensor out(DType::kFloat32, {tokens, 1, kOutputs});
      run(bmm_transpose_fp8,
          {.a = TensorView::dense(a.data(), DType::kFloat32, {tokens, 1, kDepth}),
           .b = b.view().split(0, 1).transpose(1, 2),
           .b_scale = TensorView::dense(&one, DType::kFloat32, {1}),
           .out = out.view(),
           .bias = bias.view()});
      for (Index n = 0; n < kOutputs; ++n) {
        double sum = value_at(bias.view(), 0, n);
        for (Index k = 0; k < kDepth; ++k)
          sum += a[(tokens - 1) * kDepth + k] * code_at(b.view(), n, k) * factor;
        ASSERT_NEAR(value_at(out.view(), tokens - 1, 0, n), sum, 1e-4) << name_of(stored) << n;
      }
    }
  }
}

/// A cache of entries with one key a page. Its slots are also its block table.
struct OneKeyPages {
  OneKeyPages(Index keys, const EntryLayout& layout)
      : entries(DType::kUInt8, {keys, 1, layout.bytes()}),
        cache(LatentCache::from_entries(entries.view(), layout)),
        slots(keys) {
    std::iota(slots.begin(), slots.end(), 0);
  }

  Tensor entries;
  LatentCache cache;
  std::vector<Index> slots;
};

TEST_P(Quantised, EntriesAreScoredChosenAndAttended) {
  constexpr Index kKeys = 75;
  constexpr Index kWidth = 69;
  const auto [entries, cache, slots] = OneKeyPages(kKeys, {DType::kInt8, kWidth, 3, dtype(), 0});
  const Tensor keys = random({kKeys, kWidth});
  write_cache({keys.view(), keys.view().narrow(1, 0, 0), cache, indices(slots)});

  // Only key 40 meets itself as a query.
  const TensorView q = keys.view().narrow(0, 40, 1).split(0, 1);
  const float one = 1;
  const std::vector<Index> length{kKeys};
  const Tensor scores(DType::kFloat32, {1, kKeys});
  run(index_scores, {.q = q,
                     .head_weights = TensorView::dense(&one, DType::kFloat32, {1, 1}),
                     .key_cache = cache,
                     .block_table = indices(slots).split(0, 1),
                     .seq_lens = indices(length),
                     .out = scores.view()});
  const Tensor chosen(DType::kInt32, {1, 1});
  run(topk_indices, {scores.view(), indices(length), chosen.view()});
  ASSERT_EQ(index_at(chosen.view(), 0), 40);

  const Tensor out(DType::kFloat32, {1, 1, kWidth});
  const Tensor lse(DType::kFloat32, {1, 1});
  run(sparse_mla, {.q_latent = q,
                   .q_rope = q.narrow(2, 0, 0),
                   .cache = cache,
                   .indices = chosen.view(),
                   .scale = 1,
                   .out = out.view(),
                   .lse = lse.view()});
  for (Index i = 0; i < kWidth; ++i)
    ASSERT_NEAR(value_at(out.view(), 0, 0, i), value_at(q, 0, 0, i), 0.5 / 126);
}

TEST_P(Quantised, IntegerProductsStayNearFloatOnes) {
  constexpr Index kKeys = 75;
  constexpr Index kWidth = 256;
  constexpr Index kHeads = 19;
  const auto [entries, cache, slots] = OneKeyPages(kKeys, {DType::kInt8, kWidth, 2, dtype(), 3});
  write_cache({random({kKeys, kWidth}).view(), random({kKeys, 3}).view(), cache, indices(slots)});

  const Tensor q = random({1, kHeads, kWidth + 3});
  const std::vector<Index> length{kKeys};
  const Tensor out(DType::kFloat32, {2, kHeads, kWidth});
  const Tensor lse(DType::kFloat32, {2, kHeads});
  for (const Index integers : {0, 1}) {
    run(mla_decode, {.q_latent = q.view().narrow(2, 0, kWidth),
                     .q_rope = q.view().narrow(2, kWidth, 3),
                     .cache = cache,
                     .block_table = indices(slots).split(0, 1),
                     .seq_lens = indices(length),
                     .scale = 0.2F,
                     .out = out.view().narrow(0, integers, 1),
                     .lse = lse.view().narrow(0, integers, 1),
                     .integer_products = integers != 0});
  }
  double largest = 0;
  for (Index head = 0; head < kHeads; ++head) {
    ASSERT_NEAR(value_at(lse.view(), 1, head), value_at(lse.view(), 0, head), 0.01);
    for (Index i = 0; i < kWidth; ++i) {
      const double error = value_at(out.view(), 1, head, i) - value_at(out.view(), 0, head, i);
      ASSERT_NEAR(error, 0, 0.02) << "head " << head << ", value " << i;
      largest = std::max(largest, std::abs(error));
    }
  }
  EXPECT_GT(largest, 1e-3) << "nothing was rounded";
}

TEST_P(Quantised, RowsOfPartsAreWrittenReadAndAttended) {
  constexpr Index kKeys = 67;
  constexpr Index kWidth = 140 + 34 + 3;
  const Tensor bytes(DType::kUInt8, {1, kKeys, 172});
  const LatentCache cache{
      .latent = bytes.view(),
      .rope = TensorView::dense(bytes.view().data, dtype(), {1, kKeys, 0}),
      .parts = {{140, DType::kFloat8E4M3, {0, 140, 0}, 2, DType::kFloat8E8M0, {140, 2, 0}},
                {34, DType::kFloat4E2M1, {142, 18, 0}, 1, DType::kFloat8E4M3, {142, 18, 17}},
                {3, DType::kFloat8E4M3, {169, 3, 0}}}};
  std::vector<Index> slots(kKeys);
  std::iota(slots.begin(), slots.end(), 0);
  const Tensor keys = random({kKeys, kWidth});
  const Tensor back(dtype(), {kKeys, kWidth});
  write_cache({keys.view(), keys.view().narrow(1, 0, 0), cache, indices(slots)});
  read_cache({cache, indices(slots), back.view(), back.view().narrow(1, 0, 0)});

  // Only the last key meets itself as a query.
  const TensorView q = keys.view().narrow(0, kKeys - 1, 1).split(0, 1);
  const Tensor out(DType::kFloat32, {1, 1, kWidth});
  const Tensor lse(DType::kFloat32, {1, 1});
  run(sparse_mla, {.q_latent = q,
                   .q_rope = q.narrow(2, 0, 0),
                   .cache = cache,
                   .indices = indices(slots).split(0, 1),
                   .scale = 1,
                   .out = out.view(),
                   .lse = lse.view()});
  for (Index i = 0; i < kWidth; ++i) {
    const double stored = value_at(back.view(), kKeys - 1, i);
    ASSERT_NEAR(stored, value_at(q, 0, 0, i), i >= 140 && i < 174 ? 0.2 : 0) << "value " << i;
    ASSERT_NEAR(value_at(out.view(), 0, 0, i), stored, 1e-5) << "value " << i;
  }
}

TEST_P(Quantised, TopKOfALongRowEndsWithinIt) {
  const Tensor scores = random({1, 9001});
  const std::vector<Index> length{9001};
  const Tensor chosen(DType::kInt32, {1, 300});
  run(topk_indices, {scores.view(), indices(length), chosen.view()});
  for (Index i = 0, place = 0; i < 300; ++i, ++place) {
    while (value_at(scores.view(), 0, place) != 1) ++place;
    ASSERT_EQ(index_at(chosen.view(), 0, i), place);
  }
}

}  // namespace
}  // namespace latenta::test
