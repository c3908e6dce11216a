// One step of a small MLA layer over a paged cache: project, attend, and project out.
#include <algorithm>
#include <array>
#include <cmath>
#include <cstdint>
#include <iostream>
#include <latenta/latenta.hpp>
#include <random>
#include <vector>

namespace {

using Index = std::int64_t;
using latenta::TensorView;

constexpr Index kTokens = 20;
constexpr Index kHidden = 256;
constexpr Index kHeads = 4;
constexpr Index kLatent = 128;
constexpr Index kRope = 16;
constexpr Index kNope = 32;
constexpr Index kValue = 32;
constexpr Index kPageSize = 16;

/// Owns the memory of float32 tensors, which latenta only views.
class Tensors {
 public:
  TensorView filled(std::initializer_list<Index> shape, float value = 0) {
    TensorView view = TensorView::dense(nullptr, latenta::DType::kFloat32, shape);
    view.data = buffers_.emplace_back(view.size(), value).data();
    return view;
  }

  TensorView random(std::initializer_list<Index> shape, float spread) {
    const TensorView view = filled(shape);
    std::minstd_rand generator(buffers_.size());
    std::normal_distribution<float> normal(0, spread);
    std::ranges::generate(buffers_.back(), [&] { return normal(generator); });
    return view;
  }

 private:
  std::vector<std::vector<float>> buffers_;
};

float& at(const TensorView& view, Index i, Index j = 0, Index k = 0) {
  return *reinterpret_cast<float*>(view.at(i, j, k));
}

template <std::size_t kCount>
TensorView indices(std::array<Index, kCount>& values) {
  return TensorView::dense(values.data(), latenta::DType::kInt64, {kCount});
}

/// The last token's attention for head 0, by the formula, against what the kernel gave.
double largest_error(const latenta::MlaDecodeArgs& step, const std::array<Index, kTokens>& slots) {
  std::array<double, kLatent> sums{};
  double total = 0;
  for (const Index slot : slots) {
    const float* latent = &at(step.cache.latent, slot / kPageSize, slot % kPageSize);
    const float* rope = &at(step.cache.rope, slot / kPageSize, slot % kPageSize);
    double score = 0;
    for (Index c = 0; c < kLatent; ++c) score += at(step.q_latent, kTokens - 1, 0, c) * latent[c];
    for (Index r = 0; r < kRope; ++r) score += at(step.q_rope, kTokens - 1, 0, r) * rope[r];
    total += std::exp(step.scale * score);
    for (Index c = 0; c < kLatent; ++c) sums[c] += std::exp(step.scale * score) * latent[c];
  }
  double error = 0;
  for (Index c = 0; c < kLatent; ++c) {
    const double off = std::abs(at(step.out, kTokens - 1, 0, c) - sums[c] / total);
    if (!(off <= error)) error = off;
  }
  return error;
}

bool run_step() {
  Tensors tensors;
  const latenta::MlaWeights weights{
      .heads = kHeads,
      .q_up = {tensors.random({kHeads * (kNope + kRope), kHidden}, 0.06F)},
      .kv_down = {tensors.random({kLatent + kRope, kHidden}, 0.06F)},
      .kv_norm = {tensors.filled({kLatent}, 1)},
      .kv_up = {tensors.random({kHeads * (kNope + kValue), kLatent}, 0.09F)},
      .pairing = latenta::Pairing::kAdjacent};
  const TensorView w_uv =
      weights.kv_up.weight.split(0, kHeads).narrow(1, kNope, kValue).transpose(1, 2);
  const TensorView w_out = tensors.random({1, kHeads * kValue, kHidden}, 0.09F);

  // One buffer holds each token's latent, then its rope key.
  const TensorView packed = tensors.filled({4, kPageSize, kLatent + kRope});
  const latenta::LatentCache cache{packed.narrow(2, 0, kLatent), packed.narrow(2, kLatent, kRope)};

  // One sequence, whose tokens go to pages 3 and 1.
  std::array<Index, 2> pages{3, 1};
  std::array<Index, 2> offsets{0, kTokens};
  std::array<Index, 1> lengths{kTokens};
  std::array<Index, kTokens> positions{};
  std::array<Index, kTokens> slots{};
  const TensorView block_table = indices(pages).split(0, 1);
  const TensorView cos_sin = tensors.filled({kTokens, kRope});
  for (Index t = 0; t < kTokens; ++t) {
    positions[t] = t;
    for (Index i = 0; i < kRope / 2; ++i) {
      const float angle =
          static_cast<float>(t) * std::pow(1e4F, -2 * static_cast<float>(i) / kRope);
      at(cos_sin, t, i) = std::cos(angle);
      at(cos_sin, t, kRope / 2 + i) = std::sin(angle);
    }
  }
  latenta::slots_of({indices(positions), block_table, kPageSize, indices(offsets), indices(slots)});

  const latenta::MlaPreprocessArgs project{.hidden = tensors.random({kTokens, kHidden}, 1),
                                           .weights = weights,
                                           .cos_sin = cos_sin,
                                           .positions = indices(positions),
                                           .cache = cache,
                                           .slots = indices(slots),
                                           .q = tensors.filled({kTokens, kHeads, kLatent}),
                                           .q_rope = tensors.filled({kTokens, kHeads, kRope})};
  const latenta::MlaDecodeArgs attend{.q_latent = project.q,
                                      .q_rope = project.q_rope,
                                      .cache = cache,
                                      .block_table = block_table,
                                      .seq_lens = indices(lengths),
                                      .cu_seqlens_q = indices(offsets),
                                      .scale = 1 / std::sqrt(float{kNope + kRope}),
                                      .out = tensors.filled({kTokens, kHeads, kLatent}),
                                      .lse = tensors.filled({kTokens, kHeads})};
  const TensorView values = tensors.filled({kTokens, kHeads * kValue});
  const latenta::BmmTransposeArgs expand{
      .a = attend.out, .b = w_uv, .out = values.split(1, kHeads)};
  const latenta::BmmTransposeArgs output{
      .a = values.split(1, 1), .b = w_out, .out = tensors.filled({kTokens, 1, kHidden})};

  // One workspace serves all four calls, and every later step of this shape.
  std::vector<std::byte> workspace(std::max({workspace_size(project), workspace_size(attend),
                                             workspace_size(expand), workspace_size(output)}));
  const latenta::Context context{.workspace = workspace};
  latenta::mla_preprocess(project, context);
  latenta::mla_decode(attend, context);
  latenta::bmm_transpose(expand, context);
  latenta::bmm_transpose(output, context);

  const bool agrees = largest_error(attend, slots) < 1e-5;
  std::cout << "The last token's output starts with " << at(output.out, kTokens - 1) << ".\n"
            << "Attention on the " << latenta::active_isa() << " kernels "
            << (agrees ? "agrees with" : "DIFFERS from") << " plain loops.\n";
  return agrees;
}

}  // namespace

int main() {
  try {
    return run_step() ? 0 : 1;
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return 1;
  }
}
