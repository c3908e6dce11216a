#include "latenta/mrope.hpp"

#include <algorithm>
#include <cmath>

#include "ops/checks/check.hpp"
#include "ops/checks/host_indices.hpp"
#include "ops/pipeline.hpp"

namespace latenta {
namespace {

void check_sections(const Check& check, const MropeArgs& args) {
  check.that(!args.axes || !args.sections, "sections must be left out with axes, got both");
  check.indices({"axes", args.axes}, {{"cosines", args.cos_sin.shape[1] / 2}});
  if (!args.sections) {
    check.that(args.positions.rank == 1 || args.axes,
               "sections must be given with positions of shape [3, T], or else axes, got neither");
    check.that(!args.interleave_sections,
               "sections must be given with interleave_sections, got none");
    return;
  }
  const Index pairs = args.cos_sin.shape[1] / 2;
  const auto [time, height, width] = *args.sections;
  check.that(
      std::ranges::all_of(*args.sections, [&](Index size) { return size >= 0 && size <= pairs; }) &&
          time + height + width == pairs,
      "sections must be counts that add up to ", pairs, ", half the width of cos_sin, got (", time,
      ", ", height, ", ", width, ")");
}

void check_norm(const Check& check, std::string_view name, Named weight,
                const std::optional<HeadNorm>& norm, const std::optional<TensorView>& heads) {
  if (!norm) return;
  if (!heads) check.refuse(name, " must be left out without k, got one");
  check.values(weight, {{"D", heads->shape[2]}});
  check.that(norm->eps >= 0 && std::isfinite(norm->eps) && std::isfinite(norm->offset), name,
             " must have a finite offset, and an eps of at least 0, got ", norm->offset, " and ",
             norm->eps);
}

Named weight_of(std::string_view name, const std::optional<HeadNorm>& norm) {
  return norm ? Named(name, norm->weight) : Named(name, std::nullopt);
}

/// Checks the cache that gets `heads`, which is either `pages` or `cache`, and returns its shape.
CacheShape check_target(const Check& check, const CacheNames& names, const TensorView& pages,
                        const std::optional<LatentCache>& cache, Named heads, const char* width) {
  const auto& shape = heads.view->shape;
  if (!cache) {
    const Named target{names.cache, pages};
    check.values(target, {{"pages"}, {"page_size"}, {"Hkv", shape[1]}, {width, shape[2]}},
                 heads.view->dtype == DType::kFloat32 ? target : Named("q", check.lead()));
    return {pages.shape[0], pages.shape[1], shape[1] * shape[2], 0};
  }
  check.that(pages.rank == 0, names.cache, " must be a tensor or a LatentCache, got both");
  const Cache rows = check.cache(*cache, names);
  check.that(rows.latent_dim == shape[1] * shape[2] && rows.rope_dim == 0, names.cache,
             " must have rows of Hkv * ", width, " = ", shape[1] * shape[2],
             " channels and no rope part, got ", rows.latent_dim, " and R=", rows.rope_dim);
  check.activations(heads, {{"T"}, {"Hkv"}, {width}}, rows);
  return static_cast<const CacheShape&>(rows);
}

void check_cache(const Check& check, const MropeArgs& args, const HeadCache& cache) {
  if (!args.k) check.refuse("k must be given with k_cache, got none");
  const Dim tokens{"T", args.q.shape[0]};
  const CacheShape keys = check_target(check, LATENTA_CACHE_NAMES("k_cache"), cache.keys,
                                       cache.key_cache, {"k", args.k}, "Dk");
  check.indices({"slots", cache.slots}, {tokens});
  check.that(cache.v.has_value() == (cache.values || cache.value_cache),
             "v and v_cache must come together");
  if (!cache.v) return;
  check.values({"v", cache.v}, {tokens, {"Hkv", args.k->shape[1]}, {"Dv"}}, {"q", args.q});
  const CacheShape values =
      check_target(check, LATENTA_CACHE_NAMES("v_cache"), cache.values.value_or(TensorView{}),
                   cache.value_cache, {"v", cache.v}, "Dv");
  check.that(values.pages == keys.pages && values.page_size == keys.page_size, "v_cache must have ",
             keys.pages, " pages of ", keys.page_size, " rows like k_cache, got ", values.pages,
             " of ", values.page_size);
}

Check check_shapes(const MropeArgs& args) {
  const Named q{"q", args.q};
  const Check check("mrope", q);
  check.values(q, {{"T"}, {"H"}, {"D"}});
  const Dim tokens{"T", args.q.shape[0]};
  check.values({"k", args.k}, {tokens, {"Hkv"}, {"Dk"}}, q);
  check.values({"cos_sin", args.cos_sin}, {{"P"}, {"R"}});
  const Index width = args.cos_sin.shape[1];
  const Index narrowest = std::min(args.q.shape[2], args.k.value_or(args.q).shape[2]);
  check.that(args.first_channel >= 0 && args.first_channel <= narrowest,
             "first_channel must be in [0, ", narrowest, "], got ", args.first_channel);
  const Index room = narrowest - args.first_channel;
  if (args.per_channel) {
    check.that(width % 4 == 0 && width <= 2 * room,
               "cos_sin must have two columns for each of an even number of at most ", room,
               " channels, got ", width);
  } else {
    check.that(width % 2 == 0 && width <= room, "cos_sin must have an even width of at most ", room,
               ", that of a head, got ", width);
  }
  if (args.positions.rank == 1) {
    check.indices({"positions", args.positions}, {tokens});
  } else {
    check.indices({"positions", args.positions}, {args.axes ? Dim{"A"} : Dim{"axes", 3}, tokens});
    check.that(args.positions.shape[0] > 0, "positions must have at least one row, got none");
  }
  check_sections(check, args);
  check.that(args.pairing == Pairing::kHalves || args.pairing == Pairing::kAdjacent,
             "pairing must be halves or adjacent, got another");
  check_norm(check, "q_norm", weight_of("q_norm.weight", args.q_norm), args.q_norm, args.q);
  check_norm(check, "k_norm", weight_of("k_norm.weight", args.k_norm), args.k_norm, args.k);
  if (args.cache) check_cache(check, args, *args.cache);
  return check;
}

void check_indices(const Check& check, HostIndices& host, const MropeArgs& args) {
  const TensorView positions = host(args.positions);
  const bool one_row = positions.rank == 1;
  const Index axes = one_row ? 1 : positions.shape[0];
  const std::optional<TensorView> table = host(args.axes);
  check.lengths({"axes", table}, axes - 1);
  const TensorView slots = args.cache ? host(args.cache->slots) : TensorView{};
  if (args.cache) check.slots(slots, args.cache->key_cache.value_or(LatentCache{args.cache->keys}));
  const Index rows = args.cos_sin.shape[0];
  for (Index axis = 0; axis < axes; ++axis) {
    for (Index t = 0; t < positions.shape[positions.rank - 1]; ++t) {
      const Index position = one_row ? index_at(positions, t) : index_at(positions, axis, t);
      if ((position >= 0 && position < rows) || (args.cache && index_at(slots, t) < 0)) continue;
      check.refuse("positions[", one_row ? "" : message(axis, ", "), t,
                   "] must be a row of cos_sin, in [0, ", rows, "), got ", position);
    }
  }
}

Entry<MropeArgs> entry_for(const MropeArgs& args) {
  const bool plain = !args.axes && !args.per_channel && args.first_channel == 0 && !args.inverse &&
                     !args.q_norm && !args.k_norm && !args.cache;
  return plain ? &KernelTable::mrope : &KernelTable::norm_rope;
}

/// A call whose kernel writes only the caches that are tensors. Its `keys` may have no channels.
struct KernelCall : MropeArgs {};

void run_kernel(const KernelCall& args, const Context& context) {
  launch<MropeArgs>(Check("mrope", {"q", args.q}), entry_for(args), args, context);
}

std::size_t workspace_size(const KernelCall& args, const Context& context) {
  return scratch_size<MropeArgs>(Check("mrope", {"q", args.q}), entry_for(args), args, context);
}

void write_heads(Pipeline& pipeline, TensorView heads, const LatentCache& cache,
                 const TensorView& slots) {
  const Pipeline::Scope scope(pipeline);
  const auto shape = heads.shape;
  if (shape[1] > 1 && heads.strides[1] != shape[2]) {
    const TensorView dense = pipeline.take(heads.dtype, {shape[0], shape[1], shape[2]});
    pipeline.call(&KernelTable::index_rows, {.source = heads, .out = dense});
    heads = dense;
  }
  TensorView rows = heads;
  rows.rank = 2;
  rows.shape = {shape[0], shape[1] * shape[2]};
  rows.strides = {heads.strides[0], 1};
  pipeline.call(write_cache, {rows, rows.narrow(1, 0, 0), cache, slots});
}

bool writes_rows(const MropeArgs& args) {
  return args.cache && (args.cache->key_cache || args.cache->value_cache);
}

void rotate_and_write(Pipeline& pipeline, const MropeArgs& args) {
  if (!args.cache || !args.k) return;  // Both were checked.
  const HeadCache& cache = *args.cache;
  HeadCache tensors{cache.keys, cache.slots, cache.values ? cache.v : std::nullopt, cache.values};
  if (cache.key_cache) tensors.keys = cache.key_cache->rope.narrow(2, 0, 0).split(2, 1);
  KernelCall call{args};
  call.cache = tensors;
  pipeline.call(run_kernel, call);
  if (cache.key_cache) write_heads(pipeline, *args.k, *cache.key_cache, cache.slots);
  if (cache.value_cache && cache.v)
    write_heads(pipeline, *cache.v, *cache.value_cache, cache.slots);
}

void check_memory(const Check& check, const MropeArgs& args) {
  const Named none{"", std::nullopt};
  const HeadCache* cache = args.cache ? &*args.cache : nullptr;
  const auto of_cache = [&](std::string_view name, const auto HeadCache::* member) {
    return cache != nullptr ? Named(name, cache->*member) : none;
  };
  const LatentCache* keys = cache != nullptr && cache->key_cache ? &*cache->key_cache : nullptr;
  const LatentCache* values =
      cache != nullptr && cache->value_cache ? &*cache->value_cache : nullptr;
  const auto scale_of = [&](std::string_view name, const LatentCache* rows, bool is_static) {
    return rows != nullptr && rows->static_scale == is_static ? Named(name, rows->scale) : none;
  };
  check.results(
      {{"q", args.q},
       {"k", args.k},
       keys != nullptr ? Named("k_cache", keys->latent) : of_cache("k_cache", &HeadCache::keys),
       values != nullptr ? Named("v_cache", values->latent)
                         : of_cache("v_cache", &HeadCache::values),
       scale_of("k_cache.scale", keys, false),
       scale_of("v_cache.scale", values, false)},
      {{"positions", args.positions},
       {"cos_sin", args.cos_sin},
       {"axes", args.axes},
       weight_of("q_norm.weight", args.q_norm),
       weight_of("k_norm.weight", args.k_norm),
       of_cache("slots", &HeadCache::slots),
       of_cache("v", &HeadCache::v),
       scale_of("k_cache.scale", keys, true),
       scale_of("v_cache.scale", values, true)});
}

}  // namespace

void mrope(const MropeArgs& args, const Context& context) {
  const Check check = check_shapes(args);
  check_memory(check, args);
  if (HostIndices host(check, context); host.readable()) check_indices(check, host, args);
  if (!writes_rows(args)) return launch(check, entry_for(args), args, context);
  Pipeline::run(
      check, context, [&](Pipeline& pipeline) { rotate_and_write(pipeline, args); }, [] {});
}

std::size_t workspace_size(const MropeArgs& args, const Context& context) {
  const Check check = check_shapes(args);
  if (!writes_rows(args)) return scratch_size(check, entry_for(args), args, context);
  return Pipeline::size_of(check, context,
                           [&](Pipeline& pipeline) { rotate_and_write(pipeline, args); });
}

}  // namespace latenta
