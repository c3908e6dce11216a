// Reads a Python call into its C++ struct, member by member and by name.
#pragma once

#include <nanobind/nanobind.h>

#include <array>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "api/each_field.hpp"
#include "core/index.hpp"
#include "latenta/latenta.hpp"

namespace latenta::bindings {

namespace nb = nanobind;

class Reader;

struct Member {
  Member(const char* text, void (*function)(Reader&, nb::handle, void*))
      : name(PyUnicode_InternFromString(text)), read(function) {}

  PyObject* name;
  void (*read)(Reader& reader, nb::handle value, void* owner);
};

/// `list()` gives the members of a struct that LATENTA_FIELDS has described.
template <typename Struct>
struct Members;

/// A struct is read from a dict or a named tuple, whose names must all be members, or from the
/// attributes of another object, which may have more. A member that is None keeps its default.
/// The reader owns the lists that a call's spans refer to.
class Reader {
 public:
  /// Throws Error, which names the member, for a value of the wrong type.
  template <typename Call>
  Call read_call(std::string_view op, nb::handle given) {
    Call call{};
    try {
      read(given, call);
    } catch (const Refusal& refusal) {
      refuse(op, refusal);
    }
    return call;
  }

  template <typename Struct>
  void read(nb::handle value, Struct& target) {
    read_members(value, Members<Struct>::list(), &target);
  }

  template <typename T>
  void read(nb::handle value, std::optional<T>& target) {
    read(value, target.emplace());
  }

  template <typename T>
  void read(nb::handle value, std::span<const T>& target) {
    const auto items = std::make_shared<std::vector<T>>(length_of(value));
    lists_.push_back(items);
    for (std::size_t i = 0; i < items->size(); ++i) read(value[i], (*items)[i]);
    target = *items;
  }

  static void read(nb::handle value, bool& target);
  static void read(nb::handle value, Index& target);
  static void read(nb::handle value, float& target);
  static void read(nb::handle value, TensorView& target);
  static void read(nb::handle value, DType& target);
  static void read(nb::handle value, Pairing& target);
  static void read(nb::handle value, Path& target);
  static void read(nb::handle value, std::array<Index, 3>& target);
  void read(nb::handle value, RowPartList& target);

  // Python stores these four a little differently.
  void read(nb::handle value, LatentCache& target);
  void read(nb::handle value, Projection& target);
  void read(nb::handle value, BmmTransposeArgs& target);
  void read(nb::handle value, LayerWeights& target);

 private:
  /// Each struct that this passes through on its way out adds a name to the path.
  struct Refusal : std::exception {
    explicit Refusal(std::string text, Error::Kind of = Error::Kind::kType)
        : problem(std::move(text)), kind(of) {}

    std::string problem;
    Error::Kind kind;
    std::string path;
  };

  [[noreturn]] static void refuse(std::string_view op, const Refusal& refusal);
  static void require(bool holds, std::string_view expected, nb::handle value);
  static std::size_t length_of(nb::handle list);
  static std::size_t place_among(std::span<const std::string_view> names, nb::handle value);
  void read_members(nb::handle value, std::span<const Member> members, void* owner);

  std::vector<std::shared_ptr<void>> lists_;
};

/// The names of Path's values in Python.
inline constexpr std::array<std::string_view, 4> kPathNames{"ABSORBED", "FRESH", "CONTINUED",
                                                            "SPARSE"};

#define LATENTA_READ_MEMBER(name)                                   \
  Member{#name, [](Reader& reader, nb::handle value, void* owner) { \
           reader.read(value, static_cast<Owner*>(owner)->name);    \
         }},

// `list` is a template so that only the structs in use are compiled.
#define LATENTA_FIELDS(Struct, ...)                                                     \
  template <>                                                                           \
  struct Members<Struct> {                                                              \
    template <typename Owner = Struct>                                                  \
    static std::span<const Member> list() {                                             \
      static const std::array kAll{LATENTA_FOR_EACH(LATENTA_READ_MEMBER, __VA_ARGS__)}; \
      return kAll;                                                                      \
    }                                                                                   \
  };

#include "api/fields.def"

}  // namespace latenta::bindings
