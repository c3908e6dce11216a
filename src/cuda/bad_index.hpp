// What a kernel writes to an ErrorFlag.
#pragma once

#include <cstdint>

namespace latenta::cuda {

enum class BadIndex : std::uint8_t {
  kNone,
  kWriteCacheSlot,
  kReadCacheSlot,
  kSlotsOfOffsets,
  kSlotsOfPosition,
  kSlotsOfPage,
  kPreprocessSlot,
  kPreprocessPosition,
  kDecodeOffsets,
  kDecodeLength,
  kDecodePage,
  kVarlenQueryOffsets,
  kVarlenKeyOffsets,
  kVarlenLength,
  kMropePosition,
  kIndexOffsets,
  kIndexLength,
  kIndexPage,
  kTopkLength,
  kSparseCount,
  kSparseSlot,
  kMropeSlot,
  kCompressedLength,
  kCompressedState,
  kPagedOffsets,
  kPagedLength,
  kPagedPage,
  kHide,
};

}  // namespace latenta::cuda
