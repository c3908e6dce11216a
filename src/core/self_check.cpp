#include "core/self_check.hpp"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdint>
#include <deque>
#include <vector>

#include "core/index.hpp"

namespace latenta {
namespace {

// No size is a whole number of vectors or tiles.
constexpr Index kRows = 37;
constexpr Index kWidth = 150;
constexpr Index kKeys = 83;

/// Runs the calls, and keeps their results.
class Trial {
 public:
  explicit Trial(const KernelTable& table) : table_(table) {
    for (const Index rows : {Index{3}, kRows}) {
      for (const DType dtype : {DType::kBFloat16, DType::kFloat16}) {
        attend(dtype, rows);
        multiply(dtype, rows, values(dtype, {1, kWidth, kKeys}));
        multiply(dtype, rows, values(dtype, {1, kKeys, kWidth}).transpose(1, 2));
      }
      project_integers(rows);
    }
  }

  [[nodiscard]] bool agrees_with(const Trial& other) const {
    const auto close = [](float a, float b) {
      return std::abs(a - b) <= 1e-4F * (1 + std::abs(b));
    };
    return std::ranges::equal(results_, other.results_, [&](const auto& a, const auto& b) {
      return std::ranges::equal(a, b, close);
    });
  }

 private:
  /// Any bytes for int8; otherwise numbers of either sign, from 1/4 to 1.
  TensorView values(DType dtype, std::initializer_list<Index> shape) {
    TensorView view = TensorView::dense(nullptr, dtype, shape);
    std::vector<std::uint16_t>& words = inputs_.emplace_back(view.size());
    for (std::uint16_t& word : words) {
      seed_ = seed_ * 1664525 + 1013904223;
      word = seed_ >> 16;
      if (dtype == DType::kBFloat16) word = (word & 0x80FF) + 0x3E80;
      if (dtype == DType::kFloat16) word = (word & 0x87FF) + 0x3400;
    }
    view.data = words.data();
    return view;
  }

  TensorView result(std::initializer_list<Index> shape) {
    TensorView view = TensorView::dense(nullptr, DType::kFloat32, shape);
    view.data = results_.emplace_back(view.size(), NAN).data();
    return view;
  }

  template <typename Args>
  static void run(const Kernel<Args>* kernel, const Args& args) {
    const Context context;
    Launch launch{"self-check", &context, 1, 0, nullptr};
    std::vector<std::byte> workspace(kernel->workspace_size(args, launch));
    launch.workspace = workspace.data();
    kernel->run(args, launch);
  }

  void attend(DType dtype, Index heads) {
    const Index page = 0;
    run(table_.mla_decode,
        {.q_latent = values(dtype, {1, heads, kWidth}),
         .q_rope = values(dtype, {1, heads, 6}),
         .cache = {values(dtype, {1, kKeys, kWidth}), values(dtype, {1, kKeys, 6})},
         .block_table = TensorView::dense(&page, DType::kInt64, {1, 1}),
         .seq_lens = TensorView::dense(&kKeys, DType::kInt64, {1}),
         .scale = 0.2F,
         .out = result({1, heads, kWidth}),
         .lse = result({1, heads})});
  }

  void multiply(DType dtype, Index tokens, const TensorView& weights) {
    run(table_.bmm_transpose,
        {.a = values(dtype, {tokens, 1, kWidth}), .b = weights, .out = result({tokens, 1, kKeys})});
  }

  void project_integers(Index tokens) {
    const std::vector<float> scales(kKeys, 1);
    const Projection projection{
        .weight = values(DType::kInt8, {kKeys, kWidth}),
        .scale = TensorView::dense(scales.data(), DType::kFloat32, {kKeys})};
    run(table_.project, {.x = values(DType::kBFloat16, {tokens, 1, kWidth}),
                         .projection = projection,
                         .out = result({tokens, 1, kKeys})});
  }

  const KernelTable& table_;
  std::uint32_t seed_ = 1;
  std::deque<std::vector<std::uint16_t>> inputs_;
  std::deque<std::vector<float>> results_;
};

}  // namespace

bool kernels_agree(const KernelTable& first, const KernelTable& second) {
  return Trial(first).agrees_with(Trial(second));
}

}  // namespace latenta
