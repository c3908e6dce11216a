#include <array>
#include <type_traits>

#include "layer/common/selection.hpp"
#include "layer/mla/stages.hpp"
#include "ops/decode_step.hpp"

namespace latenta::stages {
namespace {

/// The lengths of some sequences, and the offsets of their tokens.
struct Sequences {
  TensorView seq_lens;
  TensorView offsets;
};

/// Takes one route from its queries to its values.
class RouteStage {
 public:
  RouteStage(Pipeline& pipeline, const AttendArgs& args, const Route& route)
      : pipeline_(pipeline),
        layer_(args.layer),
        step_(args.step),
        queries_(args.queries),
        route_(route),
        heads_(args.values.shape[1]),
        latent_dim_(shape_of(layer_.cache).latent_dim),
        value_dim_(args.values.shape[2]),
        nope_dim_(layer_.weights.attention.kv_up.weight.shape[0] / heads_ - value_dim_),
        rate_(pooling_rate(layer_.weights)),
        dtype_(args.values.dtype),
        q_(own_tokens(queries_.q)),
        q_rope_(own_tokens(queries_.q_rope)),
        values_(own_tokens(args.values)),
        table_(own_pages(step_.block_table, layer_.cache)),
        own_{step_.seq_lens.narrow(0, route.first_sequence, route.sequences),
             step_.cu_seqlens_q.narrow(0, route.first_sequence, route.sequences + 1)} {
    if (route.first_token > 0)
      own_.offsets = counted({.source = own_.offsets}, route.sequences + 1);
  }

  void run() const {
    switch (route_.path) {
      case Path::kAbsorbed:
        return absorbed();
      case Path::kFresh:
        return expanded(own_tokens(step_.slots), own_.offsets, true, values_);
      case Path::kContinued:
        return continued();
      case Path::kSparse:
        return sparse();
    }
  }

  /// Runs `first`, and an absorbed route on its queries, as one call.
  void run_after(const MlaPreprocessArgs& first) const {
    const TensorView out = pipeline_.take(dtype_, {route_.tokens, heads_, latent_dim_});
    pipeline_.call(decode_step,
                   {first, with_options(decode_of(q_, q_rope_, out)), values_of(out, values_)});
  }

 private:
  [[nodiscard]] TensorView own_tokens(const TensorView& all) const {
    return all.narrow(0, route_.first_token, route_.tokens);
  }

  /// Leaves out the columns that no sequence reaches, as operators would take scratch for them.
  [[nodiscard]] TensorView own_pages(const TensorView& table, const LatentCache& cache) const {
    const Index columns = std::min(table.shape[1], ceil_div(route_.longest, cache.latent.shape[1]));
    return table.narrow(0, route_.first_sequence, route_.sequences).narrow(1, 0, columns);
  }

  [[nodiscard]] TensorView counted(CountArgs count, Index size) const {
    count.out = pipeline_.take(DType::kInt64, {size});
    pipeline_.call(&KernelTable::count_indices, count);
    return count.out;
  }

  [[nodiscard]] TensorView new_lse(Index tokens) const {
    return pipeline_.take(DType::kFloat32, {tokens, heads_});
  }

  template <typename Args>
  [[nodiscard]] Args with_options(Args args, bool is_whole = true) const {
    args.round_probabilities = layer_.options.round_probabilities;
    args.batch_invariant = layer_.options.batch_invariant;
    // Expanded keys are never int8.
    args.integer_products =
        layer_.options.integer_products && !std::is_same_v<Args, VarlenAttentionArgs>;
    args.scale = layer_.weights.scale;
    if (is_whole) args.sink = layer_.weights.sink;
    args.window = layer_.weights.window;
    return args;
  }

  template <typename Args>
  void attention(void (*op)(const Args&, const Context&), const std::type_identity_t<Args>& args,
                 bool is_whole = true) const {
    pipeline_.call(op, with_options(args, is_whole));
  }

  [[nodiscard]] MlaDecodeArgs decode_of(const TensorView& q, const TensorView& q_rope,
                                        const TensorView& out) const {
    return {.q_latent = q,
            .q_rope = q_rope,
            .cache = layer_.cache,
            .block_table = table_,
            .seq_lens = own_.seq_lens,
            .cu_seqlens_q = own_.offsets,
            .causal = step_.causal,
            .out = out};
  }

  /// Returns the call that takes results out of the latent space.
  [[nodiscard]] ProjectArgs values_of(const TensorView& latents, const TensorView& values) const {
    return {latents, layer_.weights.attention.kv_up, HeadRows{nope_dim_, false}, values};
  }

  /// Takes some of the route's tokens into the latent space, has `attend(q, q_rope, out)`
  /// attend there, and takes the result out again.
  template <typename Attend>
  void in_latent_space(Range rows, const Attend& attend) const {
    const Pipeline::Scope scope(pipeline_);
    const auto new_latents = [&] {
      return pipeline_.take(dtype_, {rows.size(), heads_, latent_dim_});
    };
    const Projection& kv_up = layer_.weights.attention.kv_up;
    const std::optional<Fp8Heads>& fp8 = layer_.weights.fp8_heads;
    const TensorView given = rows_of(q_, rows);
    const TensorView q = queries_.absorbed ? given : new_latents();
    if (!queries_.absorbed && fp8) {
      pipeline_.call(bmm_transpose_fp8,
                     {.a = given, .b = fp8->w_uk, .b_scale = fp8->w_uk_scale, .out = q});
    } else if (!queries_.absorbed) {
      pipeline_.call(project, {given, kv_up, HeadRows{0, true}, q});
    }
    const TensorView out = new_latents();
    attend(q, rows_of(q_rope_, rows), out);
    const TensorView values = rows_of(values_, rows);
    if (fp8) {
      pipeline_.call(bmm_transpose_fp8,
                     {.a = out, .b = fp8->w_uv, .b_scale = fp8->w_uv_scale, .out = values});
    } else {
      pipeline_.call(project, values_of(out, values));
    }
  }

  void absorbed() const {
    in_latent_space({0, route_.tokens},
                    [&](const TensorView& q, const TensorView& q_rope, const TensorView& out) {
                      attention(mla_decode, decode_of(q, q_rope, out));
                    });
  }

  /// Attends to the keys at `slots`, expanded for each head.
  void expanded(const TensorView& slots, const TensorView& key_offsets, bool causal,
                const TensorView& out, const TensorView& lse = {}, bool is_whole = true) const {
    const Pipeline::Scope scope(pipeline_);
    const Index keys = slots.shape[0];
    const TensorView latent = pipeline_.take(dtype_, {keys, latent_dim_});
    const TensorView rope = pipeline_.take(dtype_, {keys, q_rope_.shape[2]});
    const TensorView both = pipeline_.take(dtype_, {keys, heads_ * (nope_dim_ + value_dim_)});
    pipeline_.call(read_cache, {layer_.cache, slots, latent, rope});
    pipeline_.call(project, {as_one_head(latent), layer_.weights.attention.kv_up, HeadRows{},
                             as_one_head(both)});
    attention(varlen_attention,
              {.q = q_,
               .k = both.split(1, heads_).narrow(2, 0, nope_dim_),
               .v = both.split(1, heads_).narrow(2, nope_dim_, value_dim_),
               .cu_seqlens_q = own_.offsets,
               .cu_seqlens_k = key_offsets,
               .q_rope = q_rope_,
               .k_rope = as_one_head(rope),
               .causal = causal,
               .out = out,
               .lse = lse},
              is_whole);
  }

  /// Attends to one sequence's earlier keys in chunks, and then causally to its new ones.
  void continued() const {
    const Index length = route_.longest;
    const Index context = length - (step_.causal ? route_.tokens : 0);
    const auto new_out = [&] {
      return pipeline_.take(DType::kFloat32, {route_.tokens, heads_, value_dim_});
    };
    const std::array outs{new_out(), new_out()};
    const std::array lses{new_lse(route_.tokens), new_lse(route_.tokens)};
    // A window's keys are few, and are one chunk with the new ones.
    const std::optional<Index> window = layer_.weights.window;
    const Index start = window ? std::max<Index>(context - *window + (step_.causal ? 1 : 0), 0) : 0;
    for (Index first = start, end = 0; first < length; first = end) {
      const Pipeline::Scope scope(pipeline_);
      end = first < context && !window
                ? first + std::min(layer_.options.context_chunk, context - first)
                : length;
      const TensorView offsets = counted({.step = end - first}, 2);
      const TensorView places = counted({.first = first}, end - first);
      const TensorView slots = pipeline_.take(DType::kInt64, {end - first});
      pipeline_.call(slots_of, {places, table_, layer_.cache.latent.shape[1], offsets, slots});
      const std::size_t own = first == start ? 0 : 1;
      const bool alone = first == start && end == length;
      expanded(slots, offsets, step_.causal && end == length, alone ? values_ : outs.at(own),
               alone ? TensorView{} : lses.at(own), alone);
      if (own > 0)
        pipeline_.call(merge_states, {outs, lses, end == length ? values_ : outs[0], lses[0],
                                      end == length ? layer_.weights.sink : std::nullopt});
    }
  }

  void sparse() const {
    if (!step_.selection || !layer_.weights.top_k) return;  // Both were checked
    const TensorView selection = own_tokens(*step_.selection);
    const VisibleKeysArgs keys{.seq_lens = own_.seq_lens,
                               .offsets = own_.offsets,
                               .causal = step_.causal,
                               .top_k = *layer_.weights.top_k,
                               .visible = pipeline_.take(DType::kInt64, {route_.tokens}),
                               .counts = pipeline_.take(DType::kInt64, {route_.tokens}),
                               .scored = pipeline_.take(DType::kInt64, {route_.sequences}),
                               .rate = rate_,
                               .keys = pipeline_.take(DType::kInt64, {route_.tokens})};
    pipeline_.call(&KernelTable::visible_keys, keys);
    if (queries_.index_q) select(keys, selection);
    for (Index first = 0; first < route_.tokens; first += kSparseChunk) {
      const Range rows{first, std::min(first + kSparseChunk, route_.tokens)};
      in_latent_space(rows,
                      [&](const TensorView& q, const TensorView& q_rope, const TensorView& out) {
                        attention(sparse_mla, {.q_latent = q,
                                               .q_rope = q_rope,
                                               .cache = layer_.cache,
                                               .indices = rows_of(selection, rows),
                                               .counts = rows_of(keys.counts, rows),
                                               .out = out});
                      });
    }
  }

  void select(const VisibleKeysArgs& keys, const TensorView& selection) const {
    const Index most = tokens_scored_together(route_.longest);
    if (route_.sequences > 1 || route_.tokens <= most || selects_at_once(pipeline_, route_.tokens))
      return select_rows({0, route_.tokens}, {keys.scored, own_.offsets}, keys, selection);
    // A chunk is a sequence that ends with the keys of its last token.
    for (Index first = 0; first < route_.tokens; first += most) {
      const Pipeline::Scope scope(pipeline_);
      const Range rows{first, std::min(first + most, route_.tokens)};
      const Sequences chunk{keys.keys.narrow(0, rows.end - 1, 1),
                            counted({.step = rows.size()}, 2)};
      select_rows(rows, chunk, keys, selection);
    }
  }

  void select_rows(Range rows, const Sequences& scored, const VisibleKeysArgs& keys,
                   const TensorView& selection) const {
    if (!queries_.index_q || !queries_.index_weights || !layer_.key_cache) return;  // Checked
    const Pipeline::Scope scope(pipeline_);
    const Index top_k = selection.shape[1];
    const TensorView places = pipeline_.take(DType::kInt32, {rows.size() * top_k});
    const TensorView key_table = step_.key_block_table.value_or(step_.block_table);
    const IndexScoresArgs scoring{
        .q = rows_of(own_tokens(*queries_.index_q), rows),
        .head_weights = rows_of(own_tokens(*queries_.index_weights), rows),
        .key_cache = *layer_.key_cache,
        .block_table = own_pages(key_table, *layer_.key_cache),
        .seq_lens = scored.seq_lens,
        .cu_seqlens_q = scored.offsets};
    const TensorView tokens = places.split(0, rows.size());
    const TensorView best =
        rate_ > 1 ? pipeline_.take(DType::kInt32, {rows.size(), top_k / rate_}) : tokens;
    select_best(pipeline_, scoring, rows_of(keys.keys, rows), route_.longest / rate_, best,
                selects_at_once(pipeline_, rows.size()), [](const TensorView& /*scores*/) {});
    if (rate_ > 1)
      pipeline_.call(&KernelTable::expand_groups,
                     {best, rows_of(keys.visible, rows), rate_, tokens});
    TensorView slots = places;  // The rows of the selection, as one list
    slots.data = selection.at(rows.begin);
    slots.dtype = selection.dtype;
    const TensorView offsets =
        counted({.source = scored.offsets, .step = top_k}, scored.offsets.shape[0]);
    pipeline_.call(slots_of, {places, table_, layer_.cache.latent.shape[1], offsets, slots});
  }

  Pipeline& pipeline_;
  const Layer& layer_;
  const Step& step_;
  const Queries& queries_;
  const Route& route_;
  Index heads_;
  Index latent_dim_;
  Index value_dim_;
  Index nope_dim_;
  Index rate_;
  DType dtype_;
  TensorView q_;
  TensorView q_rope_;
  TensorView values_;
  TensorView table_;
  Sequences own_;
};

}  // namespace

void attend(Pipeline& pipeline, const AttendArgs& args, const MlaPreprocessArgs* first) {
  if (first != nullptr) return RouteStage(pipeline, args, args.step.plan.front()).run_after(*first);
  for (const Route& route : args.step.plan) {
    const Pipeline::Scope scope(pipeline);
    if (route.tokens > 0) RouteStage(pipeline, args, route).run();
  }
  if (args.queries.gates)
    pipeline.call(&KernelTable::scale_heads, {args.values, args.queries.gates});
}

}  // namespace latenta::stages
