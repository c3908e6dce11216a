// MLA in the expanded form, which for a long prompt takes half of the absorbed form's flops. It
// expands a bounded number of heads and keys at a time.
#pragma once

#include "mask.hpp"
#include "pattern.hpp"

namespace latenta_ggml {

/// The most tokens of a block.
inline constexpr Index kTokens = 1024;

/// Expanding the keys does not pay for fewer tokens than this.
inline constexpr Index kFewTokens = 64;

struct Widths {
  explicit Widths(const Pattern& pattern)
      : latent(pattern.absorb->ne[0]),
        rope(pattern.attention->src[0]->ne[0] - latent),
        nope(pattern.absorb->src[1]->ne[0]),
        value(pattern.project->ne[0]) {}

  Index latent, rope, nope, value;
};

/// Consecutive tokens of one sequence, and the places in its list that any of them sees.
struct Block {
  Index sequence;
  Index first_token, tokens;
  Index first_key, end_key;  ///< They differ.
  /// A server batches one chat's prompt with a token or two of each other chat, whose keys are not
  /// worth expanding. Such a block has fewer than kFewTokens.
  bool stays_absorbed;
};

/// Allocates the buffers that `attend_expanded` will use on this thread.
void reserve_buffers(const Widths& widths);

/// Reads q_nope from the first channels of the attention's queries, and writes what the last
/// product would compute to the first channels of the attention's result.
void attend_expanded(const Pattern& pattern, const Visibility& visibility,
                     std::span<const Block> blocks, Team& team);

}  // namespace latenta_ggml
