#include "cuda/backend.hpp"
#include "cuda/kernels/kernels.hpp"
#include "latenta/cuda.hpp"

namespace latenta {

std::string cuda_architectures() { return LATENTA_CUDA_ARCHITECTURES; }

const KernelTable* cuda::kernels() {
  static constinit const KernelTable kTable{
      .name = "cuda",
      .write_cache = &kWriteCache,
      .read_cache = &kReadCache,
      .slots_of = &kSlotsOf,
      .mla_preprocess = &kMlaPreprocess,
      .mla_decode = &kMlaDecode,
      .varlen_attention = &kVarlenAttention,
      .paged_attention = &kPagedAttention,
      .merge_states = &kMergeStates,
      .bmm_transpose = &kBmmTranspose,
      .bmm_transpose_fp8 = &kBmmTransposeFp8,
      .project = &kProject,
      .mrope = &kMrope,
      .index_scores = &kIndexScores,
      .topk_indices = &kTopkIndices,
      .sparse_mla = &kSparseMla,
      .count_indices = &kCountIndices,
      .visible_keys = &kVisibleKeys,
      .expand_groups = &kExpandGroups,
      .scale_heads = &kScaleHeads,
      .index_rows = &kIndexRows,
      .norm_rope = &kNormRope,
      .token_places = &kTokenPlaces,
      .list_slots = &kListSlots,
      .pool_groups = &kPoolGroups,
      .rank_blocks = &kRankBlocks,
      .keep_blocks = &kKeepBlocks,
      .select_keys = nullptr,
      .probes = nullptr,
  };
  return &kTable;
}

}  // namespace latenta
