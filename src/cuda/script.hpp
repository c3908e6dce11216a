// Makes a small sample take the kernels of a real call.
//
// The host code of the real call first runs without launching, which records each decision that it
// takes from sizes and alignment. The sample's call then replays those decisions.
#pragma once

#include <cstdint>
#include <functional>
#include <vector>

namespace latenta::cuda {

enum class Decision : std::uint8_t { kAttentionTile, kGemmTile, kCublas, kOther };

/// In place of a tile's number.
inline constexpr int kGeneral = -1;

/// What the host code of one call decides and launches.
struct Script {
  struct Step {
    Decision decision;
    int value;
  };

  [[nodiscard]] bool uses_cublas() const;

  std::vector<Step> steps;
  std::vector<const void*> kernels;
};

/// Runs `call` without launching anything. It has a script for each of its stretches of tokens.
std::vector<Script> record(const std::function<void()>& call);

/// Runs `call` with the decisions of `script`, and returns the kernels that it launched.
std::vector<const void*> replay(const Script& script, const std::function<void()>& call);

// For the host code of kernels. Outside `record` and `replay` these change nothing.

/// Returns `value`, or in a replay what the real call decided here.
int decide(Decision decision, int value);
inline bool decide(bool value) { return decide(Decision::kOther, value ? 1 : 0) != 0; }

/// Comes before each pass of a loop over stretches of tokens. A sample has only one.
void begin_stretch();

/// Notes the kernel. False while recording.
bool should_launch(const void* kernel);

bool is_replaying();

}  // namespace latenta::cuda
