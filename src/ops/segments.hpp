// One softmax over several segments of keys. Each may have a format of its own, so each goes
// through the kernel that reads it, and their float32 states are merged with the sink. On the CPU,
// lists of slots in caches of one kind are a single launch.
#pragma once

#include "latenta/mla_decode.hpp"
#include "latenta/sparse_mla.hpp"
#include "ops/checks/check.hpp"

namespace latenta {

/// `Args` is MlaDecodeArgs or SparseMlaArgs, with its own shapes checked.
template <typename Args>
void attend_segments(const Check& check, const Args& args, const Context& context);

template <typename Args>
std::size_t segments_workspace_size(const Check& check, const Args& args, const Context& context);

}  // namespace latenta
