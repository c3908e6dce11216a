// What all attention operators take besides their queries, keys and results.
#pragma once

#include <optional>

#include "core/index.hpp"

/// Each option's type and name. An operator has those that its public struct declares, which is
/// also where they are explained. This list takes them to the kernels, and into the `torch.ops`
/// schemas; new ones go last.
#define LATENTA_ATTENTION_OPTIONS(X)          \
  X(float, scale)                             \
  X(bool, causal)                             \
  X(bool, round_probabilities)                \
  X(bool, batch_invariant)                    \
  X(std::optional<TensorView>, max_logits)    \
  X(std::optional<TensorView>, visible)       \
  X(bool, integer_products)                   \
  X(std::optional<TensorView>, sink)          \
  X(std::optional<Index>, window)             \
  X(std::optional<TensorView>, first_visible) \
  X(std::optional<TensorView>, hide)          \
  X(std::optional<TensorView>, q_scale)

namespace latenta {

/// One that an operator lacks is false or absent.
struct AttentionOptions {
#define LATENTA_DECLARE(Type, name) Type name{};
  LATENTA_ATTENTION_OPTIONS(LATENTA_DECLARE)
#undef LATENTA_DECLARE
};

/// Copies the options that both structs have.
template <typename From, typename To>
void copy_options(const From& from, To& to) {
#define LATENTA_COPY(Type, name) \
  if constexpr (requires { to.name = from.name; }) to.name = from.name;
  LATENTA_ATTENTION_OPTIONS(LATENTA_COPY)
#undef LATENTA_COPY
}

template <typename Args>
AttentionOptions options_of(const Args& args) {
  AttentionOptions options;
  copy_options(args, options);
  return options;
}

}  // namespace latenta
