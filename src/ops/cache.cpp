#include "latenta/cache.hpp"

#include <limits>

#include "ops/checks/check.hpp"
#include "ops/checks/host_indices.hpp"
#include "ops/launch.hpp"

namespace latenta {
namespace {

/// What writing and reading share: one row of `latent` and of `rope` for each slot.
template <typename Args>
void check_rows(const Check& check, const Args& args, const Context& context) {
  const Cache cache = check.cache(args.cache);
  check.indices({"slots", args.slots}, {{"T"}});
  const Index tokens = args.slots.shape[0];
  check.activations({"latent", args.latent}, {{"T", tokens}, {"C", cache.latent_dim}}, cache);
  check.values({"rope", args.rope}, {{"T", tokens}, {"R", cache.rope_dim}},
               {"latent", args.latent});
  if (HostIndices host(check, context); host.readable()) check.slots(host(args.slots), args.cache);
}

void check_page_of(const Check& check, const SlotsOfArgs& args, Index sequence, Index token) {
  const Index position = index_at(args.positions, token);
  if (position < 0) return;
  const Index column = position / args.page_size;
  const Index columns = args.block_table.shape[1];
  check.that(column < columns, "positions[", token, "] must lie within block_table's ", columns,
             " pages of ", args.page_size, ", got ", position);
  const Index page = index_at(args.block_table, sequence, column);
  check.that(page >= 0 && page < std::numeric_limits<Index>::max() / args.page_size, "block_table[",
             sequence, ", ", column, "] must be a page, as positions[", token, "] lies in it, got ",
             page);
}

void check_pages(const Check& check, const SlotsOfArgs& args) {
  check.cumulative({"cu_seqlens", args.cu_seqlens}, args.positions.shape[0], "positions");
  for (Index b = 0; b < args.block_table.shape[0]; ++b) {
    const Range range = tokens_of(args.cu_seqlens, b);
    for (Index t = range.begin; t < range.end; ++t) check_page_of(check, args, b, t);
  }
}

}  // namespace

void write_cache(const WriteCacheArgs& args, const Context& context) {
  const Check check("write_cache", {"the cache", args.cache.latent});
  check_rows(check, args, context);
  check.results({{"cache.latent", args.cache.latent},
                 {"cache.rope", args.cache.rope},
                 written_scale(args.cache)},
                {{"latent", args.latent},
                 {"rope", args.rope},
                 {"slots", args.slots},
                 fixed_scale(args.cache)});
  launch(check, &KernelTable::write_cache, args, context);
}

void read_cache(const ReadCacheArgs& args, const Context& context) {
  const Check check("read_cache", {"the cache", args.cache.latent});
  check_rows(check, args, context);
  check.results({{"latent", args.latent}, {"rope", args.rope}},
                {{"cache.latent", args.cache.latent},
                 {"cache.rope", args.cache.rope},
                 {"cache.scale", args.cache.scale},
                 {"slots", args.slots}});
  launch(check, &KernelTable::read_cache, args, context);
}

void slots_of(const SlotsOfArgs& args, const Context& context) {
  const Check check("slots_of", {"block_table", args.block_table});
  check.indices({"positions", args.positions}, {{"T"}});
  check.indices({"block_table", args.block_table}, {{"B"}, {"pages per sequence"}});
  const Index tokens = args.positions.shape[0];
  const Index sequences = args.block_table.shape[0];
  check.count("page_size", args.page_size, 1);
  check.indices({"cu_seqlens", args.cu_seqlens}, {{"B+1", sequences + 1}});
  check.that(args.cu_seqlens || tokens == sequences,
             "without cu_seqlens, positions must have one entry for each of block_table's ",
             sequences, " sequences, got ", tokens);
  check.exactly(DType::kInt64, {"out", args.out}, {{"T", tokens}});
  check.results({{"out", args.out}}, {{"positions", args.positions},
                                      {"block_table", args.block_table},
                                      {"cu_seqlens", args.cu_seqlens}});
  if (HostIndices host(check, context); host.readable()) {
    check_pages(check, host.fetch(args, &SlotsOfArgs::positions, &SlotsOfArgs::block_table,
                                  &SlotsOfArgs::cu_seqlens));
  }
  launch(check, &KernelTable::slots_of, args, context);
}

}  // namespace latenta
