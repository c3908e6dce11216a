#include "latenta/mla_decode.hpp"

#include "ops/check.hpp"
#include "ops/host_indices.hpp"
#include "ops/launch.hpp"

namespace latenta {
namespace {

Check check_shapes(const MlaDecodeArgs& args) {
  const Check check("mla_decode", {"the cache", args.cache.latent});
  const CacheShape cache = check.cache(args.cache);
  const Named like{"the cache", args.cache.rope};
  check.values({"q_latent", args.q_latent}, {{"T"}, {"H"}, {"C", cache.latent_dim}}, like);
  check.attention_rows({"q_latent", args.q_latent});
  const Dim tokens{"T", args.q_latent.shape[0]};
  const Dim heads{"H", args.q_latent.shape[1]};
  check.values({"q_rope", args.q_rope}, {tokens, heads, {"R", cache.rope_dim}}, like);
  check.indices({"seq_lens", args.seq_lens}, {{"B"}});
  const Index sequences = args.seq_lens.shape[0];
  check.indices({"block_table", args.block_table}, {{"B", sequences}, {"pages per sequence"}});
  check.indices({"cu_seqlens_q", args.cu_seqlens_q}, {{"B+1", sequences + 1}});
  check.that(args.cu_seqlens_q || args.q_latent.shape[0] == sequences,
             "without cu_seqlens_q, q_latent must have one token for each of the ", sequences,
             " entries of seq_lens, got ", args.q_latent.shape[0]);
  check.finite("scale", args.scale);
  check.values({"out", args.out}, {tokens, heads, {"C", cache.latent_dim}});
  check.exactly(DType::kFloat32, {"lse", args.lse}, {tokens, heads});
  return check;
}

void check_pages(const Check& check, const MlaDecodeArgs& args) {
  check.cumulative({"cu_seqlens_q", args.cu_seqlens_q}, args.q_latent.shape[0], "q_latent");
  const Index pages = args.cache.latent.shape[0];
  const Index page_size = args.cache.latent.shape[1];
  const Index columns = args.block_table.shape[1];
  for (Index b = 0; b < args.seq_lens.shape[0]; ++b) {
    const Index length = index_at(args.seq_lens, b);
    check.that(length >= 0 && length <= columns * page_size, "seq_lens[", b, "] must be in [0, ",
               columns * page_size, "], which block_table's ", columns, " pages of ", page_size,
               " hold, got ", length);
    for (Index column = 0; column * page_size < length; ++column) {
      const Index page = index_at(args.block_table, b, column);
      check.that(page >= 0 && page < pages, "block_table[", b, ", ", column,
                 "] must be a page in [0, ", pages, "), got ", page);
    }
  }
}

}  // namespace

void mla_decode(const MlaDecodeArgs& args, const Context& context) {
  const Check check = check_shapes(args);
  check.results({{"out", args.out}, {"lse", args.lse}}, {{"q_latent", args.q_latent},
                                                         {"q_rope", args.q_rope},
                                                         {"cache.latent", args.cache.latent},
                                                         {"cache.rope", args.cache.rope},
                                                         {"cache.scale", args.cache.scale},
                                                         {"block_table", args.block_table},
                                                         {"seq_lens", args.seq_lens},
                                                         {"cu_seqlens_q", args.cu_seqlens_q}});
  if (HostIndices host(check, context); host.readable()) {
    check_pages(check, host.fetch(args, &MlaDecodeArgs::block_table, &MlaDecodeArgs::seq_lens,
                                  &MlaDecodeArgs::cu_seqlens_q));
  }
  launch(check, &KernelTable::mla_decode, args, context);
}

std::size_t workspace_size(const MlaDecodeArgs& args, const Context& context) {
  return scratch_size(check_shapes(args), &KernelTable::mla_decode, args, context);
}

}  // namespace latenta
