// The CPU back end asks each of its "extra buffer types" about every node, and lets one compute
// that node on all of its threads. The plug-in adds such an entry, which holds no buffers.
//
// That entry sees neither the graph nor where a run of it begins and ends. So the plug-in also
// wraps each CPU back end's graph_compute, which claims nodes for one run. Runs share no state.
#include "hook.hpp"

#include <dlfcn.h>
#include <ggml-impl.h>

#include <array>
#include <atomic>
#include <deque>
#include <mutex>
#include <stdexcept>
#include <utility>

#include "attention.hpp"
#include "expansion.hpp"
#include "report.hpp"
#include "selection.hpp"

// ggml loads the CPU's library privately, so the plug-in cannot link to its definitions of these.
ggml::cpu::tensor_traits::~tensor_traits() = default;
ggml::cpu::extra_buffer_type::~extra_buffer_type() = default;

namespace latenta_ggml {
namespace {

/// The CPU back end's own functions. They are set once, as the plug-in is loaded.
Team::Barrier cpu_barrier = nullptr;
decltype(ggml_backend_device_i::init_backend) cpu_init_backend = nullptr;
std::atomic<decltype(ggml_backend_i::graph_compute)> cpu_graph_compute = nullptr;

/// This bit of a node's flags says that its `extra` is a Claim.
constexpr std::int32_t kClaimed = 1 << 30;

struct Operator {
  ggml_op op;
  bool (*takes)(const ggml_tensor&);
  void (*run)(const ggml_tensor&, Masks&, Team&);
};

constexpr std::array<Operator, 3> kOperators{{
    {GGML_OP_FLASH_ATTN_EXT, Attention::takes, run_attention},
    {GGML_OP_LIGHTNING_INDEXER, takes_indexer, run_indexer},
    {GGML_OP_TOP_K, takes_top_k, run_top_k},
}};

/// Marks a node for as long as it lives, and computes it.
class Claim final : public ggml::cpu::tensor_traits {
 public:
  /// Returns whether it has computed the node. If it is empty, the node is only counted.
  using Body = std::function<bool(Team&)>;

  Claim(ggml_tensor& node, Body body) : node_(node), body_(std::move(body)) {
    node.extra = static_cast<tensor_traits*>(this);
    node.flags |= kClaimed;
  }

  ~Claim() override {
    node_.extra = nullptr;
    node_.flags &= ~kClaimed;
  }

  Claim(const Claim&) = delete;
  Claim& operator=(const Claim&) = delete;

  /// ggml keeps its own work buffer, in case it gets the node back.
  bool work_size(int /*threads*/, const ggml_tensor* /*node*/, std::size_t& /*size*/) override {
    return false;
  }

  bool compute_forward(ggml_compute_params* params, ggml_tensor* node) override {
    // ggml's tests take their expected results from a run with `use_ref`.
    if (params->use_ref) return false;
    const bool ran = body_ && team_.run(*params, [this] { return try_body(); });
    if (params->ith == 0) count(node->op, ran ? Event::kRan : Event::kDeclined);
    return ran;
  }

 private:
  /// After a failure ggml writes the whole result. No result shares memory with an input.
  bool try_body() {
    try {
      return body_(team_);
    } catch (const std::exception& error) {
      static std::once_flag once;
      std::call_once(once, [&] { say(std::string("ggml computes a node, as ") + error.what()); });
      return false;
    }
  }

  ggml_tensor& node_;
  Body body_;
  Team team_{cpu_barrier};
};

/// The state of one run of a graph.
class Run {
 public:
  explicit Run(const ggml_cgraph& graph) {
    // A pattern is found at its last node, and claims its attention before that is claimed alone.
    for (int i = graph.n_nodes - 1; i >= 0; --i) {
      ggml_tensor& node = *graph.nodes[i];
      if (node.extra != nullptr) continue;
      if (may_expand(node)) {
        if (const std::optional<Pattern> pattern = pattern_ending_at(graph, i)) claim(*pattern);
      }
      for (const Operator& each : kOperators) {
        if (each.op == node.op) claim(node, each);
      }
    }
  }

 private:
  void claim(ggml_tensor& node, const Operator& known) {
    const auto body = [this, &node, &known](Team& team) {
      known.run(node, masks_, team);
      return true;
    };
    claims_.emplace_back(node, known.takes(node) ? Claim::Body(body) : nullptr);
  }

  void claim(const Pattern& pattern) {
    if (pattern.absorb->extra != nullptr || pattern.attention->extra != nullptr) return;
    Expansion& three = expansions_.emplace_back(pattern);
    claims_.emplace_back(*pattern.absorb, [&](Team& team) { return three.absorb(masks_, team); });
    claims_.emplace_back(*pattern.attention, [&, node = pattern.attention](Team& team) {
      if (!three.attend(team)) run_attention(*node, masks_, team);
      return true;
    });
    claims_.emplace_back(*pattern.project, [&](Team& team) { return three.project(team); });
  }

  Masks masks_;
  std::deque<Expansion> expansions_;
  std::deque<Claim> claims_;
};

ggml_status compute_graph(ggml_backend_t backend, ggml_cgraph* graph) {
  const Run run(*graph);
  return cpu_graph_compute.load()(backend, graph);
}

ggml_backend_t init_backend(ggml_backend_dev_t device, const char* parameters) {
  ggml_backend_t backend = cpu_init_backend(device, parameters);
  if (backend != nullptr)
    cpu_graph_compute = std::exchange(backend->iface.graph_compute, compute_graph);
  return backend;
}

class ClaimedNodes final : public ggml::cpu::extra_buffer_type {
 public:
  bool supports_op(ggml_backend_dev_t /*device*/, const ggml_tensor* /*node*/) override {
    return false;
  }

  ggml::cpu::tensor_traits* get_tensor_traits(const ggml_tensor* node) override {
    if ((node->flags & kClaimed) == 0) return nullptr;
    return static_cast<ggml::cpu::tensor_traits*>(node->extra);
  }
};

/// Finds a function in the library that holds a device, and keeps that library loaded.
template <typename Function>
Function function_of(ggml_backend_dev_t device, const char* name) {
  Dl_info info{};
  void* library = nullptr;
  if (dladdr(reinterpret_cast<void*>(device->iface.get_name), &info) != 0)
    library = dlopen(info.dli_fname, RTLD_NOW | RTLD_NOLOAD);
  // A program that has the back end linked into it cannot be opened by name.
  void* found = dlsym(library != nullptr ? library : RTLD_DEFAULT, name);
  if (found == nullptr) throw std::runtime_error(std::string("ggml does not export ") + name);
  return reinterpret_cast<Function>(found);
}

}  // namespace

void install_hook() {
  ggml_backend_dev_t cpu = ggml_backend_dev_by_type(GGML_BACKEND_DEVICE_TYPE_CPU);
  if (cpu == nullptr) throw std::runtime_error("ggml has no CPU back end");
  cpu_barrier = function_of<Team::Barrier>(cpu, "ggml_barrier");
  auto& entries = function_of<decltype(&ggml_backend_cpu_get_extra_buffer_types)>(
      cpu, "_Z39ggml_backend_cpu_get_extra_buffer_typesv")();

  // llama.cpp places weights by a copy of that list, which ggml makes when it is first asked.
  // Asking now keeps the new entry out of that copy.
  const auto copy_entries = reinterpret_cast<ggml_backend_dev_get_extra_bufts_t>(
      ggml_backend_reg_get_proc_address(cpu->reg, "ggml_backend_dev_get_extra_bufts"));
  if (copy_entries != nullptr) copy_entries(cpu);

  static ClaimedNodes claimed;
  static ggml_backend_buffer_type entry{
      .iface = {}, .device = cpu, .context = static_cast<ggml::cpu::extra_buffer_type*>(&claimed)};
  // It comes first, so that no other entry takes one node of a pattern.
  entries.insert(entries.begin(), &entry);
  cpu_init_backend = std::exchange(cpu->iface.init_backend, init_backend);
}

}  // namespace latenta_ggml
