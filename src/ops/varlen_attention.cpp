#include "latenta/varlen_attention.hpp"

#include "ops/checks/attention_check.hpp"
#include "ops/checks/host_indices.hpp"
#include "ops/launch.hpp"

namespace latenta {
namespace {

void check_packed_keys(const Check& check, const VarlenAttentionArgs& args, Index sequences) {
  const Named like{"q", args.q};
  check.that(!args.k_lens && !args.k_starts,
             "k_lens and k_starts describe padded keys, so cu_seqlens_k must be absent with them");
  check.indices({"cu_seqlens_k", args.cu_seqlens_k}, {{"B+1", sequences + 1}});
  check.values({"k", args.k}, {{"Tk"}, {"Hkv"}, {"Dk", args.q.shape[2]}}, like);
  const Dim keys{"Tk", args.k.shape[0]};
  check.values({"v", args.v}, {keys, {"Hkv", args.k.shape[1]}, {"Dv"}}, like);
  if (args.q_rope) {
    check.values({"k_rope", args.k_rope}, {keys, {"Hkv or 1"}, {"R", args.q_rope->shape[2]}}, like);
  }
}

void check_padded_keys(const Check& check, const VarlenAttentionArgs& args, Index sequences) {
  const Named like{"q", args.q};
  const Dim batch{"B", sequences};
  check.that(
      args.k_lens.has_value(),
      "cu_seqlens_k (for packed keys) or k_lens (for padded keys) must be given, got neither");
  check.indices({"k_lens", args.k_lens}, {batch});
  check.indices({"k_starts", args.k_starts}, {batch});
  check.values({"k", args.k}, {batch, {"Hkv"}, {"S"}, {"Dk", args.q.shape[2]}}, like);
  const Dim keys{"S", args.k.shape[2]};
  check.values({"v", args.v}, {batch, {"Hkv", args.k.shape[1]}, keys, {"Dv"}}, like);
  if (args.q_rope) {
    check.values({"k_rope", args.k_rope}, {batch, {"Hkv or 1"}, keys, {"R", args.q_rope->shape[2]}},
                 like);
  }
}

Check check_shapes(const VarlenAttentionArgs& args) {
  const Check check("varlen_attention", {"q", args.q});
  check.values({"q", args.q}, {{"T"}, {"H"}, {"Dk"}});
  check.attention_rows({"q", args.q});
  const Index head_count = args.q.shape[1];
  const Dim tokens{"T", args.q.shape[0]};
  const Dim heads{"H", head_count};
  check.that(args.q_rope.has_value() == args.k_rope.has_value(),
             "q_rope and k_rope must come together, got only ", args.q_rope ? "q_rope" : "k_rope");
  check.values({"q_rope", args.q_rope}, {tokens, heads, {"R"}}, {"q", args.q});
  check.indices({"cu_seqlens_q", args.cu_seqlens_q}, {{"B+1"}});
  const Index sequences = args.cu_seqlens_q.shape[0] - 1;
  check.that(sequences >= 0, "cu_seqlens_q must have at least one entry, got none");
  if (args.cu_seqlens_k) {
    check_packed_keys(check, args, sequences);
  } else {
    check_padded_keys(check, args, sequences);
  }
  check_key_heads(check, head_count, {"k", args.k}, {"k_rope", args.k_rope}, 1);
  check_hide(check, args.hide, sequences);
  check_options(check, options_of(args), tokens, heads, args.k.dtype);
  check.values({"out", args.out}, {tokens, heads, {"Dv", args.v.shape[args.v.rank - 1]}});
  check.exactly(DType::kFloat32, {"lse", args.lse}, {tokens, heads});
  return check;
}

void check_lengths(const Check& check, const VarlenAttentionArgs& args) {
  check.cumulative({"cu_seqlens_q", args.cu_seqlens_q}, args.q.shape[0], "q");
  check.cumulative({"cu_seqlens_k", args.cu_seqlens_k}, args.k.shape[0], "k");
  for (Index b = 0; args.hide && b + 1 < args.cu_seqlens_q.shape[0]; ++b) {
    check_hide_covers(
        check, args.hide, b, tokens_of(args.cu_seqlens_q, b).size(),
        args.k_lens ? index_at(*args.k_lens, b) : tokens_of(args.cu_seqlens_k, b).size());
  }
  if (!args.k_lens) return;
  const Index room = args.k.shape[2];
  for (Index b = 0; b < args.k_lens->shape[0]; ++b) {
    const Index start = args.k_starts ? index_at(*args.k_starts, b) : 0;
    check.that(start >= 0 && start <= room, "k_starts[", b, "] must be in [0, ", room, "], got ",
               start);
    const Index length = index_at(*args.k_lens, b);
    check.that(length >= 0 && length <= room - start, "k_lens[", b, "] must be in [0, ",
               room - start, "], got ", length);
  }
}

}  // namespace

void varlen_attention(const VarlenAttentionArgs& args, const Context& context) {
  const Check check = check_shapes(args);
  check_state(check, options_of(args), args.out, args.lse,
              {{"q", args.q},
               {"k", args.k},
               {"v", args.v},
               {"q_rope", args.q_rope},
               {"k_rope", args.k_rope},
               {"cu_seqlens_q", args.cu_seqlens_q},
               {"cu_seqlens_k", args.cu_seqlens_k},
               {"k_lens", args.k_lens},
               {"k_starts", args.k_starts}});
  if (HostIndices host(check, context); host.readable()) {
    using Args = VarlenAttentionArgs;
    check_lengths(check, host.fetch(args, &Args::cu_seqlens_q, &Args::cu_seqlens_k, &Args::k_lens,
                                    &Args::k_starts));
  }
  launch(check, &KernelTable::varlen_attention, args, context);
}

std::size_t workspace_size(const VarlenAttentionArgs& args, const Context& context) {
  return scratch_size(check_shapes(args), &KernelTable::varlen_attention, args, context);
}

}  // namespace latenta
