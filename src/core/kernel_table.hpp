// What a back end provides. Kernels get arguments that src/ops has checked.
#pragma once

#include <cstddef>
#include <string_view>

#include "core/attention_call.hpp"
#include "core/compressed_kernels.hpp"
#include "core/layer_kernels.hpp"
#include "core/mlp_kernels.hpp"
#include "latenta/bmm_transpose.hpp"
#include "latenta/cache.hpp"
#include "latenta/index_scores.hpp"
#include "latenta/merge_states.hpp"
#include "latenta/mla_preprocess.hpp"
#include "latenta/mrope.hpp"
#include "latenta/project.hpp"
#include "latenta/topk_indices.hpp"

namespace latenta {

struct Launch {
  std::string_view op;
  const Context* context;
  int threads;           ///< On the CPU
  int device_index;      ///< On a GPU
  std::byte* workspace;  ///< Null while its size is asked for
  /// The size asked for serves this call alone, whose lengths are checked. A CPU may read them.
  bool sized_for_contents = false;
};

template <typename Args>
struct Kernel {
  void (*run)(const Args&, const Launch&) = nullptr;
  /// Null in a kernel that needs no workspace.
  std::size_t (*workspace_size)(const Args&, const Launch&) = nullptr;
};

/// Three calls that run in turn. `values` projects each head of the result of `attention`.
struct DecodeStepCall {
  MlaPreprocessArgs preprocess;
  AttentionCall attention;
  ProjectArgs values;
};

/// Loops that measure the machine's limits with the instructions that the kernels use.
struct Probes {
  /// Runs `rounds` of multiply-adds for inputs of `dtype`, on one thread; returns the flops done.
  double (*multiply_add)(DType dtype, std::int64_t rounds);
  /// Reads `bytes` on one thread, as one or four streams.
  void (*read)(const std::byte* data, std::int64_t bytes, int streams, int level);
};

struct KernelTable {
  const char* name;
  const Kernel<WriteCacheArgs>* write_cache;
  const Kernel<ReadCacheArgs>* read_cache;
  const Kernel<SlotsOfArgs>* slots_of;
  const Kernel<MlaPreprocessArgs>* mla_preprocess;
  const Kernel<AttentionCall>* attention;
  const Kernel<MergeStatesArgs>* merge_states;
  const Kernel<BmmTransposeArgs>* bmm_transpose;
  const Kernel<BmmTransposeFp8Args>* bmm_transpose_fp8;
  const Kernel<ProjectArgs>* project;
  const Kernel<MropeArgs>* mrope;
  const Kernel<IndexScoresArgs>* index_scores;
  const Kernel<TopkIndicesArgs>* topk_indices;
  const Kernel<CountArgs>* count_indices;
  const Kernel<VisibleKeysArgs>* visible_keys;
  const Kernel<ExpandGroupsArgs>* expand_groups;
  const Kernel<ScaleHeadsArgs>* scale_heads;
  const Kernel<IndexRowsArgs>* index_rows;
  const Kernel<MropeArgs>* norm_rope;  ///< mrope with more than a plain rotation
  const Kernel<TokenPlacesArgs>* token_places;
  const Kernel<ListSlotsArgs>* list_slots;
  const Kernel<PoolArgs>* pool_groups;
  const Kernel<RankBlocksArgs>* rank_blocks;
  const Kernel<KeepBlocksArgs>* keep_blocks;
  const Kernel<DecodeStepCall>* decode_step;  ///< Only a GPU has this.
  // Only the CPU has these.
  const Kernel<SelectKeysArgs>* select_keys;
  const Kernel<AddNormArgs>* add_norm;
  const Kernel<GateRowsArgs>* gate_rows;
  const Kernel<AddChosenArgs>* add_chosen;
  const Probes* probes;
};

/// A variable's value; empty if it is not set.
std::string_view environment(const char* name);

/// For errors: the devices that this build has kernels for.
std::string_view devices_built();

/// The CPU kernels in use. Throws Error if the environment asks for some that cannot run.
const KernelTable& active_kernels();

/// The kernels for tensors on `device`. Throws Error also if the environment forces another one.
const KernelTable& kernels_for(std::string_view op, Device device);

}  // namespace latenta
