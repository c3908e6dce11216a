#include "expansion.hpp"

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <string_view>

#include "attention.hpp"
#include "expanded.hpp"
#include "report.hpp"

namespace latenta_ggml {
namespace {

enum class Policy : std::uint8_t { kNever, kWhereItPays, kWhereItIsSafe };

Policy policy() {
  static const Policy chosen = [] {
    const char* set = std::getenv("LATENTA_GGML_EXPAND");
    const std::string_view value = set != nullptr ? set : "";
    if (value == "0") return Policy::kNever;
    if (value == "1") return Policy::kWhereItIsSafe;
    if (!value.empty()) say("LATENTA_GGML_EXPAND must be 0 or 1, so it is ignored");
    return Policy::kWhereItPays;
  }();
  return chosen;
}

std::vector<Block> blocks_of(const Visibility& visibility) {
  const Index fewest = policy() == Policy::kWhereItIsSafe ? 2 : kFewTokens;
  std::vector<Block> blocks;
  for (Index b = 0; b < visibility.sequences(); ++b) {
    const Index end = visibility.offsets[b + 1];
    for (Index token = visibility.offsets[b]; token < end; token += kTokens) {
      const Index tokens = std::min(kTokens, end - token);
      blocks.push_back(
          {b, token, tokens, std::ranges::min(std::span(visibility.first).subspan(token, tokens)),
           std::ranges::max(std::span(visibility.end).subspan(token, tokens)), tokens < fewest});
    }
  }
  return blocks;
}

/// Compares the multiply-adds of one head in the two forms.
bool pays(const Widths& widths, const Visibility& visibility, const std::vector<Block>& blocks) {
  // Dequantising a weight, or loading it for a few tokens, costs as much as so many uses of it.
  constexpr Index kWeightCost = 24;
  const Index weights = widths.latent * (widths.nope + widths.value);
  const Index absorbed_pair = 2 * widths.latent + widths.rope;
  const Index expanded_pair = widths.nope + widths.rope + widths.value;
  // ggml multiplies quantised weights as integers, at up to twice the speed.
  Index absorbed = std::ssize(visibility.end) * weights / 2;
  Index expanded = kWeightCost * weights;
  for (const Block& block : blocks) {
    Index pairs = 0;
    for (Index t = block.first_token; t < block.first_token + block.tokens; ++t)
      pairs += visibility.end[t] - visibility.first[t];
    absorbed += pairs * absorbed_pair;
    expanded += block.stays_absorbed
                    ? pairs * absorbed_pair + (block.tokens + kWeightCost) * weights
                    : pairs * expanded_pair + (block.end_key - block.first_key) * weights;
  }
  // The expanded form is further from the peak, as fewer heads share each key.
  return expanded + expanded / 8 < absorbed;
}

void copy_channels(const Rows& from, const Rows& to, Index width, Team& team) {
  team.for_each(to.tokens.size, to.heads.size * to.streams.size * width, [&](Index token, int) {
    for (Index stream = 0; stream < to.streams.size; ++stream) {
      for (Index head = 0; head < to.heads.size; ++head)
        std::memcpy(to.at(token, head, stream), from.at(token, head, stream), 4 * width);
    }
  });
}

}  // namespace

bool may_expand(const ggml_tensor& node) {
  return node.op == GGML_OP_MUL_MAT && policy() != Policy::kNever &&
         (node.ne[1] >= kFewTokens || policy() == Policy::kWhereItIsSafe);
}

bool Expansion::absorb(Masks& masks, Team& team) {
  auto visibility = masks.read(Attention(*pattern_.attention).mask_source(), team);
  const std::vector<Block> blocks = blocks_of(*visibility);
  const Widths widths(pattern_);
  const auto sees_nothing = [](const Block& block) { return block.first_key == block.end_key; };
  if (visibility->form == Visibility::Form::kBiased || std::ranges::any_of(blocks, sees_nothing) ||
      (policy() == Policy::kWhereItPays && !pays(widths, *visibility, blocks))) {
    return false;
  }
  // This takes the memory while ggml can still compute the absorbed form.
  reserve_buffers(widths);
  copy_channels(Rows::tokens_first(*pattern_.absorb->src[1]), Rows::tokens_first(*pattern_.absorb),
                widths.nope, team);
  visibility_ = std::move(visibility);
  is_expanded_ = true;
  return true;
}

bool Expansion::attend(Team& team) {
  if (!is_expanded_) return false;
  try {
    attend_expanded(pattern_, *visibility_, blocks_of(*visibility_), team);
  } catch (const std::exception& error) {
    GGML_ABORT("latenta: %s", error.what());
  }
  count(GGML_OP_FLASH_ATTN_EXT, Event::kExpanded);
  visibility_.reset();
  return true;
}

bool Expansion::project(Team& team) {
  if (!is_expanded_) return false;
  const ggml_tensor& node = *pattern_.project;
  copy_channels(Rows::tokens_first(*node.src[1]), Rows::tokens_first(node), node.ne[0], team);
  return true;
}

}  // namespace latenta_ggml
