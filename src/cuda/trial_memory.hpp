// The memory in which a kernel is checked.
#pragma once

#include <cstddef>
#include <span>
#include <string_view>
#include <vector>

#include "core/index.hpp"

namespace latenta::cuda {

/// Pinned host memory, so that a check copies nothing and works on a GPU whose memory is full. It
/// is reused and never freed: freeing waits for the whole device, which would end a capture.
class TrialMemory {
 public:
  /// Aligned as cudaMalloc aligns.
  std::byte* take(std::string_view op, Index bytes);

  /// All that was taken may be taken again.
  void reuse();

 private:
  std::vector<std::span<std::byte>> blocks_;
  std::vector<std::span<std::byte>> free_;  ///< The unused end of each block
};

}  // namespace latenta::cuda
