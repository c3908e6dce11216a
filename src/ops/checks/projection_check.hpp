// The rules of a Projection, for the operators that take one.
#pragma once

#include <array>

#include "latenta/project.hpp"
#include "ops/checks/check.hpp"

namespace latenta {

/// Spells out the names of a projection's tensors, so that no call builds a string.
#define LATENTA_PROJECTION_NAMES(name) \
  {name, name ".bias", name ".scale", name ".input_scale", name ".input_offset", name ".int_bias"}

/// Checks a matrix of values. It has the dtype of `activations`, or any if those are float32.
void check_weight(const Check& check, Named weight, Shape shape, Named activations);

/// What `pack_weight` writes, as a matrix.
void check_packed(const Check& check, Named weight);

/// Passes a weight of any other rank than `rank` + 1. See cpu/matmul/weight_strips.hpp.
void check_strips(const Check& check, Named weight, int rank);

/// A projection, which may be absent, with the names that errors give its tensors.
class NamedProjection {
 public:
  NamedProjection(const std::array<std::string_view, 6>& names, const Projection* projection);

  /// Returns the number of outputs. `like` stands for the activations; see `check_weight`.
  Index check(const Check& check, Dim outputs, Dim inputs, Named like) const;

  /// For a weight that is cut up by heads, which may take `whole_panels` of it.
  void check_weight_only(const Check& check, bool whole_panels = false) const;

  void check_unwritten(const Check& check, std::initializer_list<Named> results) const;

 private:
  Named weight_, bias_, scale_, input_scale_, input_offset_, int_bias_;
  bool packed_;
  bool weight_only_;
};

}  // namespace latenta
