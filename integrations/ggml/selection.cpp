#include "selection.hpp"

#include <algorithm>
#include <cmath>
#include <limits>

#include "report.hpp"

namespace latenta_ggml {
namespace {

/// ggml's weights hold the factor (H * D)^-1/2 that latenta applies, so this takes it out.
std::vector<float> unscaled_weights(const Rows& weights, Index width) {
  const float factor = std::sqrt(static_cast<float>(weights.width * width));
  std::vector<float> result(weights.tokens.size * weights.width);
  for (Index token = 0; token < weights.tokens.size; ++token) {
    const auto* row = reinterpret_cast<const float*>(weights.at(token));
    for (Index h = 0; h < weights.width; ++h) result[token * weights.width + h] = row[h] * factor;
  }
  return result;
}

void add_mask(const Rows& out, const MaskSource& source, const Visibility& visibility, Team& team) {
  team.for_each(out.tokens.size, 8 * out.width, [&](Index token, int /*thread*/) {
    auto* scores = reinterpret_cast<float*>(out.at(token));
    const std::uint16_t* mask = source.row(token);
    for (Index c = visibility.first[token]; c < visibility.end[token]; ++c)
      scores[c] += ggml_fp16_to_fp32(mask[c]);
  });
}

/// Moves each score from its place in its sequence's list to its column.
void scatter(const Rows& out, const Visibility& visibility, Team& team) {
  std::vector<float> copies(team.threads() * visibility.width);
  team.for_each(out.tokens.size, out.width, [&](Index token, int thread) {
    const auto& offsets = visibility.offsets;
    const Index b = std::ranges::upper_bound(offsets, token) - offsets.begin() - 1;
    auto* scores = reinterpret_cast<float*>(out.at(token));
    float* listed = &copies[thread * visibility.width];
    std::copy_n(scores, visibility.end[token], listed);
    std::fill_n(scores, visibility.end[token], -std::numeric_limits<float>::infinity());
    for (Index i = visibility.first[token]; i < visibility.end[token]; ++i)
      scores[visibility.table[b * visibility.width + i]] = listed[i];
  });
}

}  // namespace

bool takes_indexer(const ggml_tensor& node) {
  return has_at_most(node, 4, 0) && has_rows_of(node, GGML_TYPE_F32) &&
         has_rows_of(*node.src[0], GGML_TYPE_F32) && is_cache(*node.src[1]) &&
         node.src[1]->ne[1] == 1 && has_rows_of(*node.src[2], GGML_TYPE_F32) &&
         node.src[3] != nullptr && has_rows_of(*node.src[3], GGML_TYPE_F16) &&
         node.src[3]->ne[2] == 1;
}

void run_indexer(const ggml_tensor& node, Masks& masks, Team& team) {
  bool is_sparse = false;
  for (Index stream = 0; stream < node.ne[3]; ++stream) {
    const auto own = [&](const Rows& rows) { return rows.narrow(&Rows::streams, stream, 1); };
    const Rows q = own(Rows::heads_first(*node.src[0]));
    const Rows k = own(Rows::heads_first(*node.src[1]));
    const Rows out = own(Rows::tokens_first(node));
    const std::vector<float> weights =
        unscaled_weights(own(Rows::tokens_first(*node.src[2])), q.width);
    const MaskSource source{.mask = node.src[3],
                            .kv_rows = nullptr,
                            .columns = k.tokens.size,
                            .queries = q.tokens.size,
                            .first_stream = stream,
                            .streams = 1,
                            .rows_per_stream = 0,
                            .sharing_heads = q.heads.size};
    const auto visibility = masks.read(source, team);

    auto args = initialised(latenta_index_scores_args_init);
    args.q = q.tensor();
    args.head_weights = view(weights.data(), LATENTA_DTYPE_FLOAT32,
                             {{q.tokens.size, 4 * q.heads.size}}, q.heads.size);
    args.key_cache = paged_cache(k, visibility->paging, 0);
    args.out = view(out.data, LATENTA_DTYPE_FLOAT32, {out.tokens}, out.width);
    visibility->describe(args);
    check(latenta_index_scores(&args, team.context()));

    if (visibility->paging == Paging::kRows) scatter(out, *visibility, team);
    if (visibility->form == Visibility::Form::kBiased) add_mask(out, source, *visibility, team);
    is_sparse |= visibility->form == Visibility::Form::kLists;
  }
  if (is_sparse) count(node.op, Event::kSparse);
}

bool takes_top_k(const ggml_tensor& node) {
  // ggml's heap is as fast for fewer results.
  constexpr Index kFewResults = 64;
  const ggml_tensor& scores = *node.src[0];
  return has_at_most(node, 1, 0) && node.type == GGML_TYPE_I32 && ggml_is_contiguous(&node) &&
         has_rows_of(scores, GGML_TYPE_F32) && ggml_is_contiguous_1(&scores) &&
         node.ne[0] >= kFewResults;
}

void run_top_k(const ggml_tensor& node, Masks& /*masks*/, Team& team) {
  const Rows scores = Rows::tokens_first(*node.src[0]);
  const Index rows = ggml_nrows(&node);
  const std::vector<std::int32_t> lengths(rows, static_cast<std::int32_t>(scores.width));
  auto args = initialised(latenta_topk_indices_args_init);
  args.scores =
      view(scores.data, LATENTA_DTYPE_FLOAT32, {{rows, scores.tokens.bytes}}, scores.width);
  args.lengths = view(lengths);
  args.out = view(node.data, LATENTA_DTYPE_INT32, {{rows, 4 * node.ne[0]}}, node.ne[0]);
  check(latenta_topk_indices(&args, team.context()));
}

}  // namespace latenta_ggml
