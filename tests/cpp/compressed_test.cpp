#include <deque>

#include "support.hpp"

namespace latenta::test {
namespace {

constexpr Index kLength = 30;
constexpr Index kHidden = 24;
constexpr Index kHead = 32;
constexpr Index kRate = 4;

/// A sparse layer and one sequence, whose window is a ring of as many rows as a step needs.
class CompressedTest : public KernelTest {
 protected:
  TensorView keep(Tensor tensor) { return tensors_.emplace_back(std::move(tensor)).view(); }
  TensorView values(std::initializer_list<Index> shape) { return keep(random(shape)); }
  TensorView room(std::initializer_list<Index> shape) { return keep(Tensor(dtype(), shape)); }
  LatentCache rows(Index count, Index width) {
    return {room({1, count, width}), room({1, count, 0})};
  }

  CompressorWeights compressor(Index width) {
    return {{values({2 * width, kHidden})},
            Projection{values({2 * width, kHidden})},
            values({kRate, 2 * width}),
            {values({width})},
            true};
  }

  CompressedWeights new_weights() {
    return {.heads = 2,
            .q_down = {values({16, kHidden})},
            .q_norm = {values({16})},
            .q_up = {values({2 * kHead, 16})},
            .head_eps = 1e-6F,
            .kv = {values({kHead, kHidden})},
            .kv_norm = {values({kHead})},
            .sink = keep(Tensor::random(DType::kFloat32, {2}, 1)),
            .scale = 0.2F,
            .groups = 2,
            .out_down = {values({16, kHead})},
            .out_up = {values({kHidden, 16})},
            .window = 5,
            .rate = kRate,
            .compressor = compressor(kHead),
            .top_k = 3,
            .indexer =
                EntryIndexerWeights{{values({128, 16})}, {values({16, kHidden})}, compressor(8)}};
  }

  TensorView in_steps_of(Index size, const CompressedWeights& weights, const TensorView& hidden,
                         const TensorView& cos_sin) {
    const CompressedLayer layer{weights,
                                {rows(size + 4, kHead), rows(7, kHead), rows(7, 8),
                                 room({1, 7, 4 * kHead}), room({1, 7, 32})}};
    const TensorView out = room({kLength, kHidden});
    const std::vector<Index> page{0};
    const TensorView table = indices(page).split(0, 1);
    for (Index first = 0; first < kLength; first += size) {
      const std::vector<Index> lengths{first + size};
      const std::vector<Index> offsets{0, size};
      const CompressedStep step{
          indices(lengths), indices(offsets), first + size, table, table, table, cos_sin};
      run(latenta::run, CompressedRunArgs{layer, step, hidden.narrow(0, first, size),
                                          out.narrow(0, first, size)});
    }
    return out;
  }

 private:
  std::deque<Tensor> tensors_;
};

TEST_P(CompressedTest, DecodeAndChunksGiveWhatOnePrefillDoes) {
  const CompressedWeights weights = new_weights();
  const TensorView hidden = values({kLength, kHidden});
  const TensorView cos_sin = values({kLength, 4});
  const TensorView whole = in_steps_of(kLength, weights, hidden, cos_sin);
  for (const Index size : {1, 10}) {
    const TensorView out = in_steps_of(size, weights, hidden, cos_sin);
    for (Index t = 0; t < kLength; ++t) {
      double largest = 0;
      for (Index i = 0; i < kHidden; ++i)
        largest = std::max(largest, std::abs(value_at(whole, t, i)));
      ASSERT_GT(largest, 0);
      for (Index i = 0; i < kHidden; ++i)
        ASSERT_NEAR(value_at(out, t, i), value_at(whole, t, i), 4 * epsilon() * largest) << t;
    }
  }
}

INSTANTIATE_TEST_SUITE_P(Kernels, CompressedTest, all_kernels(), kernel_name);

}  // namespace
}  // namespace latenta::test
