#include "latenta/sparse_mla.hpp"

#include "cuda/backend.hpp"
#include "ops/checks/attention_check.hpp"
#include "ops/checks/host_indices.hpp"
#include "ops/launch.hpp"
#include "ops/segments.hpp"

namespace latenta {
namespace {

Check check_shapes(const SparseMlaArgs& args) {
  const Check check("sparse_mla", {"the cache", args.cache.latent});
  const Cache cache = check.cache(args.cache);
  const Named like{"the cache", args.cache.rope};
  check.that(
      check.lead().device != Device::kCuda || cache.pages * cache.page_size <= cuda::kMaxCount,
      "the cache must have at most 2^30 slots on a GPU, got ", cache.pages * cache.page_size);
  check.values({"q_latent", args.q_latent}, {{"T"}, {"H"}, {"C", cache.latent_dim}}, like);
  check.attention_rows({"q_latent", args.q_latent});
  const Dim tokens{"T", args.q_latent.shape[0]};
  const Dim heads{"H", args.q_latent.shape[1]};
  check.values({"q_rope", args.q_rope}, {tokens, heads, {"R", cache.rope_dim}}, like);
  check.indices({"indices", args.indices}, {tokens, {"k"}});
  check.indices({"counts", args.counts}, {tokens});
  check_options(check, options_of(args), tokens, heads, args.cache.latent.dtype);
  check.values({"out", args.out}, {tokens, heads, {"C", cache.latent_dim}});
  check.exactly(DType::kFloat32, {"lse", args.lse}, {tokens, heads});
  return check;
}

void check_slots(const Check& check, const SparseMlaArgs& args) {
  const Index slots = args.cache.latent.shape[0] * args.cache.latent.shape[1];
  const Index k = args.indices.shape[1];
  check.lengths({"counts", args.counts}, k);
  for (Index t = 0; t < args.indices.shape[0]; ++t) {
    for (Index i = 0, count = args.counts ? index_at(*args.counts, t) : k; i < count; ++i) {
      const Index slot = index_at(args.indices, t, i);
      check.that(slot < slots, "indices[", t, ", ", i, "] must be below the cache's ", slots,
                 " slots, got ", slot);
    }
  }
}

}  // namespace

void sparse_mla(const SparseMlaArgs& args, const Context& context) {
  const Check check = check_shapes(args);
  check_state(check, options_of(args), args.out, args.lse,
              {{"q_latent", args.q_latent},
               {"q_rope", args.q_rope},
               {"cache.latent", args.cache.latent},
               {"cache.rope", args.cache.rope},
               {"cache.scale", args.cache.scale},
               {"indices", args.indices},
               {"counts", args.counts}});
  if (HostIndices host(check, context); host.readable())
    check_slots(check, host.fetch(args, &SparseMlaArgs::indices, &SparseMlaArgs::counts));
  if (!args.segments.empty()) return attend_segments(check, args, context);
  launch(check, &KernelTable::sparse_mla, args, context);
}

std::size_t workspace_size(const SparseMlaArgs& args, const Context& context) {
  const Check check = check_shapes(args);
  if (!args.segments.empty()) return segments_workspace_size(check, args, context);
  return scratch_size(check, &KernelTable::sparse_mla, args, context);
}

}  // namespace latenta
