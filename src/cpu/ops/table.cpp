#include "cpu/ops/kernels.hpp"

namespace latenta::cpu::LATENTA_ISA {

constinit const KernelTable kTable{
    .name = LATENTA_ISA_NAME,
    .write_cache = &kWriteCache,
    .read_cache = &kReadCache,
    .slots_of = &kSlotsOf,
    .mla_preprocess = &kMlaPreprocess,
    .attention = &kAttention,
    .merge_states = &kMergeStates,
    .bmm_transpose = &kBmmTranspose,
    .bmm_transpose_fp8 = &kBmmTransposeFp8,
    .project = &kProject,
    .mrope = &kMrope,
    .index_scores = &kIndexScores,
    .topk_indices = &kTopkIndices,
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
    .decode_step = nullptr,
    .select_keys = &kSelectKeys,
    .add_norm = &kAddNorm,
    .gate_rows = &kGateRows,
    .add_chosen = &kAddChosen,
    .probes = &kProbes,
};

}  // namespace latenta::cpu::LATENTA_ISA
