#include "latenta/index_scores.hpp"

#include "ops/checks/pages.hpp"
#include "ops/launch.hpp"

namespace latenta {
namespace {

Check check_shapes(const IndexScoresArgs& args) {
  const Check check("index_scores", {"key_cache", args.key_cache.latent});
  const Cache cache = check.cache(args.key_cache, LATENTA_CACHE_NAMES("key_cache"));
  check.that(cache.rope_dim == 0, "key_cache must have no rope part, got R=", cache.rope_dim);
  check.activations({"q", args.q}, {{"T"}, {"H"}, {"D", cache.latent_dim}}, cache);
  const Dim tokens{"T", args.q.shape[0]};
  check.values({"head_weights", args.head_weights}, {tokens, {"H", args.q.shape[1]}});
  check_sequences(check, args, {"q", args.q});
  check.indices({"visible", args.visible}, {tokens});
  check.indices({"first_visible", args.first_visible}, {tokens});
  check.values({"out", args.out}, {tokens, {"N"}});
  check.exactly(DType::kFloat32, {"out", args.out}, {tokens, {"N"}});
  return check;
}

void check_lengths(const Check& check, const IndexScoresArgs& args, const Context& context) {
  if (HostIndices host(check, context); host.readable()) {
    const IndexScoresArgs read =
        check_pages(check, host, args, {"q", args.q}, args.key_cache.latent);
    check.lengths({"seq_lens", read.seq_lens}, args.out.shape[1]);
  }
}

}  // namespace

void select_keys(const SelectKeysArgs& args, const Context& context) {
  const Check check = check_shapes(args.scores);
  check_lengths(check, args.scores, context);
  check.lengths({"visible", args.visible}, args.scores.out.shape[1]);
  launch(check, &KernelTable::select_keys, args, context);
}

std::size_t workspace_size(const SelectKeysArgs& args, const Context& context) {
  return scratch_size(check_shapes(args.scores), &KernelTable::select_keys, args, context);
}

void index_scores(const IndexScoresArgs& args, const Context& context) {
  const Check check = check_shapes(args);
  check.results({{"out", args.out}}, {{"q", args.q},
                                      {"head_weights", args.head_weights},
                                      {"key_cache.latent", args.key_cache.latent},
                                      {"key_cache.scale", args.key_cache.scale},
                                      {"block_table", args.block_table},
                                      {"seq_lens", args.seq_lens},
                                      {"cu_seqlens_q", args.cu_seqlens_q},
                                      {"visible", args.visible},
                                      {"first_visible", args.first_visible}});
  check_lengths(check, args, context);
  launch(check, &KernelTable::index_scores, args, context);
}

std::size_t workspace_size(const IndexScoresArgs& args, const Context& context) {
  return scratch_size(check_shapes(args), &KernelTable::index_scores, args, context);
}

}  // namespace latenta
