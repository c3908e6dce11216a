#include "latenta/mla_decode.hpp"

#include "ops/checks/attention_check.hpp"
#include "ops/checks/pages.hpp"
#include "ops/launch.hpp"
#include "ops/segments.hpp"

namespace latenta {
namespace {

Check check_shapes(const MlaDecodeArgs& args) {
  const Check check("mla_decode", {"the cache", args.cache.latent});
  const Cache cache = check.cache(args.cache);
  const Named like{"the cache", args.cache.rope};
  const Shape queries{{"T"}, {"H"}, {"C", cache.latent_dim}};
  check.that(args.q_scale || args.q_latent.dtype != DType::kInt8,
             "q_scale must be given with a q_latent of int8");
  if (args.q_scale) {
    check.codes(DType::kInt8, {"q_latent", args.q_latent}, queries);
  } else {
    check.values({"q_latent", args.q_latent}, queries, like);
  }
  check.attention_rows({"q_latent", args.q_latent});
  const Dim tokens{"T", args.q_latent.shape[0]};
  const Dim heads{"H", args.q_latent.shape[1]};
  check.values({"q_rope", args.q_rope}, {tokens, heads, {"R", cache.rope_dim}}, like);
  check_sequences(check, args, {"q_latent", args.q_latent});
  check_options(check, options_of(args), tokens, heads, args.cache.latent.dtype);
  check.values({"out", args.out}, {tokens, heads, {"C", cache.latent_dim}});
  check.exactly(DType::kFloat32, {"lse", args.lse}, {tokens, heads});
  return check;
}

}  // namespace

void mla_decode(const MlaDecodeArgs& args, const Context& context) {
  const Check check = check_shapes(args);
  check_state(check, options_of(args), args.out, args.lse,
              {{"q_latent", args.q_latent},
               {"q_rope", args.q_rope},
               {"cache.latent", args.cache.latent},
               {"cache.rope", args.cache.rope},
               {"cache.scale", args.cache.scale},
               {"block_table", args.block_table},
               {"seq_lens", args.seq_lens},
               {"cu_seqlens_q", args.cu_seqlens_q}});
  if (HostIndices host(check, context); host.readable()) {
    check_pages(check, host, args, {"q_latent", args.q_latent}, args.cache.latent);
  }
  if (!args.segments.empty()) return attend_segments(check, args, context);
  launch(check, &KernelTable::mla_decode, args, context);
}

std::size_t workspace_size(const MlaDecodeArgs& args, const Context& context) {
  const Check check = check_shapes(args);
  if (!args.segments.empty()) return segments_workspace_size(check, args, context);
  return scratch_size(check, &KernelTable::mla_decode, args, context);
}

}  // namespace latenta
