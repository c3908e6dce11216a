// Each operator's entry in the CUDA table.
#pragma once

#include "core/kernel_table.hpp"

namespace latenta::cuda {

extern const Kernel<WriteCacheArgs> kWriteCache;
extern const Kernel<ReadCacheArgs> kReadCache;
extern const Kernel<SlotsOfArgs> kSlotsOf;
extern const Kernel<MlaPreprocessArgs> kMlaPreprocess;
extern const Kernel<AttentionCall> kAttention;
extern const Kernel<DecodeStepCall> kDecodeStep;
extern const Kernel<MergeStatesArgs> kMergeStates;
extern const Kernel<BmmTransposeArgs> kBmmTranspose;
extern const Kernel<BmmTransposeFp8Args> kBmmTransposeFp8;
extern const Kernel<ProjectArgs> kProject;
extern const Kernel<MropeArgs> kMrope;
extern const Kernel<IndexScoresArgs> kIndexScores;
extern const Kernel<TopkIndicesArgs> kTopkIndices;
extern const Kernel<CountArgs> kCountIndices;
extern const Kernel<VisibleKeysArgs> kVisibleKeys;
extern const Kernel<ExpandGroupsArgs> kExpandGroups;
extern const Kernel<ScaleHeadsArgs> kScaleHeads;
extern const Kernel<IndexRowsArgs> kIndexRows;
extern const Kernel<MropeArgs> kNormRope;
extern const Kernel<TokenPlacesArgs> kTokenPlaces;
extern const Kernel<ListSlotsArgs> kListSlots;
extern const Kernel<PoolArgs> kPoolGroups;
extern const Kernel<RankBlocksArgs> kRankBlocks;
extern const Kernel<KeepBlocksArgs> kKeepBlocks;

/// This is write_cache for a cache of parts. It can round values to float16 before int8.
void write_parts(const WriteCacheArgs& args, const Launch& launch, bool through_float16);

}  // namespace latenta::cuda
