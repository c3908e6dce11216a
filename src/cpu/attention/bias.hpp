// A bias is added to the scores. A mask that comes as a bias is mostly tiles of zeros, which need
// no addition, and tiles of -inf, which need no work at all.
#pragma once

#include "cpu/attention/block.hpp"
#include "cpu/attention/online_softmax.hpp"

namespace latenta::cpu::LATENTA_ISA {

/// Ends `band.keys` at the last key whose bias is not -inf in every row, and sets `band.has_bias`.
void scan_bias(const Block& block, Band& band);

/// Scales the scores, which leaves `scale` at 1, and adds the bias, unless that is all zeros.
void add_bias(const Block& block, const Band& band, Index first_key, Scores& scores);

}  // namespace latenta::cpu::LATENTA_ISA
