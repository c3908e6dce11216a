// varlen_attention and paged_attention, which run the same kernels on other rows.
#include "cuda/attention/attention_mma.cuh"
#include "cuda/ops/kernels.hpp"

namespace latenta::cuda {
namespace {

AttentionCall call_of(const VarlenAttentionArgs& args) {
  // Packed keys are one outer entry, which all sequences share.
  const auto by_row = [&](const TensorView& keys) {
    return args.k_lens ? keys.transpose(1, 2) : keys.split(0, 1);
  };
  const TensorView k = by_row(args.k);
  KeyPlaces places;
  places.cu_seqlens_k = Strided(args.cu_seqlens_k);
  places.k_lens = Strided(args.k_lens);
  places.k_starts = Strided(args.k_starts);
  places.room = static_cast<int>(k.shape[1]);
  return {.q = {args.q, args.q_rope ? *args.q_rope : args.q.narrow(2, 0, 0)},
          .k = {k, args.k_rope ? by_row(*args.k_rope) : k.narrow(3, 0, 0)},
          .v = by_row(args.v),
          .cu_seqlens_q = args.cu_seqlens_q,
          .places = places,
          .sequences = args.cu_seqlens_q.shape[0] - 1,
          .options = options_of(args),
          .out = args.out,
          .lse = args.lse};
}

AttentionCall call_of(const PagedAttentionArgs& args) {
  const TensorView k = row_starts(args.k_cache, args.nz);
  KeyPlaces places(args.block_table, k, false);
  places.k_lens = Strided(args.seq_lens);
  places.bad_offsets = BadIndex::kPagedOffsets;
  places.bad_length = BadIndex::kPagedLength;
  places.bad_entry = BadIndex::kPagedPage;
  return {.q = {args.q, args.q_rope ? *args.q_rope : args.q.narrow(2, 0, 0)},
          .k = {k, args.rope_cache ? row_starts(*args.rope_cache, args.nz) : k.narrow(3, 0, 0)},
          .v = row_starts(args.v_cache, args.nz),
          .cu_seqlens_q = args.cu_seqlens_q,
          .places = places,
          .sequences = args.seq_lens.shape[0],
          .options = options_of(args),
          .out = args.out,
          .lse = args.lse,
          .gap = strip_gap(k, args.nz)};
}

template <typename Args>
void run(const Args& args, const Launch& launch) {
  attend(call_of(args), launch, run_tile<false>);
}

template <typename Args>
std::size_t scratch_size(const Args& args, const Launch& launch) {
  return attention_workspace_size(call_of(args), launch);
}

}  // namespace

constinit const Kernel<VarlenAttentionArgs> kVarlenAttention{run, scratch_size};
constinit const Kernel<PagedAttentionArgs> kPagedAttention{run, scratch_size};

}  // namespace latenta::cuda
