#include "cuda/backend.hpp"
#include "cuda/first_use.hpp"
#include "cuda/ops/kernels.hpp"
#include "latenta/cuda.hpp"

namespace latenta {

std::string cuda_architectures() { return LATENTA_CUDA_ARCHITECTURES; }

// No kernel is in the table without its check.
#define LATENTA_CHECKED(entry, kernel) checked<&(kernel), &KernelTable::entry>(#entry, kernel)

const KernelTable* cuda::kernels() {
  static const KernelTable kTable{
      .name = "cuda",
      .write_cache = LATENTA_CHECKED(write_cache, kWriteCache),
      .read_cache = LATENTA_CHECKED(read_cache, kReadCache),
      .slots_of = LATENTA_CHECKED(slots_of, kSlotsOf),
      .mla_preprocess = LATENTA_CHECKED(mla_preprocess, kMlaPreprocess),
      .attention = LATENTA_CHECKED(attention, kAttention),
      .merge_states = LATENTA_CHECKED(merge_states, kMergeStates),
      .bmm_transpose = LATENTA_CHECKED(bmm_transpose, kBmmTranspose),
      .bmm_transpose_fp8 = LATENTA_CHECKED(bmm_transpose_fp8, kBmmTransposeFp8),
      .project = LATENTA_CHECKED(project, kProject),
      .mrope = LATENTA_CHECKED(mrope, kMrope),
      .index_scores = LATENTA_CHECKED(index_scores, kIndexScores),
      .topk_indices = LATENTA_CHECKED(topk_indices, kTopkIndices),
      .count_indices = LATENTA_CHECKED(count_indices, kCountIndices),
      .visible_keys = LATENTA_CHECKED(visible_keys, kVisibleKeys),
      .expand_groups = LATENTA_CHECKED(expand_groups, kExpandGroups),
      .scale_heads = LATENTA_CHECKED(scale_heads, kScaleHeads),
      .index_rows = LATENTA_CHECKED(index_rows, kIndexRows),
      .norm_rope = LATENTA_CHECKED(norm_rope, kNormRope),
      .token_places = LATENTA_CHECKED(token_places, kTokenPlaces),
      .list_slots = LATENTA_CHECKED(list_slots, kListSlots),
      .pool_groups = LATENTA_CHECKED(pool_groups, kPoolGroups),
      .rank_blocks = LATENTA_CHECKED(rank_blocks, kRankBlocks),
      .keep_blocks = LATENTA_CHECKED(keep_blocks, kKeepBlocks),
      .decode_step = LATENTA_CHECKED(decode_step, kDecodeStep),
      .select_keys = nullptr,
      .add_norm = nullptr,
      .gate_rows = nullptr,
      .add_chosen = nullptr,
      .probes = nullptr,
  };
  return &kTable;
}

}  // namespace latenta
