// For each entry of the kernel table, a small call of the same form as a real one.
//
// These functions read no tensor's contents. Whatever else they take from `real` passes through the
// sample, which records it, so two calls with the same recorded form have the same sample.
#pragma once

#include "core/kernel_table.hpp"
#include "samples/sample.hpp"

namespace latenta {

/// AttentionCall only points to its segment.
struct SampledAttention : AttentionCall {
  std::vector<Segment> all_segments;
};
SampledAttention sample_of(const AttentionCall& real, Sample& s);
IndexScoresArgs sample_of(const IndexScoresArgs& real, Sample& s);

BmmTransposeArgs sample_of(const BmmTransposeArgs& real, Sample& s);
BmmTransposeFp8Args sample_of(const BmmTransposeFp8Args& real, Sample& s);
ProjectArgs sample_of(const ProjectArgs& real, Sample& s);
MlaPreprocessArgs sample_of(const MlaPreprocessArgs& real, Sample& s);

/// Its preprocessing has inputs and results of its own.
struct SampledDecodeStep : DecodeStepCall {
  std::vector<Segment> all_segments;
};
SampledDecodeStep sample_of(const DecodeStepCall& real, Sample& s);

WriteCacheArgs sample_of(const WriteCacheArgs& real, Sample& s);
ReadCacheArgs sample_of(const ReadCacheArgs& real, Sample& s);
SlotsOfArgs sample_of(const SlotsOfArgs& real, Sample& s);
MropeArgs sample_of(const MropeArgs& real, Sample& s);
TopkIndicesArgs sample_of(const TopkIndicesArgs& real, Sample& s);

/// MergeStatesArgs only points to its lists.
struct SampledStates : MergeStatesArgs {
  std::vector<TensorView> all_outs;
  std::vector<TensorView> all_lses;
};
SampledStates sample_of(const MergeStatesArgs& real, Sample& s);

CountArgs sample_of(const CountArgs& real, Sample& s);
VisibleKeysArgs sample_of(const VisibleKeysArgs& real, Sample& s);
ExpandGroupsArgs sample_of(const ExpandGroupsArgs& real, Sample& s);
ScaleHeadsArgs sample_of(const ScaleHeadsArgs& real, Sample& s);
IndexRowsArgs sample_of(const IndexRowsArgs& real, Sample& s);
TokenPlacesArgs sample_of(const TokenPlacesArgs& real, Sample& s);
ListSlotsArgs sample_of(const ListSlotsArgs& real, Sample& s);
PoolArgs sample_of(const PoolArgs& real, Sample& s);
RankBlocksArgs sample_of(const RankBlocksArgs& real, Sample& s);
KeepBlocksArgs sample_of(const KeepBlocksArgs& real, Sample& s);
AddNormArgs sample_of(const AddNormArgs& real, Sample& s);
GateRowsArgs sample_of(const GateRowsArgs& real, Sample& s);
AddChosenArgs sample_of(const AddChosenArgs& real, Sample& s);

// What several of them use.

inline constexpr Index kSamplePage = 16;

struct SampledCache {
  LatentCache cache;
  Index latent_dim;
  Index rope_dim;
};

/// A cache of `real`'s form. One of parts keeps its own widths. If `written`, it starts out empty,
/// and is compared.
SampledCache sample_cache(const LatentCache& real, Sample& s, Index pages, Index latent_dim,
                          Index rope_dim, bool written);

/// [tokens]: distinct slots of two pages, of which the second is -1. Takes at most 32 tokens.
TensorView sample_slots(DType dtype, Sample& s, Index tokens);

}  // namespace latenta
