// mla_decode and sparse_mla, which run the same kernels on other rows of the cache.
#include "cuda/attention/attention_mma.cuh"
#include "cuda/ops/kernels.hpp"
#include "format/cache.hpp"

namespace latenta::cuda {
namespace {

/// All heads share one key, whose latent is also the value. A row of `table` is a sequence.
template <typename Args>
AttentionCall latent_call(const Args& args, const TensorView& table, bool sparse) {
  const Cache cache(args.cache);
  const bool of_parts = cache.reader == Reader::kParts;
  const TensorView latent = (of_parts ? args.cache.latent : cache.latent_rows()).split(2, 1);
  KeyPlaces places(table, latent, sparse);
  places.bad_offsets = BadIndex::kDecodeOffsets;
  places.bad_length = sparse ? BadIndex::kSparseCount : BadIndex::kDecodeLength;
  places.bad_entry = sparse ? BadIndex::kSparseSlot : BadIndex::kDecodePage;
  return {.q = {args.q_latent, args.q_rope},
          .k = {latent, of_parts ? latent : cache.rope_rows().split(2, 1)},
          .v = latent,
          .k_scale = cache.scale_rows(),
          .cu_seqlens_q = std::nullopt,
          .places = places,
          .sequences = table.shape[0],
          .options = options_of(args),
          .out = args.out,
          .lse = args.lse,
          .of_parts = of_parts ? &args.cache : nullptr,
          .gap = of_parts ? 0 : cache.gap(),
          .latent = true};
}

AttentionCall call_of(const MlaDecodeArgs& args) {
  AttentionCall call = latent_call(args, args.block_table, false);
  call.places.k_lens = Strided(args.seq_lens);
  call.cu_seqlens_q = args.cu_seqlens_q;
  return call;
}

AttentionCall call_of(const SparseMlaArgs& args) {
  AttentionCall call = latent_call(args, args.indices, true);
  call.places.k_lens = Strided(args.counts);
  return call;
}

template <typename Args>
void run(const Args& args, const Launch& launch) {
  attend(call_of(args), launch, run_tile<true>);
}

template <typename Args>
std::size_t scratch_size(const Args& args, const Launch& launch) {
  return attention_workspace_size(call_of(args), launch);
}

}  // namespace

constinit const Kernel<MlaDecodeArgs> kMlaDecode{run, scratch_size};
constinit const Kernel<SparseMlaArgs> kSparseMla{run, scratch_size};

}  // namespace latenta::cuda
