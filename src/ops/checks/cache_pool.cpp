#include "ops/checks/cache_pool.hpp"

#include <algorithm>

#include "core/overlap.hpp"

namespace latenta {
namespace {

constexpr std::array kTableOf{CachePool::kWindow, CachePool::kEntries, CachePool::kEntries,
                              CachePool::kStates, CachePool::kStates};

Index block_bytes(const TensorView& cache) { return cache.strides[0] * size_of(cache.dtype); }

/// Whether page 0 of `first` shares memory with a later page of `second`.
bool reaches_on(TensorView first, TensorView second) {
  first.shape[0] = 1;
  second.shape[0] -= 1;
  second.data = static_cast<char*>(second.data) + block_bytes(second);
  return overlap(first, second);
}

bool lie_in_one_pool(const TensorView& a, const TensorView& b) {
  return a.rank == 3 && b.rank == 3 && a.shape[0] > 1 && a.shape[0] == b.shape[0] &&
         block_bytes(a) == block_bytes(b) && !reaches_on(a, b) && !reaches_on(b, a);
}

}  // namespace

CachePool::CachePool(const Check& check, const std::array<Named, 5>& caches,
                     std::string_view entry_table)
    : check_(check), caches_(caches), names_{"window_table", entry_table, "state_table"} {
  for (std::size_t i = 0; i < caches_.size(); ++i) {
    const TensorView* own = caches_[i].view;
    if (own == nullptr || own->device == Device::kOther) continue;
    for (std::size_t j = 0; j < i; ++j) {
      const TensorView* other = caches_[j].view;
      if (other == nullptr || !overlap(*own, *other)) continue;
      if (kTableOf[i] == kTableOf[j] || !lie_in_one_pool(*own, *other)) {
        check.disjoint(caches_[i], caches_[j]);
      }
      is_pool_ = shares_[kTableOf[i]][kTableOf[j]] = true;
    }
  }
}

void CachePool::check_results(std::initializer_list<Named> results,
                              std::initializer_list<Named> inputs) const {
  for (const Named& cache : caches_) {
    check_.results({cache}, inputs);
    for (const Named& result : results) check_.disjoint(result, cache);
  }
  check_.results(results, inputs);
}

void CachePool::check_pages() {
  for (const Table own : {kEntries, kStates}) {
    for (const Table other : {kWindow, kEntries}) {
      if (!shares_[own][other]) continue;
      // Entries have the most pages, so theirs are never the sorted ones.
      auto& few = pages_[other == kWindow ? other : own];
      std::ranges::sort(few);
      for (const Index page : pages_[other == kWindow ? own : other]) {
        check_.that(!std::ranges::binary_search(few, page), names_[own], " and ", names_[other],
                    " must not both use page ", page, ", as their caches share memory");
      }
    }
  }
}

}  // namespace latenta
