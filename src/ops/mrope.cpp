#include "latenta/mrope.hpp"

#include <algorithm>
#include <cmath>

#include "ops/checks/check.hpp"
#include "ops/checks/host_indices.hpp"
#include "ops/launch.hpp"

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

void check_cache(const Check& check, const MropeArgs& args, const HeadCache& cache) {
  if (!args.k) check.refuse("k must be given with k_cache, got none");
  const Named q{"q", args.q};
  const Dim tokens{"T", args.q.shape[0]};
  const Dim heads{"Hkv", args.k->shape[1]};
  check.values({"k_cache", cache.keys}, {{"pages"}, {"page_size"}, heads, {"Dk", args.k->shape[2]}},
               q);
  check.indices({"slots", cache.slots}, {tokens});
  check.that(cache.v.has_value() == cache.values.has_value(), "v and v_cache must come together");
  if (!cache.v) return;
  check.values({"v", cache.v}, {tokens, heads, {"Dv"}}, q);
  const auto& shape = cache.keys.shape;
  check.values({"v_cache", cache.values},
               {{"pages", shape[0]}, {"page_size", shape[1]}, heads, {"Dv", cache.v->shape[2]}}, q);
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
  if (args.cache) check.slots(slots, {.latent = args.cache->keys});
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

}  // namespace

void mrope(const MropeArgs& args, const Context& context) {
  const Check check = check_shapes(args);
  const std::optional<HeadCache>& cache = args.cache;
  const Named none{"", std::nullopt};
  check.results({{"q", args.q},
                 {"k", args.k},
                 cache ? Named("k_cache", cache->keys) : none,
                 cache ? Named("v_cache", cache->values) : none},
                {{"positions", args.positions},
                 {"cos_sin", args.cos_sin},
                 {"axes", args.axes},
                 weight_of("q_norm.weight", args.q_norm),
                 weight_of("k_norm.weight", args.k_norm),
                 cache ? Named("slots", cache->slots) : none,
                 cache ? Named("v", cache->v) : none});
  if (HostIndices host(check, context); host.readable()) check_indices(check, host, args);
  launch(check, entry_for(args), args, context);
}

std::size_t workspace_size(const MropeArgs& args, const Context& context) {
  return scratch_size(check_shapes(args), entry_for(args), args, context);
}

}  // namespace latenta
