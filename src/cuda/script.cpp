#include "cuda/script.hpp"

#include <algorithm>

#include "core/scoped_value.hpp"
#include "latenta/error.hpp"

namespace latenta::cuda {
namespace {

struct Replay {
  const Script& script;
  std::size_t next = 0;
  std::vector<const void*> launched{};
};

thread_local std::vector<Script>* recording = nullptr;
thread_local Replay* replaying = nullptr;

}  // namespace

bool Script::uses_cublas() const {
  return std::ranges::any_of(steps, [](const Step& step) {
    return step.decision == Decision::kCublas && step.value != 0;
  });
}

std::vector<Script> record(const std::function<void()>& call) {
  std::vector<Script> scripts(1);
  const ScopedValue scope(recording, &scripts);
  call();
  return scripts;
}

std::vector<const void*> replay(const Script& script, const std::function<void()>& call) {
  Replay state{script};
  const ScopedValue scope(replaying, &state);
  call();
  return state.launched;
}

int decide(Decision decision, int value) {
  if (recording != nullptr) recording->back().steps.push_back({decision, value});
  if (replaying == nullptr) return value;
  // Asking for the size of the workspace goes through the same decisions as the launch after it.
  const std::vector<Script::Step>& steps = replaying->script.steps;
  if (replaying->next == steps.size()) replaying->next = 0;
  if (steps.empty() || steps[replaying->next].decision != decision)
    throw Error(Error::Kind::kDevice, "its sample took another path than the call");
  return steps[replaying->next++].value;
}

void begin_stretch() {
  if (replaying != nullptr) replaying->next = 0;
  if (recording != nullptr && !recording->back().steps.empty()) recording->emplace_back();
}

bool should_launch(const void* kernel) {
  if (replaying != nullptr) replaying->launched.push_back(kernel);
  if (recording != nullptr) recording->back().kernels.push_back(kernel);
  return recording == nullptr;
}

bool is_replaying() { return replaying != nullptr; }

}  // namespace latenta::cuda
