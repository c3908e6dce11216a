// A small MLA layer over a paged cache: a prompt, and then one decode step.
#include <algorithm>
#include <array>
#include <cmath>
#include <iostream>
#include <latenta/latenta.hpp>

#include "tensors.hpp"

namespace {

constexpr Index kTokens = 21;
constexpr Index kHidden = 256;
constexpr Index kHeads = 4;
constexpr Index kLatent = 128;
constexpr Index kRope = 16;
constexpr Index kNope = 32;
constexpr Index kValue = 32;
constexpr Index kPageSize = 16;

latenta::Layer random_layer(Tensors& tensors) {
  return {
      .weights = {.attention = {.heads = kHeads,
                                .q_up = {tensors.random({kHeads * (kNope + kRope), kHidden})},
                                .kv_down = {tensors.random({kLatent + kRope, kHidden})},
                                .kv_norm = {tensors.filled({kLatent}, 1)},
                                .kv_up = {tensors.random({kHeads * (kNope + kValue), kLatent})}},
                  .out = {tensors.random({kHidden, kHeads * kValue})},
                  .scale = 1 / std::sqrt(float{kNope + kRope})},
      .cache = {.latent = tensors.filled({2, kPageSize, kLatent}),
                .rope = tensors.filled({2, kPageSize, kRope})}};
}

/// Adds `count` rows of `hidden`, from `first` on, to a sequence that is stored on pages 0 and 1.
TensorView extend(Tensors& tensors, const latenta::Layer& layer, const TensorView& hidden,
                  Index first, Index count) {
  // Once a step, for all layers:
  const auto plan = latenta::plan(shape_of(layer), std::array{first + count}, std::array{count});
  const latenta::Step step{.plan = plan,
                           .block_table = tensors.indices({0, 1}).split(0, 1),
                           .seq_lens = tensors.indices({first + count}),
                           .cu_seqlens_q = tensors.indices({0, count}),
                           .slots = tensors.counting(first, count),
                           .positions = tensors.counting(first, count),
                           .cos_sin = tensors.rope_table(kTokens, kRope)};

  // For each layer:
  const latenta::RunArgs args{layer, step, hidden.narrow(0, first, count),
                              tensors.filled({count, kHidden})};
  std::vector<std::byte> workspace(workspace_size(args));
  latenta::run(args, {.workspace = workspace});
  return args.out;
}

/// A prefill expands keys for each head, and a decode step does not. Both must give the same.
bool run_steps() {
  Tensors tensors;
  const latenta::Layer layer = random_layer(tensors);
  const TensorView hidden = tensors.random({kTokens, kHidden}, 1);
  extend(tensors, layer, hidden, 0, kTokens - 1);
  const TensorView decoded = extend(tensors, layer, hidden, kTokens - 1, 1);
  const TensorView prefilled = extend(tensors, layer, hidden, 0, kTokens);

  bool agrees = true;
  for (Index d = 0; d < kHidden; ++d)
    agrees &= std::abs(at(decoded, 0, d) - at(prefilled, kTokens - 1, d)) < 1e-5F;
  std::cout << "The last token's output starts with " << at(decoded, 0, 0) << ".\n"
            << "Decode on the " << latenta::active_isa() << " kernels "
            << (agrees ? "agrees with" : "DIFFERS from") << " prefill.\n";
  return agrees;
}

}  // namespace

int main() {
  try {
    return run_steps() ? 0 : 1;
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return 1;
  }
}
