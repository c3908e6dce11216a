// Converts between the structs of latenta.h and those of the C++ headers, member by member.
//
//   C++                          C
//   const T&                     a pointer
//   optional<TensorView>         a tensor, which is absent if it is all zeros
//   optional<int64_t or float>   a number, which is absent if it is LATENTA_NONE
//   any other optional<T>        a pointer, which may be null
//   span<const T>, RowPartList   `items` and `count`
#pragma once

#include <algorithm>
#include <cstring>
#include <memory_resource>
#include <stdexcept>
#include <type_traits>

#include "api/each_field.hpp"
#include "core/index.hpp"
#include "core/message.hpp"
#include "latenta/latenta.h"
#include "latenta/latenta.hpp"

namespace latenta::c_api {

/// Thrown for a fault that the C++ API cannot have, or that is found on the way to it.
struct Refusal : std::runtime_error {
  Refusal(latenta_status code, const std::string& text) : runtime_error(text), status(code) {}

  latenta_status status;
};

/// An argument, or a member of one. Its name is put together only if it has a fault.
struct Place {
  const char* name = nullptr;  ///< Null for an item of a list
  const Place* parent = nullptr;
  Index index = 0;

  [[nodiscard]] Place member(const char* of_this) const { return {of_this, this}; }
  [[nodiscard]] Place item(Index i) const { return {nullptr, this, i}; }

  [[nodiscard]] std::string path() const {
    if (parent == nullptr) return name;
    return name != nullptr ? message(parent->path(), ".", name)
                           : message(parent->path(), "[", index, "]");
  }

  [[noreturn]] void refuse(std::string_view why, latenta_status code = LATENTA_ERROR_VALUE) const {
    throw Refusal(code, message(path(), " ", why));
  }

  void not_negative(Index value) const {
    if (value < 0) refuse(message("must not be negative, got ", value));
  }

  void at_most(Index most, Index value) const {
    if (value < 0 || value > most) refuse(message("must be in [0, ", most, "], got ", value));
  }

  template <typename T>
  T& pointee(T* pointer) const {
    if (pointer == nullptr) refuse("must not be null");
    return *pointer;
  }
};

/// It differs from LATENTA_ABI, so that a struct cannot be stamped by hand and miss its defaults.
constexpr std::uint32_t stamp_of(std::uint32_t abi) { return ~abi; }

/// Tensors are passed by value, so their layout is the same in every version.
inline constexpr std::uint32_t kTensorStamp = 0x544E5352;
static_assert(TensorView::kMaxRank == 6, "A tensor of another size needs another SOVERSION");

inline void check_stamp(std::uint32_t stamp, const char* type, const Place& at) {
  if (stamp == stamp_of(LATENTA_ABI)) return;
  const std::string init = message("must be initialised by ", type, "_init");
  if (stamp == 0) at.refuse(init);
  at.refuse(message(init, ", in a program compiled against the latenta.h of this library (",
                    version(), ")"),
            LATENTA_ERROR_VERSION);
}

/// What C calls a C++ type, and for a struct its defaults, or for an enum its last value.
template <typename T>
struct InC;

template <typename Reference>
inline const std::remove_cvref_t<Reference> kDefault{};

#define LATENTA_C_ENUM(Enum, c_name, last)    \
  template <>                                 \
  struct InC<Enum> {                          \
    static constexpr Enum kLast = Enum::last; \
  };
#define LATENTA_C_STRUCT(Struct, c_name, ...)              \
  template <>                                              \
  struct InC<Struct> {                                     \
    using Type = c_name;                                   \
    static constexpr const char* kName = #c_name;          \
    static auto defaults() { return Struct{__VA_ARGS__}; } \
  };
#include "api/c_names.def"

/// Has `read` and `write` for all members of a struct.
template <typename Struct>
struct Members;

template <typename T>
concept Optional = std::same_as<T, std::optional<typename T::value_type>>;

template <typename T>
concept Span = std::same_as<T, std::span<typename T::element_type>>;

/// Makes C++ values from C ones. It owns the structs and lists to which they refer.
class Reader {
 public:
  template <typename T, typename C>
  T read(const C& c, const Place& at) {
    if constexpr (std::is_reference_v<T>) {
      using Value = std::remove_cvref_t<T>;
      return *new (allocate<Value>(1)) Value(read<Value>(at.pointee(c), at));
    } else if constexpr (std::is_arithmetic_v<T>) {
      return c;
    } else if constexpr (std::is_enum_v<T>) {
      at.at_most(static_cast<Index>(InC<T>::kLast), c);
      return static_cast<T>(c);
    } else if constexpr (std::same_as<T, TensorView>) {
      return is_absent(c) ? TensorView{} : tensor(c, at);
    } else if constexpr (Optional<T>) {
      if (is_absent(c)) return std::nullopt;
      return present<typename T::value_type>(c, at);
    } else if constexpr (Span<T>) {
      return list<typename T::value_type>(c.items, c.count, at);
    } else if constexpr (std::same_as<T, RowPartList>) {
      at.member("count").at_most(RowPart::kMostInRow, c.count);
      RowPartList parts;
      for (Index i = 0; i < c.count; ++i) parts.push_back(read<RowPart>(c.items[i], at.item(i)));
      return parts;
    } else {
      check_stamp(c.stamp, InC<T>::kName, at);
      return Members<T>::read(*this, c, at);
    }
  }

  /// Reads an argument that a function takes by pointer.
  template <typename T, typename C>
  T argument(const C* pointer, const char* name) {
    const Place at{name};
    return read<T>(at.pointee(pointer), at);
  }

 private:
  template <typename C>
  static bool is_absent(const C& c) {
    if constexpr (std::is_pointer_v<C>) {
      return c == nullptr;
    } else if constexpr (std::is_arithmetic_v<C>) {
      return c == static_cast<C>(LATENTA_NONE);
    } else {
      return c.stamp == 0 && c.data == nullptr && c.rank == 0;
    }
  }

  template <typename T, typename C>
  T present(const C& c, const Place& at) {
    if constexpr (!std::is_pointer_v<C>) {
      return read<T>(c, at);
    } else if constexpr (requires { std::tuple_size<T>::value; }) {
      T array{};
      std::copy_n(c, array.size(), array.begin());
      return array;
    } else {
      return read<T>(*c, at);
    }
  }

  TensorView tensor(const latenta_tensor& c, const Place& at) {
    if (c.stamp != kTensorStamp) at.refuse("must be made by latenta_dense or latenta_strided");
    at.member("rank").at_most(TensorView::kMaxRank, c.rank);
    at.member("device_index").not_negative(c.device_index);
    TensorView view{.data = c.data,
                    .dtype = read<DType>(c.dtype, at.member("dtype")),
                    .rank = c.rank,
                    .device = read<Device>(c.device, at.member("device")),
                    .device_index = c.device_index};
    for (int axis = 0; axis < c.rank; ++axis) {
      at.member("shape").item(axis).not_negative(c.shape[axis]);
      view.shape[axis] = c.shape[axis];
      view.strides[axis] = c.strides[axis];
    }
    return view;
  }

  /// A list starts with LATENTA_NONE as its count, so that items without a count are an error.
  template <typename T, typename C>
  std::span<const T> list(const C* items, Index count, const Place& at) {
    if (count == 0 || (count == LATENTA_NONE && items == nullptr)) return {};
    if (count == LATENTA_NONE) at.member("count").refuse("must be set together with its items");
    at.member("count").not_negative(count);
    const C* source = &at.member("items").pointee(items);
    T* target = allocate<T>(count);
    for (Index i = 0; i < count; ++i) new (target + i) T(read<T>(source[i], at.item(i)));
    return {target, static_cast<std::size_t>(count)};
  }

  template <typename T>
  T* allocate(Index count) {
    static_assert(std::is_trivially_destructible_v<T>);
    return std::pmr::polymorphic_allocator<T>(&memory_).allocate(count);
  }

  std::pmr::monotonic_buffer_resource memory_{std::pmr::new_delete_resource()};
};

/// Writes a C++ value over a C value that is all zeros. C would not own what a pointer points to,
/// so references stay null, and the optionals and lists that C holds by pointer must be empty.
template <typename T, typename C>
void write(const T& value, C& c) {
  if constexpr (std::is_pointer_v<C>) {
    if constexpr (Optional<T>) {
      if (value) throw std::logic_error("a result has an optional struct, which C cannot hold");
    }
  } else if constexpr (std::is_arithmetic_v<T> || std::is_enum_v<T>) {
    c = static_cast<C>(value);
  } else if constexpr (std::same_as<T, TensorView>) {
    if (value.rank == 0) return;
    c = latenta_strided(value.data, static_cast<latenta_dtype>(value.dtype), value.rank,
                        value.shape.data(), value.strides.data());
    write(value.device, c.device);
    c.device_index = value.device_index;
  } else if constexpr (Optional<T>) {
    if constexpr (std::is_arithmetic_v<C>) c = static_cast<C>(LATENTA_NONE);
    if (value) write(*value, c);
  } else if constexpr (Span<T>) {
    if (!value.empty()) throw std::logic_error("a result has a list, which C cannot hold");
    c.count = LATENTA_NONE;
  } else if constexpr (std::same_as<T, RowPartList>) {
    c.count = static_cast<Index>(value.size());
    for (Index i = 0; i < RowPart::kMostInRow; ++i)
      write(i < c.count ? value[i] : RowPart{}, c.items[i]);
  } else {
    c.stamp = stamp_of(LATENTA_ABI);
    Members<T>::write(value, c);
  }
}

template <typename T, typename C>
void overwrite(const T& value, C& c) {
  c = {};
  write(value, c);
}

#define LATENTA_READ(name) .name = reader.read<decltype(Cpp::name)>(c.name, at.member(#name)),
#define LATENTA_WRITE(name) c_api::write(value.name, c.name);
#define LATENTA_FIELDS(Struct, ...)                                                            \
  template <>                                                                                  \
  struct Members<Struct> {                                                                     \
    using Cpp = Struct;                                                                        \
    using C = InC<Struct>::Type;                                                               \
    static Cpp read(Reader& reader, const C& c, const Place& at) {                             \
      return {LATENTA_FOR_EACH(LATENTA_READ, __VA_ARGS__)};                                    \
    }                                                                                          \
    static void write(const Cpp& value, C& c) { LATENTA_FOR_EACH(LATENTA_WRITE, __VA_ARGS__) } \
  };
#include "api/fields.def"
#undef LATENTA_FIELDS

}  // namespace latenta::c_api
