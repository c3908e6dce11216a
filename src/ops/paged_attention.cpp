#include "latenta/paged_attention.hpp"

#include "ops/checks/attention_check.hpp"
#include "ops/checks/pages.hpp"
#include "ops/launch.hpp"

namespace latenta {
namespace {

Check check_shapes(const PagedAttentionArgs& args) {
  const Named q{"q", args.q};
  const Named k{"k_cache", args.k_cache};
  const Named v{"v_cache", args.v_cache};
  const Named rope{"rope_cache", args.rope_cache};
  const Check check("paged_attention", q);
  check.values(q, {{"T"}, {"H"}, {"Dk"}});
  check.attention_rows(q);
  const Dim tokens{"T", args.q.shape[0]};
  const Dim heads{"H", args.q.shape[1]};
  check.values(k, {{"pages"}, {"page_size"}, {"Hkv"}, {"Dk", args.q.shape[2]}}, q);
  const auto& shape = args.k_cache.shape;
  check.that(shape[1] > 0, "k_cache must have a page size of at least 1, got ", shape[1]);
  const Dim pages{"pages", shape[0]};
  const Dim page_size{"page_size", shape[1]};
  check.values(v, {pages, page_size, {"Hkv", shape[2]}, {"Dv"}}, q);
  check.that(args.q_rope.has_value() == args.rope_cache.has_value(),
             "q_rope and rope_cache must come together, got only ",
             args.q_rope ? "q_rope" : "rope_cache");
  if (args.q_rope) {
    check.values({"q_rope", args.q_rope}, {tokens, heads, {"R"}}, q);
    check.values(rope, {pages, page_size, {"Hkv or 1"}, {"R", args.q_rope->shape[2]}}, q);
  }
  if (args.nz) {
    for (const Named& cache : {k, v, rope}) check.strips(cache);
  }
  check_key_heads(check, args.q.shape[1], k, rope, 2);
  check_sequences(check, args, q);
  check_options(check, options_of(args), tokens, heads, args.k_cache.dtype);
  check.values({"out", args.out}, {tokens, heads, {"Dv", args.v_cache.shape[3]}});
  check.exactly(DType::kFloat32, {"lse", args.lse}, {tokens, heads});
  return check;
}

}  // namespace

void paged_attention(const PagedAttentionArgs& args, const Context& context) {
  const Check check = check_shapes(args);
  check_state(check, options_of(args), args.out, args.lse,
              {{"q", args.q},
               {"k_cache", args.k_cache},
               {"v_cache", args.v_cache},
               {"q_rope", args.q_rope},
               {"rope_cache", args.rope_cache},
               {"block_table", args.block_table},
               {"seq_lens", args.seq_lens},
               {"cu_seqlens_q", args.cu_seqlens_q}});
  if (HostIndices host(check, context); host.readable())
    check_pages(check, host, args, {"q", args.q}, args.k_cache);
  launch(check, &KernelTable::paged_attention, args, context);
}

std::size_t workspace_size(const PagedAttentionArgs& args, const Context& context) {
  return scratch_size(check_shapes(args), &KernelTable::paged_attention, args, context);
}

}  // namespace latenta
