// The functions of latenta.h. Each converts its arguments, calls the C++ API, and catches all.
#pragma GCC visibility push(default)
#include "latenta/latenta.h"
#pragma GCC visibility pop

#include <atomic>
#include <cstdio>
#include <new>

#include "api/convert.hpp"

// NOLINTNEXTLINE(readability-identifier-naming)
struct latenta_error_flag : latenta::ErrorFlag {
  using ErrorFlag::ErrorFlag;
};

namespace latenta::c_api {
namespace {

/// It has a fixed size, so that running out of memory can be reported too.
thread_local std::array<char, 1024> last_error{};

latenta_status fail(latenta_status status, const char* function, const char* text) {
  std::snprintf(last_error.data(), last_error.size(), "%s%s%s", function,
                *function != '\0' ? ": " : "", text);
  return status;
}

/// Turns the exception that is being handled into a status and a message.
latenta_status report(const char* function) noexcept {
  try {
    throw;
  } catch (const Error& error) {  // Its message already names the operator.
    constexpr std::array kOfKind{LATENTA_ERROR_VALUE, LATENTA_ERROR_TYPE, LATENTA_ERROR_DEVICE,
                                 LATENTA_ERROR_WRONG_KERNEL};
    return fail(kOfKind[static_cast<std::size_t>(error.kind())], "", error.what());
  } catch (const Refusal& refusal) {
    return fail(refusal.status, function, refusal.what());
  } catch (const std::bad_alloc&) {
    return fail(LATENTA_ERROR_MEMORY, function, "out of memory");
  } catch (const std::exception& error) {
    return fail(LATENTA_ERROR_OTHER, function, error.what());
  } catch (...) {
    return fail(LATENTA_ERROR_OTHER, function, "an unknown exception was thrown");
  }
}

template <typename Body>
latenta_status guarded(const char* function, const Body& body) noexcept {
  try {
    body();
    return LATENTA_OK;
  } catch (...) {
    return report(function);
  }
}

template <typename T>
T& required(T* pointer, const char* name) {
  return Place{name}.pointee(pointer);
}

/// Hands tasks to a C executor. An exception must not unwind through that, so it is kept for later.
void execute(const latenta_context& context, int count, const std::function<void(int)>& body) {
  struct Tasks {
    const std::function<void(int)>& body;
    int count;
    std::atomic<int> done{0};
    std::atomic_flag failed{};
    std::exception_ptr thrown{};
  } tasks{body, count};
  const latenta_task run_one = [](void* data, std::int32_t index) {
    Tasks& all = *static_cast<Tasks*>(data);
    try {
      Place{"the index that context.executor gives a task"}.at_most(all.count - 1, index);
      all.body(index);
      ++all.done;
    } catch (...) {
      if (!all.failed.test_and_set()) all.thrown = std::current_exception();
    }
  };
  context.executor(context.executor_user, count, run_one, &tasks);
  if (tasks.thrown) std::rethrow_exception(tasks.thrown);
  if (const int done = tasks.done; done != count)
    Place{"context.executor"}.refuse(message("must run all ", count, " tasks once, got ", done));
}

Context context_of(const latenta_context* pointer) {
  const latenta_context& c = required(pointer, "context");
  check_stamp(c.stamp, "latenta_context", {"context"});
  if (c.workspace_bytes > 0) required(static_cast<char*>(c.workspace), "context.workspace");
  Context context{.workspace = {static_cast<std::byte*>(c.workspace), c.workspace_bytes},
                  .threads = c.threads,
                  .stream = c.stream,
                  .error_flag = c.error_flag,
                  .check_only = c.check_only};
  if (c.allocate != nullptr)
    context.allocate = [&c](std::size_t bytes) { return c.allocate(c.allocate_user, bytes); };
  if (c.executor != nullptr)
    context.executor = [&c](int count, const auto& body) { execute(c, count, body); };
  if (c.cublas.handle != nullptr) {
    context.cublas = [&c] {
      return Cublas{c.cublas.handle, c.cublas.library, c.cublas.workspace,
                    c.cublas.workspace_bytes};
    };
  }
  if (c.on_launch != nullptr) {
    context.on_launch = [&c](std::string_view kernel) {
      c.on_launch(c.on_launch_user, std::string(kernel).c_str());
    };
  }
  return context;
}

/// Every version's structs begin with the stamp. The rest is written only if the versions agree.
template <typename C>
C& stamped(C* target, std::uint32_t abi) {
  required(target, "target").stamp = stamp_of(abi);
  if (abi != LATENTA_ABI) {
    Place{"abi"}.refuse(message("must be the LATENTA_ABI of this library (", version(),
                                "): compile the program against its latenta.h"),
                        LATENTA_ERROR_VERSION);
  }
  return *target;
}

void write_plan(const std::vector<Route>& plan, latenta_route* routes, Index capacity,
                Index* count) {
  Index& written = required(count, "count");
  if (capacity < std::ssize(plan))
    Place{"capacity"}.refuse(message("must be at least ", plan.size(), ", got ", capacity));
  if (!plan.empty()) required(routes, "routes");
  for (std::size_t i = 0; i < plan.size(); ++i) overwrite(plan[i], routes[i]);
  written = std::ssize(plan);
}

std::span<const Index> numbers(const Index* first, Index count, const char* name) {
  if (count > 0) required(first, name);
  return {first, static_cast<std::size_t>(count)};
}

template <std::string (*kQuery)()>
void give_text(const char** text) {
  static const std::string kKept = kQuery();
  required(text, "text") = kKept.c_str();
}

const std::vector<InstructionSet>& all_sets() {
  static const std::vector<InstructionSet> kSets = instruction_sets();
  return kSets;
}

}  // namespace
}  // namespace latenta::c_api

using namespace latenta;
using namespace latenta::c_api;

// NOLINTBEGIN(bugprone-macro-parentheses): The arguments are types.
#define LATENTA_C_STRUCT(Struct, c_name, ...)                                                    \
  latenta_status c_name##_init(c_name* target, uint32_t abi) {                                   \
    return guarded(__func__, [&] { overwrite(InC<Struct>::defaults(), stamped(target, abi)); }); \
  }
#define LATENTA_C_OPERATOR(Args, c_name, function)                                   \
  latenta_status c_name(const c_name##_args* args, const latenta_context* context) { \
    return guarded(__func__, [&] {                                                   \
      Reader reader;                                                                 \
      const auto converted = reader.argument<Args>(args, "args");                    \
      latenta::function(converted, context_of(context));                             \
    });                                                                              \
  }
#define LATENTA_C_WORKSPACE(Args, c_name)                                                 \
  latenta_status c_name##_workspace_size(const c_name##_args* args,                       \
                                         const latenta_context* context, size_t* bytes) { \
    return guarded(__func__, [&] {                                                        \
      Reader reader;                                                                      \
      const auto converted = reader.argument<Args>(args, "args");                         \
      required(bytes, "bytes") = workspace_size(converted, context_of(context));          \
    });                                                                                   \
  }
// NOLINTEND(bugprone-macro-parentheses)
#include "api/c_names.def"

const char* latenta_last_error() { return last_error.data(); }

latenta_tensor latenta_strided(const void* data, latenta_dtype dtype, int32_t rank,
                               const int64_t* shape, const int64_t* strides) {
  latenta_tensor tensor{};
  tensor.stamp = kTensorStamp;
  tensor.dtype = dtype;
  tensor.data = const_cast<void*>(data);
  tensor.rank = rank;
  if (rank < 0 || rank > LATENTA_MAX_RANK) return tensor;
  std::uint64_t step = 1;  // Unsigned, since a bad shape may overflow it.
  for (int axis = rank - 1; axis >= 0; --axis) {
    tensor.shape[axis] = shape != nullptr ? shape[axis] : -1;
    tensor.strides[axis] = strides != nullptr ? strides[axis] : static_cast<Index>(step);
    step *= static_cast<std::uint64_t>(tensor.shape[axis]);
  }
  return tensor;
}

latenta_tensor latenta_dense(const void* data, latenta_dtype dtype, int32_t rank,
                             const int64_t* shape) {
  return latenta_strided(data, dtype, rank, shape, nullptr);
}

latenta_status latenta_context_init(latenta_context* target, uint32_t abi) {
  return guarded(__func__, [&] {
    stamped(target, abi) = {};
    target->stamp = stamp_of(abi);
  });
}

latenta_status latenta_error_flag_create(int32_t device_index, latenta_error_flag** flag) {
  return guarded(__func__, [&] {
    required(flag, "flag") = nullptr;
    Place{"device_index"}.not_negative(device_index);
    *flag = new latenta_error_flag(device_index);
  });
}

latenta_status latenta_error_flag_check(latenta_error_flag* flag) {
  return guarded(__func__, [&] { required(flag, "flag").check(); });
}

void latenta_error_flag_destroy(latenta_error_flag* flag) { delete flag; }

latenta_status latenta_cache_from_entries(const latenta_tensor* entries,
                                          const latenta_entry_layout* layout,
                                          latenta_latent_cache* cache) {
  return guarded(__func__, [&] {
    Reader reader;
    const auto form = reader.argument<EntryLayout>(layout, "layout");
    const auto bytes = reader.argument<TensorView>(entries, "entries");
    overwrite(LatentCache::from_entries(bytes, form), required(cache, "cache"));
  });
}

latenta_status latenta_entry_layout_bytes(const latenta_entry_layout* layout, int64_t* bytes) {
  return guarded(__func__, [&] {
    const auto form = Reader().argument<EntryLayout>(layout, "layout");
    Place{"layout.latent_dim"}.not_negative(form.latent_dim);
    Place{"layout.groups"}.not_negative(form.groups);
    Place{"layout.rope_dim"}.not_negative(form.rope_dim);
    required(bytes, "bytes") = form.bytes();
  });
}

latenta_status latenta_pack_weight(const latenta_tensor* weight, const latenta_tensor* packed,
                                   const latenta_context* context) {
  return guarded(__func__, [&] {
    Reader reader;
    const Context converted = context_of(context);
    const auto source = reader.argument<TensorView>(weight, "weight");
    pack_weight(source, reader.argument<TensorView>(packed, "packed"), converted);
  });
}

latenta_status latenta_layer_shape_of(const latenta_layer* layer, latenta_layer_shape* shape) {
  return guarded(__func__, [&] {
    overwrite(shape_of(Reader().argument<Layer>(layer, "layer")), required(shape, "shape"));
  });
}

latenta_status latenta_plan(const latenta_layer_shape* shape, const int64_t* lengths,
                            const int64_t* new_tokens, int64_t sequences, bool causal,
                            latenta_route* routes, int64_t capacity, int64_t* count) {
  return guarded(__func__, [&] {
    const auto converted = Reader().argument<LayerShape>(shape, "shape");
    Place{"sequences"}.not_negative(sequences);
    const std::span all = numbers(lengths, sequences, "lengths");
    const std::span added = numbers(new_tokens, sequences, "new_tokens");
    write_plan(plan(converted, all, added, causal), routes, capacity, count);
  });
}

latenta_status latenta_plan_decode(const latenta_layer_shape* shape, int64_t sequences,
                                   int64_t tokens, int64_t longest, latenta_route* routes,
                                   int64_t capacity, int64_t* count) {
  return guarded(__func__, [&] {
    const auto converted = Reader().argument<LayerShape>(shape, "shape");
    write_plan(plan_decode(converted, sequences, tokens, longest), routes, capacity, count);
  });
}

latenta_status latenta_version(const char** text) {
  return guarded(__func__, [&] { give_text<version>(text); });
}

latenta_status latenta_compiler(const char** text) {
  return guarded(__func__, [&] { give_text<compiler>(text); });
}

latenta_status latenta_cuda_architectures(const char** text) {
  return guarded(__func__, [&] { give_text<cuda_architectures>(text); });
}

latenta_status latenta_isa_count(int32_t* count) {
  return guarded(__func__,
                 [&] { required(count, "count") = static_cast<int32_t>(all_sets().size()); });
}

latenta_status latenta_isa_at(int32_t index, const char** name, const char** features,
                              bool* supported) {
  return guarded(__func__, [&] {
    Place{"index"}.at_most(std::ssize(all_sets()) - 1, index);
    const InstructionSet& set = all_sets()[index];
    required(name, "name") = set.name.c_str();
    required(features, "features") = set.features.c_str();
    required(supported, "supported") = set.supported;
  });
}

latenta_status latenta_has_run_on_hardware(const char* name, bool* has_run) {
  return guarded(__func__, [&] {
    required(has_run, "has_run") = has_run_on_hardware(&required(name, "name"));
  });
}

latenta_status latenta_active_isa(const char** name) {
  return guarded(__func__, [&] {
    const auto set = std::ranges::find(all_sets(), active_isa(), &InstructionSet::name);
    required(name, "name") = set->name.c_str();
  });
}

latenta_status latenta_select_isa(const char* name) {
  return guarded(__func__, [&] { select_isa(&required(name, "name")); });
}
