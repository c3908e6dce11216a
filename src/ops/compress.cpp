#include "ops/compress.hpp"

#include <utility>

namespace latenta {
namespace {

Index groups_pooled(const CompressArgs& args) { return args.overlap ? 2 : 1; }

void check_state(const Check& check, const CompressArgs& args) {
  const Index carried = groups_pooled(args) * args.rate - 1;
  check.that(carried == 0 || args.gates, "gates must be given where an entry pools several tokens");
  check.that(args.gates || !args.position_bias, "position_bias must come with gates");
  check.that(args.state.has_value() == (carried > 0), "state must be given exactly when an entry ",
             "pools several tokens");
  if (!args.state) return;
  if (!args.state_table) check.refuse("state_table must be given with state, got none");
  const Named state{"state", args.state};
  check.values(state, {{"pages"}, {"page_size"}, {"2nD", 2 * args.values.shape[1]}},
               args.values.dtype == DType::kFloat32 ? state : Named("values", args.values));
  check.indices({"state_table", args.state_table}, {{"B", args.seq_lens.shape[0]}, {"columns"}});
  const Index room = Paging(*args.state_table, *args.state, true).room();
  check.that(room >= carried, "state_table must give each sequence at least ", carried,
             " rows of state, got ", room);
}

Check check_shapes(const CompressArgs& args) {
  const Check check("compress", {"values", args.values});
  const Cache cache = check.cache(args.cache);
  check.that(cache.rope_dim == 0, "the cache must have no rope part, got R=", cache.rope_dim);
  check.that(args.rate >= 1 && args.rate < Index{1} << 30, "rate must be in [1, 2^30), got ",
             args.rate);
  const Dim width{"nD", groups_pooled(args) * cache.latent_dim};
  check.values({"values", args.values}, {{"T"}, width});
  const Dim tokens{"T", args.values.shape[0]};
  check.values({"gates", args.gates}, {tokens, width}, {"values", args.values});
  check.values({"position_bias", args.position_bias}, {{"rate", args.rate}, width});
  if (args.norm) check.values({"norm.weight", args.norm->weight}, {{"D", cache.latent_dim}});
  check.values({"cos_sin", args.cos_sin}, {{"P"}, {"R"}});
  const Index rope = args.cos_sin.shape[1];
  check.that(rope % 2 == 0 && rope <= cache.latent_dim && args.cos_sin.shape[0] > 0,
             "cos_sin must have rows, of an even width of at most ", cache.latent_dim, ", got ",
             args.cos_sin.shape[0], " of ", rope);
  check.indices({"positions", args.positions}, {tokens});
  check.indices({"seq_lens", args.seq_lens}, {{"B"}});
  const Index sequences = args.seq_lens.shape[0];
  check.indices({"cu_seqlens_q", args.cu_seqlens_q}, {{"B+1", sequences + 1}});
  check.indices({"block_table", args.block_table}, {{"B", sequences}, {"pages per sequence"}});
  check.activations({"unturned", args.unturned}, {tokens, {"D", cache.latent_dim}}, cache);
  check_state(check, args);
  return check;
}

/// Rounds new rows as the state rounds old ones, so that it does not matter where a step ends.
CompressArgs rounded_like_state(Pipeline& pipeline, CompressArgs args) {
  if (!args.state || !args.gates || args.state->dtype == args.values.dtype) return args;
  for (TensorView* rows : {&args.values, &*args.gates}) {
    const TensorView rounded = pipeline.take(args.state->dtype, {rows->shape[0], rows->shape[1]});
    pipeline.call(&KernelTable::index_rows,
                  {.source = as_one_head(*rows), .out = as_one_head(rounded)});
    *rows = rounded;
  }
  return args;
}

void steps(Pipeline& pipeline, const CompressArgs& given) {
  const CompressArgs args = rounded_like_state(pipeline, given);
  const Index tokens = args.values.shape[0];
  const Paging ring(args.state_table.value_or(TensorView{}), args.state.value_or(TensorView{}),
                    true);
  const TensorView places = find_places(pipeline, tokens,
                                        {.seq_lens = args.seq_lens,
                                         .offsets = args.cu_seqlens_q,
                                         .rules = {.rate = args.rate, .state_room = ring.room()},
                                         .angles = args.positions})
                                .of_tokens;
  const Index width = args.values.shape[1];
  const TensorView pooled = pipeline.take(DType::kFloat32, {tokens, width / groups_pooled(args)});
  pipeline.call(&KernelTable::pool_groups,
                {places, args.cu_seqlens_q, args.values, args.gates, args.position_bias, args.state,
                 args.state_table, args.rate, args.overlap, pooled});
  cache_entries(pipeline, places, pooled, args);
  if (!args.state || !args.state_table || !args.gates) return;
  const TensorView slots =
      slots_at(pipeline, places, LATENTA_MEMBER(places, kept), *args.state_table, ring);
  const LatentCache state{args.state->narrow(2, 0, width), args.state->narrow(2, width, width)};
  pipeline.call(write_cache, {args.values, *args.gates, state, slots});
}

}  // namespace

Places find_places(Pipeline& pipeline, Index tokens, TokenPlacesArgs args) {
  args.places = pipeline.take(DType::kInt64, {tokens, sizeof(TokenPlace) / sizeof(Index)});
  args.entries = pipeline.take(DType::kInt64, {args.seq_lens.shape[0]});
  pipeline.call(&KernelTable::token_places, args);
  return {args.places, args.entries};
}

TensorView slots_at(Pipeline& pipeline, const TensorView& places, const TensorView& rows,
                    const TensorView& table, const Paging& paging) {
  const TensorView slots = pipeline.take(DType::kInt64, {places.shape[0]});
  pipeline.call(&KernelTable::list_slots, {.sequences = LATENTA_MEMBER(places, sequence),
                                           .table = table,
                                           .paging = paging,
                                           .first = rows,
                                           .out = slots.split(0, 1).transpose(0, 1)});
  return slots;
}

MropeArgs turning(const TensorView& heads, const std::optional<HeadNorm>& norm,
                  const TensorView& cos_sin, const TensorView& positions) {
  return {.q = heads,
          .positions = positions,
          .cos_sin = cos_sin,
          .pairing = Pairing::kAdjacent,
          .first_channel = heads.shape[2] - cos_sin.shape[1],
          .q_norm = norm};
}

void cache_entries(Pipeline& pipeline, const TensorView& places, const TensorView& rows,
                   const CompressArgs& args) {
  const Pipeline::Scope scope(pipeline);
  const TensorView exact = as_one_head(rows);
  const TensorView angles = LATENTA_MEMBER(places, angle);
  const auto round_into = [&](const TensorView& out) {
    pipeline.call(&KernelTable::index_rows, {.source = exact, .out = as_one_head(out)});
  };
  std::optional<HeadNorm> norm = args.norm;
  if (args.unturned) {
    pipeline.call(mrope, turning(exact, std::exchange(norm, std::nullopt),
                                 args.cos_sin.narrow(1, 0, 0), angles));
    round_into(*args.unturned);
  }
  pipeline.call(mrope, turning(exact, norm, args.cos_sin, angles));
  const TensorView rounded = pipeline.take(args.cache.rope.dtype, {rows.shape[0], rows.shape[1]});
  round_into(rounded);
  const TensorView slots = slots_at(pipeline, places, LATENTA_MEMBER(places, closed),
                                    args.block_table, {args.block_table, args.cache.latent, false});
  pipeline.call(write_cache, {rounded, rounded.narrow(1, 0, 0), args.cache, slots});
}

void check_lengths(const Check& check, const TensorView& seq_lens, const TensorView& offsets,
                   Index tokens) {
  check.cumulative({"cu_seqlens_q", offsets}, tokens, check.lead_name());
  for (Index b = 0; b < seq_lens.shape[0]; ++b) {
    check.that(index_at(seq_lens, b) >= tokens_of(offsets, b).size(), "seq_lens[", b,
               "] must be at least its ", tokens_of(offsets, b).size(), " new tokens, got ",
               index_at(seq_lens, b));
  }
}

void check_rows(const Check& check, Named table, const Paging& paging, Index b, Range rows,
                std::vector<Index>* used) {
  if (rows.size() <= 0) return;
  const Index needed = paging.ring ? rows.size() : rows.end;
  check.that(needed <= paging.room(), table.name, " must have room for ", needed,
             " rows of sequence ", b, ", got ", paging.columns, " pages of ", paging.page_size);
  for (Index i = rows.begin / paging.page_size; i * paging.page_size < rows.end; ++i) {
    const Index page = index_at(*table.view, b, i % paging.columns);
    check.that(page >= 0 && page < paging.pages, table.name, "[", b, ", ", i % paging.columns,
               "] must be a page in [0, ", paging.pages, "), got ", page);
    if (used != nullptr) used->push_back(page);
  }
}

void check_compression(const Check& check, const CompressArgs& args, std::string_view table_name,
                       std::string_view positions_name, CachePool* pool) {
  auto* const entry_pages = pool != nullptr ? pool->pages_of(CachePool::kEntries) : nullptr;
  auto* const state_pages = pool != nullptr ? pool->pages_of(CachePool::kStates) : nullptr;
  const Paging paging(args.block_table, args.cache.latent, false);
  for (Index b = 0; b < args.seq_lens.shape[0]; ++b) {
    const Index length = index_at(args.seq_lens, b);
    const Range tokens = tokens_of(args.cu_seqlens_q, b);
    const Index past = length - tokens.size();
    const Range closed{past / args.rate, length / args.rate};
    check_rows(check, {table_name, args.block_table}, paging, b, closed, entry_pages);
    for (Index g = closed.begin; g < closed.end; ++g) {
      const Index t = tokens.begin + (g + 1) * args.rate - 1 - past;
      const Index row = args.positions ? index_at(*args.positions, t) : g * args.rate;
      check.that(row >= 0 && row < args.cos_sin.shape[0], "cos_sin must have the row that ",
                 positions_name, " gives the entry of token ", t, ", which is ", row, ", got ",
                 args.cos_sin.shape[0], " rows");
    }
    if (!args.state || !args.state_table || tokens.size() == 0) continue;
    const Named table{"state_table", args.state_table};
    const Paging ring(*args.state_table, *args.state, true);
    const Index first_read = std::max<Index>(closed.begin + 1 - groups_pooled(args), 0) * args.rate;
    check_rows(check, table, ring, b, {first_read, past}, state_pages);
    check_rows(check, table, ring, b, {std::max(past, length - ring.room()), length}, state_pages);
  }
}

void compress(const CompressArgs& args, const Context& context) {
  const Check check = check_shapes(args);
  const auto check_values = [&] {
    const Named none("", std::nullopt);
    CachePool pool(check,
                   {none, Named("cache.latent", args.cache.latent), written_scale(args.cache),
                    Named("state", args.state), none},
                   "block_table");
    pool.check_results({{"unturned", args.unturned}},
                       {{"values", args.values},
                        {"gates", args.gates},
                        {"position_bias", args.position_bias},
                        args.norm ? Named("norm.weight", args.norm->weight) : none,
                        {"cos_sin", args.cos_sin},
                        {"positions", args.positions},
                        {"seq_lens", args.seq_lens},
                        {"cu_seqlens_q", args.cu_seqlens_q},
                        {"state_table", args.state_table},
                        {"block_table", args.block_table}});
    HostIndices host(check, context);
    if (!host.readable()) return;
    using Args = CompressArgs;
    const Args read = host.fetch(args, &Args::positions, &Args::seq_lens, &Args::cu_seqlens_q,
                                 &Args::state_table, &Args::block_table);
    check_lengths(check, read.seq_lens, read.cu_seqlens_q, args.values.shape[0]);
    check_compression(check, read, "block_table", "positions", &pool);
    pool.check_pages();
  };
  Pipeline::run(check, context, [&](Pipeline& pipeline) { steps(pipeline, args); }, check_values);
  if (context.on_launch && !context.check_only) context.on_launch(check.op());
}

std::size_t workspace_size(const CompressArgs& args, const Context& context) {
  const Check check = check_shapes(args);
  return Pipeline::size_of(check, context, [&](Pipeline& pipeline) { steps(pipeline, args); });
}

}  // namespace latenta
