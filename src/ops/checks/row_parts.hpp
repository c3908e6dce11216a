#pragma once

#include "ops/checks/check.hpp"

namespace latenta {

/// As Check::cache, for an operator that also takes rows made of parts.
[[nodiscard]] CacheShape check_any_cache(const Check& check, const LatentCache& cache);

}  // namespace latenta
