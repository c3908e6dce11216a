#pragma once

#include <cstdint>
#include <stdexcept>
#include <string>

namespace latenta {

/// Thrown for a bad argument, always before anything is written. The message names the operator,
/// the argument, what was expected and what came. kDevice is a failure of CUDA instead.
/// kWrongKernel says that a kernel disagreed with the portable ones at its first use; nothing has
/// been written then either.
class Error : public std::runtime_error {
 public:
  /// Python sees these as ValueError, TypeError and RuntimeError; after the last, it tries its next
  /// back end.
  enum class Kind : std::uint8_t { kValue, kType, kDevice, kWrongKernel };

  Error(Kind kind, const std::string& message) : std::runtime_error(message), kind_(kind) {}

  [[nodiscard]] Kind kind() const noexcept { return kind_; }

 private:
  Kind kind_;
};

}  // namespace latenta
