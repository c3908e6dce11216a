#pragma once

#include "core/kernel_table.hpp"

namespace latenta::cpu::LATENTA_ISA {

extern const Kernel<WriteCacheArgs> kWriteCache;
extern const Kernel<ReadCacheArgs> kReadCache;
extern const Kernel<SlotsOfArgs> kSlotsOf;
extern const Kernel<MlaPreprocessArgs> kMlaPreprocess;
extern const Kernel<AttentionCall> kAttention;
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
extern const Kernel<SelectKeysArgs> kSelectKeys;
extern const Kernel<AddNormArgs> kAddNorm;
extern const Kernel<GateRowsArgs> kGateRows;
extern const Kernel<AddChosenArgs> kAddChosen;
extern const Probes kProbes;
extern const KernelTable kTable;

}  // namespace latenta::cpu::LATENTA_ISA
