// Index values can be checked before a launch only where the host can read them.
#pragma once

#include <optional>
#include <vector>

#include "core/kernel_table.hpp"
#include "latenta/context.hpp"
#include "ops/checks/check.hpp"

namespace latenta {

/// On the CPU, the index tensors themselves. On a GPU, copies of them, which cost a
/// synchronisation: so only under LATENTA_CHECK=1, and not while a graph is captured.
class HostIndices {
 public:
  HostIndices(const Check& check, const Context& context);

  [[nodiscard]] bool readable() const { return readable_; }

  /// Valid while this object lives.
  TensorView operator()(const TensorView& indices);

  std::optional<TensorView> operator()(const std::optional<TensorView>& indices) {
    return indices ? std::optional((*this)(*indices)) : std::nullopt;
  }

  /// `args`, with these members readable.
  template <typename Args, typename... Members>
  Args fetch(Args args, Members... members) {
    ((args.*members = (*this)(args.*members)), ...);
    return args;
  }

 private:
  Launch launch_;
  bool readable_;
  std::vector<std::vector<std::byte>> copies_;
};

}  // namespace latenta
