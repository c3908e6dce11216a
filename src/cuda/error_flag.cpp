#include <cuda_runtime.h>

#include <atomic>

#include "core/message.hpp"
#include "cuda/bad_index.hpp"
#include "cuda/gpu.hpp"
#include "latenta/cuda.hpp"
#include "latenta/error.hpp"

namespace latenta {
namespace {

std::string_view describe(cuda::BadIndex bad) {
  using enum cuda::BadIndex;
  switch (bad) {
    case kNone:
      break;
    case kWriteCacheSlot:
      return "write_cache: slots had a slot past the cache's end, so a token was not written";
    case kReadCacheSlot:
      return "read_cache: slots had a slot past the cache's end, so a row is NaN";
    case kSlotsOfOffsets:
      return "slots_of: cu_seqlens did not rise from 0 to the number of positions, so slots are "
             "wrong";
    case kSlotsOfPosition:
      return "slots_of: positions had a position past block_table's pages, so its slot is -1";
    case kSlotsOfPage:
      return "slots_of: block_table had no page for a position, so its slot is -1";
    case kPreprocessSlot:
      return "mla_preprocess: slots had a slot past the cache's end, so a token was not cached";
    case kPreprocessPosition:
      return "mla_preprocess: positions had no row of cos_sin for a token, so its rope channels "
             "are NaN";
    case kDecodeOffsets:
      return "mla_decode: cu_seqlens_q did not rise from 0 to the number of queries, so all rows "
             "are NaN";
    case kDecodeLength:
      return "mla_decode: seq_lens had a length that block_table cannot hold, so its rows are NaN";
    case kDecodePage:
      return "mla_decode: block_table had a page outside the cache, so rows that read it are NaN";
    case kVarlenQueryOffsets:
      return "varlen_attention: cu_seqlens_q did not rise from 0 to the number of queries, so all "
             "rows are NaN";
    case kVarlenKeyOffsets:
      return "varlen_attention: cu_seqlens_k did not rise from 0 to the number of keys, so all "
             "rows are NaN";
    case kVarlenLength:
      return "varlen_attention: k_lens or k_starts reached outside k, so a sequence's rows are NaN";
    case kPagedOffsets:
      return "paged_attention: cu_seqlens_q did not rise from 0 to the number of queries, so all "
             "rows are NaN";
    case kPagedLength:
      return "paged_attention: seq_lens had a length that block_table cannot hold, so its rows "
             "are NaN";
    case kPagedPage:
      return "paged_attention: block_table had a page outside the cache, so rows that read it are "
             "NaN";
    case kHide:
      return "attention: bias or hide did not cover a sequence's queries and keys, so its rows are "
             "NaN";
    case kMropePosition:
      return "mrope: positions had no row of cos_sin for a token, so its rotated channels are NaN";
    case kIndexOffsets:
      return "index_scores: cu_seqlens_q did not rise from 0 to the number of queries, so scores "
             "are wrong";
    case kIndexLength:
      return "index_scores: seq_lens had a length that block_table or out cannot hold, so its rows "
             "are NaN";
    case kIndexPage:
      return "index_scores: block_table had a page outside key_cache, so its scores are NaN";
    case kTopkLength:
      return "topk_indices: lengths had a length outside scores, so its row is -1";
    case kSparseCount:
      return "sparse_mla: counts had a count outside indices, so its rows are NaN";
    case kSparseSlot:
      return "sparse_mla: indices had a slot past the cache's end, so its rows are NaN";
    case kMropeSlot:
      return "mrope: slots had a slot past the cache's end, so a token was not written";
    case kCompressedLength:
      return "compress: seq_lens or cu_seqlens_q did not fit the tokens or a table, so a "
             "sequence's rows are NaN";
    case kCompressedState:
      return "compress: state_table had a page outside state, so an entry is NaN";
  }
  return "ErrorFlag: something else overwrote it";
}

}  // namespace

ErrorFlag::ErrorFlag(int device_index) {
  const cuda::OnDevice on_device("ErrorFlag", device_index);
  word_ = static_cast<std::int32_t*>(cuda::pin_memory("ErrorFlag", sizeof *word_));
  *word_ = 0;
}

ErrorFlag::~ErrorFlag() { cudaFreeHost(word_); }

void ErrorFlag::check() {
  const std::int32_t code = std::atomic_ref(*word_).exchange(0);
  if (code == 0) return;
  throw Error(Error::Kind::kValue, message(describe(static_cast<cuda::BadIndex>(code)),
                                           "; LATENTA_CHECK=1 raises at the call, with the value"));
}

}  // namespace latenta
