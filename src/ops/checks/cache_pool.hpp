// An engine may lay a compressed layer's caches over one pool of blocks, page p of each in block p,
// and lend each block to one table at a time. Such caches share memory, but no used page.
#pragma once

#include <array>
#include <vector>

#include "ops/checks/check.hpp"

namespace latenta {

class CachePool {
 public:
  enum Table : unsigned char { kWindow, kEntries, kStates, kTables };

  /// Checks that the caches share memory in no other way. The first is a window, the next two go
  /// by the table `entry_table`, and the last two are states; any may be absent.
  CachePool(const Check& check, const std::array<Named, 5>& caches, std::string_view entry_table);

  /// As `Check::results`, with the caches among the results.
  void check_results(std::initializer_list<Named> results,
                     std::initializer_list<Named> inputs) const;

  /// Where to list the pages that a step uses of a table; null if nothing depends on them.
  [[nodiscard]] std::vector<Index>* pages_of(Table table) {
    return is_pool_ ? &pages_[table] : nullptr;
  }

  /// That no listed page is in two tables whose caches share memory.
  void check_pages();

 private:
  const Check& check_;
  std::array<Named, 5> caches_;
  std::array<std::string_view, kTables> names_;
  bool is_pool_ = false;
  std::array<std::array<bool, kTables>, kTables> shares_{};
  std::array<std::vector<Index>, kTables> pages_;
};

}  // namespace latenta
