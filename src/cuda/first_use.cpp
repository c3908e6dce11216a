#include "cuda/first_use.hpp"

#include <algorithm>
#include <exception>
#include <map>
#include <memory>
#include <mutex>
#include <shared_mutex>
#include <tuple>

#include "core/message.hpp"
#include "cuda/gpu.hpp"
#include "cuda/matmul/cublas.hpp"
#include "cuda/trial_memory.hpp"
#include "latenta/error.hpp"

namespace latenta::cuda {
namespace {

struct Verdict {
  std::string problem;  ///< Empty if the sample agreed
  std::vector<const void*> kernels{};
};

/// The device, the entry, and the call's form and decisions.
using Key = std::tuple<int, const char*, std::string>;

class Verdicts {
 public:
  [[nodiscard]] std::shared_ptr<const Verdict> find(const Key& key) {
    const std::shared_lock lock(mutex_);
    const auto found = all_.find(key);
    return found == all_.end() ? nullptr : found->second;
  }

  std::shared_ptr<const Verdict> add(const Key& key, Verdict verdict) {
    const std::scoped_lock lock(mutex_);
    return all_[key] = std::make_shared<const Verdict>(std::move(verdict));
  }

  void clear() {
    const std::scoped_lock lock(mutex_);
    all_.clear();
  }

 private:
  std::shared_mutex mutex_;
  std::map<Key, std::shared_ptr<const Verdict>> all_;
};

Verdicts& verdicts() {
  static Verdicts all;
  return all;
}

/// Sizes that fill the largest tile of the script, and go round all of its stages.
SampleExtent extent_of(const Script& script) {
  SampleExtent extent;
  for (const auto [decision, value] : script.steps) {
    if (decision == Decision::kAttentionTile && value == kGeneral) {
      extent.attention = {kGeneralRows, 192, 160, sample_split(kGeneralKeys) + 9};
    } else if (decision == Decision::kAttentionTile) {
      const AttentionTile& tile = kAttentionTiles.at(value);
      extent.attention = {tile.rows(), tile.depth, tile.width, sample_split(tile.keys) * 3 / 2 + 9};
    }
    if (decision == Decision::kGemmTile && value != kGeneral) {
      const GemmTile& tile = kGemmTiles.at(value);
      extent.rows = std::max<Index>(extent.rows, tile.rows);
      extent.depth = std::max<Index>(extent.depth, tile.stages * tile.depth + 16);
    }
  }
  return extent;
}

std::string describe(const Script::Step& step) {
  const auto [decision, value] = step;
  if (decision == Decision::kOther) return "";
  if (decision == Decision::kCublas) return value != 0 ? "cuBLAS" : "";
  if (value == kGeneral) return "general";
  if (decision == Decision::kGemmTile)
    return message("tile of ", kGemmTiles.at(value).rows, " x ", kGemmTiles.at(value).columns);
  const AttentionTile& tile = kAttentionTiles.at(value);
  return message(tile.stored == Stored::kScaled ? "8-bit " : "", tile.hopper ? "Hopper " : "",
                 "tile of ", tile.rows(), " x ", tile.depth,
                 tile.stored == Stored::kParts ? " for parts" : "", tile.tma ? " with TMA" : "");
}

/// Such as "attention (tile of 16 x 576)".
std::string name_of(const EntryCall& call, const Script& script) {
  std::string parts;
  for (const Script::Step& step : script.steps) {
    const std::string part = describe(step);
    if (parts.find(part) == std::string::npos) parts += message(parts.empty() ? "" : ", ", part);
  }
  return parts.empty() ? call.entry : message(call.entry, " (", parts, ")");
}

/// The stream of one check. It is a new one, so a check waits for none of the caller's work and is
/// no part of a capture. The caller's cuBLAS handle is set to it meanwhile.
class TrialStream {
 public:
  TrialStream(const Gpu& gpu, const Cublas& cublas)
      : gpu_(gpu), cublas_(cublas), stream_(gpu.stream()) {
    // Such a handle may hold a workspace of the caller's, which another stream would drop.
    if (cublas.handle != nullptr && cublas.workspace == nullptr) {
      if (!gpu.is_capturing()) return;
      throw Error(
          Error::Kind::kValue,
          message(gpu.op(),
                  ": context.cublas must give a workspace, or the call must run once before "
                  "it is captured"));
    }
    require(gpu.op(), "making a stream",
            cudaStreamCreateWithFlags(&stream_, cudaStreamNonBlocking));
  }

  ~TrialStream() {
    if (stream_ != gpu_.stream()) cudaStreamDestroy(stream_);
  }

  TrialStream(const TrialStream&) = delete;
  TrialStream& operator=(const TrialStream&) = delete;

  /// Calls `launches(context)`, and waits for them. Returns what went wrong, or nothing.
  std::string run(const std::function<void(const Context&)>& launches) const {
    const bool lends = cublas_.handle != nullptr && stream_ != gpu_.stream();
    if (lends) set_cublas_stream(gpu_.op(), cublas_, stream_);
    std::string problem;
    std::exception_ptr other;
    try {
      launches(
          {.stream = stream_, .cublas = [&] { return Cublas{cublas_.handle, cublas_.library}; }});
    } catch (const Error& error) {
      problem = error.what();
    } catch (...) {
      other = std::current_exception();
    }
    const cudaError_t status = cudaStreamSynchronize(stream_);
    if (lends) set_cublas_stream(gpu_.op(), cublas_, gpu_.stream());
    if (other) std::rethrow_exception(other);
    // A fault while a kernel runs leaves no back end a working device.
    require(gpu_.op(), "checking a kernel at its first use", status);
    return problem;
  }

 private:
  const Gpu& gpu_;
  Cublas cublas_;
  cudaStream_t stream_;
};

std::shared_ptr<const Verdict> try_once(const Key& key, const EntryCall& call, const Script& script,
                                        const Launch& launch) {
  const Gpu gpu(launch);
  // The caller's function may wait for a lock of its own, so it is called before this one is taken.
  const Cublas cublas = script.uses_cublas() ? gpu.borrow_cublas() : Cublas{};
  static std::mutex one_at_a_time;
  static TrialMemory memory;
  const std::scoped_lock lock(one_at_a_time);
  if (auto verdict = verdicts().find(key)) return verdict;

  const RelaxedCapture relaxed(launch.op);
  memory.reuse();
  const SampleExtent extent = extent_of(script);
  // Running out of memory says nothing about a kernel, so it gives no verdict.
  bool allocating = false;
  Sample got(extent, [&](Index bytes) {
    allocating = true;
    std::byte* start = memory.take(launch.op, bytes);
    allocating = false;
    return start;
  });
  Verdict verdict;
  const std::string failure = TrialStream(gpu, cublas).run([&](const Context& context) {
    const Launch own{"the check", &context, 1, launch.device_index, nullptr};
    verdict.kernels = replay(script, [&] { call.run_sample(got, &own); });
  });
  if (allocating) throw Error(Error::Kind::kDevice, failure);
  if (failure.empty()) {
    Sample expected(extent);
    call.run_sample(expected, nullptr);
    if (!got.agrees_with(expected)) verdict.problem = "disagreed with the portable kernels";
  } else {
    verdict.problem = message("did not run (", failure, ")");
  }
  return verdicts().add(key, std::move(verdict));
}

void require_agreement(const EntryCall& call, const Script& script, const Launch& launch) {
  if (script.kernels.empty()) return;
  Key key{launch.device_index, call.entry, call.form};
  for (const Script::Step& step : script.steps) std::get<2>(key) += static_cast<char>(step.value);
  std::shared_ptr<const Verdict> verdict = verdicts().find(key);
  if (!verdict) verdict = try_once(key, call, script, launch);
  const bool covered = std::ranges::all_of(script.kernels, [&](const void* kernel) {
    return std::ranges::find(verdict->kernels, kernel) != verdict->kernels.end();
  });
  if (verdict->problem.empty() && covered) return;
  throw Error(
      Error::Kind::kWrongKernel,
      message(launch.op, ": the CUDA kernel ", name_of(call, script),
              " on cuda:", launch.device_index, " ",
              verdict->problem.empty() ? "was not reached by its check" : verdict->problem));
}

}  // namespace

void require_agreement(const EntryCall& call, const Launch& launch) {
  bool uses_cublas = false;
  for (const Script& script : record([&] { call.run(launch); })) {
    require_agreement(call, script, launch);
    uses_cublas = uses_cublas || script.uses_cublas();
  }
  if (!uses_cublas) return;
  // cuBLAS may decline a product only when it is launched, and latenta's own kernel then runs.
  const Context without{.stream = launch.context->stream};
  Launch own = launch;
  own.context = &without;
  require_agreement(call, own);
}

void forget_verdicts() { verdicts().clear(); }

}  // namespace latenta::cuda
