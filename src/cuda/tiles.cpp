#include "cuda/tiles.hpp"

#include <algorithm>

namespace latenta::cuda {
namespace {

/// CUDA keeps this much of a multiprocessor's shared memory for each block.
constexpr int kReservedBytes = 1024;

int blocks_that_fit(int shared_bytes, const DeviceLimits& limits) {
  if (shared_bytes > limits.shared_per_block) return 0;
  return limits.shared_per_multiprocessor / (shared_bytes + kReservedBytes);
}

bool holds(const AttentionTile& tile, const AttentionNeeds& needs) {
  const auto [first, second] = needs.key_widths;
  return tile.latent == needs.latent && tile.stored == needs.stored &&
         tile.hopper == needs.hopper && tile.tma == needs.tma && needs.value_width <= tile.width &&
         (tile.latent ? tile.width : first) + second <= tile.depth;
}

}  // namespace

std::optional<AttentionChoice> choose_attention(const AttentionNeeds& needs,
                                                const DeviceLimits& limits) {
  std::optional<AttentionChoice> choice;
  for (int i = 0; i < std::ssize(kAttentionTiles); ++i) {
    const AttentionTile& tile = kAttentionTiles[i];
    const auto resident = [&](int stages) {
      return std::min(tile.resident, blocks_that_fit(tile.shared_bytes(stages), limits));
    };
    if (!holds(tile, needs) || resident(2) == 0) continue;
    if (choice) {
      const AttentionTile& chosen = kAttentionTiles[choice->tile];
      if (chosen.rows() >= needs.rows || chosen.depth != tile.depth) break;
    }
    // A second block hides more than a third stage does.
    choice = {.tile = i, .stages = resident(3) == resident(2) ? 3 : 2, .resident = resident(2)};
  }
  return choice;
}

std::optional<int> choose_gemm(const GemmNeeds& needs, const DeviceLimits& limits) {
  std::optional<int> choice;
  for (int i = 0; i < std::ssize(kGemmTiles); ++i) {
    const GemmTile& tile = kGemmTiles[i];
    if (!tile.takes(needs.dense_along_k) ||
        blocks_that_fit(tile.shared_bytes(needs.scaled), limits) == 0)
      continue;
    if (needs.deep && !tile.sums_afresh()) continue;
    choice = i;
    // The largest tile that the tokens fill by more than half, and that leaves little idle.
    const Index blocks =
        needs.heads * ceil_div(needs.tokens, tile.rows) * ceil_div(needs.columns, tile.columns);
    if (2 * needs.tokens > tile.rows && 4 * blocks >= Index{3} * limits.multiprocessors) break;
  }
  return choice;
}

}  // namespace latenta::cuda
