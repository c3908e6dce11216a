#include <algorithm>

#include "cuda/backend.hpp"
#include "cuda/blocks/attention_mma.cuh"
#include "cuda/kernels/kernels.hpp"

namespace latenta::cuda {
namespace {

/// All heads share one key, whose latent part is also the value.
AttentionCall call_of(const MlaDecodeArgs& args) {
  const TensorView latent = args.cache.latent.split(2, 1);
  KeyPlaces places;
  places.block_table = Strided(args.block_table);
  places.k_lens = Strided(args.seq_lens);
  places.pages = static_cast<int>(latent.shape[0]);
  places.page_size = static_cast<int>(latent.shape[1]);
  places.room = static_cast<int>(std::min(args.block_table.shape[1] * latent.shape[1], kMaxCount));
  return {.q = {args.q_latent, args.q_rope},
          .k = {latent, args.cache.rope.split(2, 1)},
          .v = latent,
          .k_scale = args.cache.scale,
          .cu_seqlens_q = args.cu_seqlens_q,
          .places = places,
          .sequences = args.seq_lens.shape[0],
          .scale = args.scale,
          .causal = args.causal,
          .round_probabilities = args.round_probabilities,
          .batch_invariant = args.batch_invariant,
          .out = args.out,
          .lse = args.lse};
}

void run(const MlaDecodeArgs& args, const Launch& launch) {
  attend(call_of(args), launch, run_tile<true>);
}

std::size_t scratch_size(const MlaDecodeArgs& args, const Launch& launch) {
  return attention_workspace_size(call_of(args), launch);
}

}  // namespace

constinit const Kernel<MlaDecodeArgs> kMlaDecode{run, scratch_size};

}  // namespace latenta::cuda
