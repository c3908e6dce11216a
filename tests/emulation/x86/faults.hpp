// A fault that tests plant in the model of AMX.
#pragma once

namespace model {

/// While set, a product of tiles leaves out its first row of sums.
inline bool tiles_are_broken = false;

}  // namespace model
