#include "cuda/trial_memory.hpp"

#include <algorithm>

#include "cuda/gpu.hpp"

namespace latenta::cuda {
namespace {

constexpr Index kAlignment = 256;
constexpr Index kLeastBlock = Index{4} << 20;

}  // namespace

std::byte* TrialMemory::take(std::string_view op, Index bytes) {
  const Index size = round_up(bytes, kAlignment);
  auto block = std::ranges::find_if(free_, [&](auto rest) { return std::ssize(rest) >= size; });
  if (block == free_.end()) {
    const auto whole = static_cast<std::size_t>(std::max(size, kLeastBlock));
    blocks_.emplace_back(static_cast<std::byte*>(pin_memory(op, whole)), whole);
    block = free_.insert(free_.end(), blocks_.back());
  }
  std::byte* start = block->data();
  *block = block->subspan(size);
  return start;
}

void TrialMemory::reuse() { free_ = blocks_; }

}  // namespace latenta::cuda
