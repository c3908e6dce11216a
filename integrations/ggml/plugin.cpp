// The entry points that ggml looks for in the library that GGML_BACKEND_PATH names.
#include <ggml-backend-impl.h>

#include <algorithm>
#include <array>
#include <stdexcept>
#include <string>
#include <string_view>

#include "hook.hpp"
#include "report.hpp"
#include "rows.hpp"

namespace latenta_ggml {
namespace {

/// Git abbreviates a commit to different lengths in different clones. ggml adds "-dirty" also if
/// only a file's time has changed.
bool is_own_commit(std::string_view commit) {
  constexpr std::string_view kOwn = LATENTA_GGML_COMMIT;
  commit = commit.substr(0, commit.find("-dirty"));
  return !commit.empty() && (commit.starts_with(kOwn) || kOwn.starts_with(commit));
}

/// Finds the edits of a checkout that would change what a tensor means.
bool has_own_numbering() {
  constexpr std::array<std::pair<ggml_op, std::string_view>, 3> kNames{{
      {GGML_OP_TOP_K, "TOP_K"},
      {GGML_OP_FLASH_ATTN_EXT, "FLASH_ATTN_EXT"},
      {GGML_OP_LIGHTNING_INDEXER, "LIGHTNING_INDEXER"},
  }};
  const std::size_t overhead = ggml_tensor_overhead();
  return overhead > sizeof(ggml_tensor) && overhead <= sizeof(ggml_tensor) + 32 &&
         std::ranges::all_of(kNames,
                             [](const auto& op) { return ggml_op_name(op.first) == op.second; });
}

/// Calls only ggml's public functions.
void check_host() {
  const std::string version = ggml_version();
  const bool is_same = version == LATENTA_GGML_VERSION && is_own_commit(ggml_commit());
  if (is_same && has_own_numbering()) return;
  throw std::runtime_error("built for ggml " LATENTA_GGML_VERSION " (" LATENTA_GGML_COMMIT
                           "), but this is ggml " +
                           version + " (" + ggml_commit() + ")" + (is_same ? " with edits" : ""));
}

bool start() {
  try {
    check_host();
    const char* version = nullptr;
    const char* kernels = nullptr;
    check(latenta_version(&version));
    check(latenta_active_isa(&kernels));
    install_hook();
    say(std::string("attention runs on latenta ") + version + ", with the " + kernels + " kernels");
    report_at_exit();
    return true;
  } catch (const std::exception& error) {
    say(std::string(error.what()) + ", so the plug-in does nothing");
    return false;
  }
}

/// llama.cpp may load its back ends several times.
bool has_started() {
  static const bool started = start();
  return started;
}

}  // namespace
}  // namespace latenta_ggml

/// With a score of 0, ggml drops the library before it reads any of its structs.
extern "C" [[gnu::visibility("default")]] int ggml_backend_score() {
  return latenta_ggml::has_started() ? 1 : 0;
}

/// The back end has no devices, as its work is part of the CPU's.
extern "C" [[gnu::visibility("default")]] ggml_backend_reg_t ggml_backend_init() {
  static ggml_backend_reg backend{
      .api_version = GGML_BACKEND_API_VERSION,
      .iface = {.get_name = [](ggml_backend_reg_t) { return "latenta"; },
                .get_device_count = [](ggml_backend_reg_t) { return std::size_t{0}; },
                .get_device = [](ggml_backend_reg_t, std::size_t) { return ggml_backend_dev_t{}; },
                .get_proc_address = nullptr},
      .context = nullptr};
  return latenta_ggml::has_started() ? &backend : nullptr;
}
