// One list of an operator's fields gives both its torch.ops.latenta schema and its binding.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/stl/array.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <array>
#include <functional>
#include <string>
#include <type_traits>
#include <vector>

#include "core/attention_options.hpp"
#include "core/message.hpp"
#include "latenta/latenta.hpp"
#include "tensor_caster.hpp"

namespace latenta::bindings {

namespace nb = nanobind;
using Optional = std::optional<TensorView>;

/// Counts that torch.compile may leave open.
using Lengths = std::optional<std::vector<Index>>;

/// A type's name in a schema, with `mark` where it says that a tensor is written.
template <typename T>
std::string type_name(const std::string& mark) {
  if constexpr (std::is_same_v<T, TensorView>) {
    return "Tensor" + mark;
  } else if constexpr (std::is_same_v<T, std::string_view>) {
    return "str";
  } else if constexpr (std::is_same_v<T, Lengths>) {
    return "SymInt[]?";
  } else if constexpr (std::is_arithmetic_v<T>) {
    return std::is_same_v<T, bool> ? "bool" : std::is_integral_v<T> ? "int" : "float";
  } else {
    const bool optional = std::is_same_v<T, std::optional<typename T::value_type>>;
    return type_name<typename T::value_type>(mark) + (optional ? "?" : "[]");
  }
}

/// Runs `body` without the interpreter's lock, with the context that `resources` describe:
///
///   (allocate, threads, gpu, on_launch)  `allocate(size)` gives a tensor of bytes. `gpu` is None,
///                                        or a stream, an error flag and a function that gives
///                                        cuBLAS's handle, its library and a workspace.
///   (read,)                              Only checks. `read(address, size)`, if given, gives
///                                        those bytes of a GPU as a tensor.
void with_context(nb::handle resources, const std::function<void(const Context&)>& body);

/// For a tensor that is about to be filled. A large one comes fresh from the system, where taking
/// a fault for each small page can cost more than the kernel.
void prefer_huge_pages(const TensorView& tensor);

/// `Call` has a member for each argument. They are listed in the schema's order.
template <typename Call>
class Operator {
 public:
  explicit Operator(const char* name) : name_(name) {}

  /// `alias` is the letter of a tensor that is written. `select` is a member, or finds one.
  template <typename Select>
  Operator& field(std::string_view name, Select select, char alias = 0) {
    using T = std::remove_reference_t<std::invoke_result_t<Select, Call&>>;
    std::string text = message(
        type_name<T>(alias == 0 ? "" : message("(", std::string(1, alias), "!)")), " ", name);
    if (defaults_) text += std::is_same_v<T, bool> ? "=False" : "=None";
    const bool is_filled = alias != 0 && (name == "out" || name == "q");
    fields_.push_back({std::string(name), text, [=](Call& call, nb::handle value) {
                         T& member = std::invoke(select, call);
                         if (!nb::try_cast(value, member)) return false;
                         if constexpr (std::is_same_v<T, TensorView>) {
                           if (is_filled) prefer_huge_pages(member);
                         }
                         return true;
                       }});
    return *this;
  }

  /// The fields from here on may be left out, and are then false or absent.
  Operator& with_defaults() {
    defaults_ = true;
    return *this;
  }

  /// Appends the attention options that the operator has, and that are not listed yet.
  Operator& other_options() {
#define LATENTA_APPEND(Type, name)                    \
  if constexpr (requires(Call call) { call.name; }) { \
    if (!has(#name)) field(#name, &Call::name);       \
  }
    LATENTA_ATTENTION_OPTIONS(LATENTA_APPEND)
#undef LATENTA_APPEND
    return *this;
  }

  /// Defines the function, which takes the resources first, and adds its schema to `schemas`.
  template <typename Run>
  void define(nb::module_& module, Run run) const {
    std::string schema;
    for (const Field& each : fields_) schema += (schema.empty() ? "" : ", ") + each.text;
    module.attr("schemas")[name_] = schema;
    module.def(name_, [self = *this, run](nb::handle resources, const nb::args& given) {
      Call call{};
      self.read(given, call);
      with_context(resources, [&](const Context& context) { run(call, context); });
    });
  }

 private:
  struct Field {
    std::string name;
    std::string text;
    std::function<bool(Call&, nb::handle)> read;
  };

  [[nodiscard]] bool has(std::string_view name) const {
    return std::ranges::find(fields_, name, &Field::name) != fields_.end();
  }

  void read(const nb::args& given, Call& call) const {
    if (given.size() > fields_.size())
      throw Error(Error::Kind::kType, message(name_, ": too many arguments"));
    for (std::size_t i = 0; i < given.size(); ++i) {
      if (!fields_[i].read(call, given[i])) {
        throw Error(Error::Kind::kType, message(name_, ": expected ", fields_[i].text, ", got ",
                                                nb::inst_name(given[i]).c_str()));
      }
    }
  }

  const char* name_;
  std::vector<Field> fields_;
  bool defaults_ = false;
};

// A field whose name is that of its member.
#define FIELD(name) field(#name, &Call::name)
#define RESULT(name, alias) field(#name, &Call::name, alias)

/// The members of an EntryLayout, or those of each RowPart in turn, with a dtype as its number. Or,
/// for the NZ layout, only the bytes of a strip.
using Entry = std::optional<std::vector<std::int32_t>>;

/// A cache, as a schema has it. With entries or parts, `latent` holds bytes.
struct CacheOperands {
  [[nodiscard]] LatentCache cache() const;

  Optional latent;
  Optional rope;
  Optional scale;
  Optional static_scale;
  Entry entry;
};

/// A weight with four axes is packed: it is the matrix as [outputs / 64, 64, inputs / run, run].
void notice_packing(std::string_view op, Projection& projection);

/// The eps and the offset of a HeadNorm, if there is one.
using Numbers = std::optional<std::array<float, 2>>;

inline std::optional<HeadNorm> norm_of(const Optional& weight, const Numbers& numbers) {
  if (!numbers) return std::nullopt;
  return HeadNorm{weight, (*numbers)[0], (*numbers)[1]};
}

Pairing pairing_named(std::string_view op, std::string_view name);

void define_operators(nb::module_& module);
void define_layer(nb::module_& module);
void define_compressed(nb::module_& module);

}  // namespace latenta::bindings
