#pragma once

#include "latenta/attention.hpp"

namespace latenta {

/// What the attention kernel gets. It has one segment, unless `is_one_list` holds for it.
struct AttentionCall : AttentionArgs {
  /// `max_logits` holds the result for earlier segments, which the kernel may only raise.
  bool raises_max_logits = false;
};

}  // namespace latenta
