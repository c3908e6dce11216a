// Results do not depend on who runs a call's tasks, or in which order.
#include <algorithm>
#include <cstring>
#include <numeric>

#include "support.hpp"

namespace latenta::test {
namespace {

void backwards(int count, const std::function<void(int)>& body) {
  for (int i = count; i-- > 0;) body(i);
}

void shuffled(int count, const std::function<void(int)>& body) {
  std::vector<int> order(count);
  std::iota(order.begin(), order.end(), 0);
  std::ranges::shuffle(order, std::minstd_rand(count));
  for (const int i : order) body(i);
}

class Executors : public KernelTest {
 protected:
  /// `call` writes `out` under a context. Each call is large enough to be shared among threads.
  static void expect_same_bits(const Tensor& out, const std::function<void(Context)>& call) {
    const TensorView view = out.view();
    const std::span bytes(view.at(0), view.size() * size_of(view.dtype));
    call({.threads = 1});
    const std::vector<std::byte> expected(bytes.begin(), bytes.end());
    const auto expect = [&](const Context& context) {
      std::ranges::fill(bytes, std::byte{0xFF});
      call(context);
      EXPECT_TRUE(std::ranges::equal(bytes, expected)) << "on " << context.threads << " threads";
    };
    expect(on_threads(3));
    for (int threads = 2; const auto executor : {backwards, shuffled, on_new_threads}) {
      int runs = 0;
      expect({.threads = threads, .executor = [&](int count, const std::function<void(int)>& body) {
                ++runs;
                EXPECT_LE(count, threads);
                executor(count, body);
              }});
      EXPECT_GT(runs, 0);
      threads += 3;
    }
  }
};

TEST_P(Executors, MergeTheSplitsOfAttention) {
  constexpr Index kKeys = 2200;
  const Tensor q = random({1, 4, 16});
  const Tensor rows = random({1, kKeys, 16});
  const Tensor out(dtype(), {1, 4, 16});
  const Tensor lse(DType::kFloat32, {1, 4});
  expect_same_bits(out, [&](const Context& context) {
    run(mla_decode,
        {.q_latent = q.view(),
         .q_rope = q.view().narrow(2, 0, 0),
         .cache = {rows.view(), rows.view().narrow(2, 0, 0)},
         .block_table = indices({0}).split(0, 1),
         .seq_lens = indices({kKeys}),
         .scale = 0.3F,
         .out = out.view(),
         .lse = lse.view()},
        context);
  });
}

TEST_P(Executors, PackAWeightAndAddUpTheSlicesOfItsProduct) {
  const Tensor x = random({2, 1, 1024});
  const Tensor weight = random({128, 1024});
  const Tensor packed(dtype(), {128, 1024});
  const Tensor out(dtype(), {2, 1, 128});
  expect_same_bits(
      packed, [&](const Context& context) { pack_weight(weight.view(), packed.view(), context); });
  for (const Projection& projection :
       {Projection{weight.view()}, Projection{.weight = packed.view(), .packed = true}}) {
    expect_same_bits(out, [&](const Context& context) {
      run(project, {.x = x.view(), .projection = projection, .out = out.view()}, context);
    });
  }
}

TEST(Executor, NeedsTheNumberOfThreads) {
  const Tensor weight = Tensor::random(DType::kFloat32, {128, 4}, 1);
  const Tensor packed(DType::kFloat32, {128, 4});
  EXPECT_THROW(pack_weight(weight.view(), packed.view(), {.executor = backwards}), Error);
  if (cpu::openmp_threads() == 0) {
    EXPECT_THROW(pack_weight(weight.view(), packed.view(), {.threads = 2}), Error);
  }
  EXPECT_TRUE(std::isnan(value_at(packed.view(), 0)));
}

INSTANTIATE_TEST_SUITE_P(Kernels, Executors, all_kernels(), kernel_name);

}  // namespace
}  // namespace latenta::test
