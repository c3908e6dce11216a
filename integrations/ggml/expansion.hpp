// Chooses the form of MLA for a pattern's three nodes, and passes the rows from each to the next.
//
// ggml may reuse the memory of a node's inputs as soon as that node has run. So the first product
// only copies q_nope to the first channels of its result, from where they reach attention. That
// leaves its final values in the first channels of its own result, which the last product copies.
#pragma once

#include <memory>

#include "mask.hpp"
#include "pattern.hpp"

namespace latenta_ggml {

/// Tells whether a product has enough tokens to be worth a search for the pattern.
bool may_expand(const ggml_tensor& node);

/// The three nodes of one pattern. Each function returns whether it has computed its node.
class Expansion {
 public:
  explicit Expansion(const Pattern& pattern) : pattern_(pattern) {}

  /// Chooses the form for all three nodes.
  bool absorb(Masks& masks, Team& team);
  /// ggml cannot take over at this point, so a failure ends the program.
  bool attend(Team& team);
  bool project(Team& team);

 private:
  Pattern pattern_;
  bool is_expanded_ = false;
  std::shared_ptr<const Visibility> visibility_;
};

}  // namespace latenta_ggml
