// Which sequence a token of a packed batch belongs to.
#pragma once

#include "cuda/load/values.cuh"

namespace latenta::cuda {

struct Sequences {
  /// Negative if bad offsets leave the token in none.
  [[nodiscard]] LATENTA_DEVICE Index of(Index token) const {
    if (!offsets.present) return token;
    Range range{0, count};
    while (range.end - range.begin > 1) {
      const Index middle = (range.begin + range.end) / 2;
      (offsets.index(middle) <= token ? range.begin : range.end) = middle;
    }
    return offsets.index(range.begin) <= token && token < offsets.index(range.end) ? range.begin
                                                                                   : -1;
  }

  /// Whether offset i, of count + 1, breaks the rule that they rise from 0 to `tokens`.
  [[nodiscard]] LATENTA_DEVICE bool is_bad(Index i) const {
    if (!offsets.present || i > count) return false;
    const Index offset = offsets.index(i);
    const bool rises = i == 0 ? offset == 0 : offset >= offsets.index(i - 1);
    return !rises || (i == count && offset != tokens);
  }

  Strided offsets;  ///< Without them, each sequence has one token.
  Index count;
  Index tokens;
};

}  // namespace latenta::cuda
