#include "cpu/attention/cache_keys.hpp"
#include "cpu/ops/kernels.hpp"

namespace latenta::cpu::LATENTA_ISA {
namespace {

Attention attention_of(const MlaDecodeArgs& args) {
  Attention attention = latent_attention(args, args.seq_lens.shape[0]);
  attention.cu_seqlens_q = args.cu_seqlens_q;
  return attention;
}

void run(const MlaDecodeArgs& args, const Launch& launch) {
  attend(attention_of(args), PagedKeys(args.cache, args.block_table, args.seq_lens), launch);
}

std::size_t scratch_size(const MlaDecodeArgs& args, const Launch& launch) {
  return attention_workspace_size(attention_of(args),
                                  PagedKeys(args.cache, args.block_table, args.seq_lens),
                                  args.block_table.shape[1] * args.cache.latent.shape[1], launch);
}

}  // namespace

constinit const Kernel<MlaDecodeArgs> kMlaDecode{run, scratch_size};

}  // namespace latenta::cpu::LATENTA_ISA
