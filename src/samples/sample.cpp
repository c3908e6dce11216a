#include "samples/sample.hpp"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <utility>

#include "core/arena.hpp"

namespace latenta {
namespace {

bool is_integer(DType dtype) {
  return dtype == DType::kInt32 || dtype == DType::kInt64 || dtype == DType::kInt8 ||
         dtype == DType::kUInt8;
}

/// Only the largest code is NaN. Infinities become large numbers, which no sample produces.
double decode(unsigned bits, int exponent_bits, int fraction_bits) {
  const unsigned sign = 1U << (exponent_bits + fraction_bits);
  const unsigned magnitude = bits & (sign - 1);
  if (magnitude == sign - 1) return NAN;
  const int exponent = static_cast<int>(magnitude >> fraction_bits);
  const unsigned one = 1U << fraction_bits;
  const int bias = (1 << (exponent_bits - 1)) - 1;
  const double size = std::ldexp(magnitude % one + (exponent == 0 ? 0 : one),
                                 std::max(exponent, 1) - bias - fraction_bits);
  return (bits & sign) != 0 ? -size : size;
}

double number_at(const TensorView& dense, Index i) {
  const std::byte* place = dense.at(0) + i * size_of(dense.dtype);
  switch (dense.dtype) {
    case DType::kFloat32:
      return read<float>(place);
    case DType::kBFloat16:
      return std::bit_cast<float>(std::uint32_t{read<std::uint16_t>(place)} << 16);
    case DType::kFloat16:
      return decode(read<std::uint16_t>(place), 5, 10);
    case DType::kFloat8E4M3:
      return decode(read<std::uint8_t>(place), 4, 3);
    default:
      return read<std::int8_t>(place);
  }
}

/// The distance from an 8-bit code to the next; 0 for other dtypes.
double code_step(DType dtype, double value) {
  if (dtype == DType::kFloat8E4M3) return std::max(std::abs(value) / 8, 0x1p-9);
  return dtype == DType::kInt8 ? 1 : 0;
}

bool rows_agree(const TensorView& got, const TensorView& expected, double slack) {
  const DType dtype = expected.dtype;
  const Index bytes = expected.size() * size_of(dtype);
  if (bytes == 0 || std::memcmp(got.data, expected.data, bytes) == 0) return true;
  const bool is_code = code_step(dtype, 0) > 0;
  if (is_code ? slack == 0 : is_integer(dtype)) return false;
  // Both results err. In float32 the bound is for one sum, and a softmax multiplies it.
  const double share = slack + (is_code ? 0 : std::max(2 * error_bound(dtype), 1e-4));
  const Index width = expected.shape.at(expected.rank - 1);
  for (Index first = 0; first < expected.size(); first += width) {
    double largest = 0;
    for (Index i = first; i < first + width; ++i) {
      const double value = number_at(expected, i);
      if (std::isfinite(value)) largest = std::max(largest, std::abs(value));
    }
    for (Index i = first; i < first + width; ++i) {
      const double a = number_at(got, i);
      const double b = number_at(expected, i);
      const bool same = a == b || (std::isnan(a) && std::isnan(b));
      if (!same && !(std::abs(a - b) <= share * largest + code_step(dtype, b))) return false;
    }
  }
  return true;
}

}  // namespace

double error_bound(DType dtype) {
  if (dtype == DType::kBFloat16) return 0x1p-7;
  return dtype == DType::kFloat16 ? 0x1p-10 : 2e-5;
}

Sample::Sample(const SampleExtent& extent, Allocate allocate)
    : extent_(extent), has_memory_(true), allocate_(std::move(allocate)) {}

std::byte* Sample::memory(Index bytes) {
  if (!has_memory_) return nullptr;
  if (!allocate_) return Arena(owned_.emplace_back(bytes + kCacheLine).data()).take<std::byte>(0);
  return static_cast<std::byte*>(std::memset(allocate_(bytes), 0, bytes));
}

TensorView Sample::blank(DType dtype, Sizes shape) {
  TensorView view = TensorView::dense(nullptr, note(dtype), shape);
  view.data = memory(view.size() * size_of(dtype));
  return view;
}

void Sample::set(const TensorView& indices, Index i, Index value) {
  // Every processor that latenta runs on stores the low bytes first.
  std::memcpy(indices.at(0) + i * size_of(indices.dtype), &value, size_of(indices.dtype));
}

TensorView Sample::values(DType dtype, Sizes shape, int power) {
  return indices(dtype, shape, [&](Index /*i*/) -> Index {
    seed_ = seed_ * 1664525 + 1013904223;
    const Index least = power - 2;
    if (dtype == DType::kFloat32) return (std::rotl(seed_, 8) & 0x80FFFFFF) + ((127 + least) << 23);
    if (dtype == DType::kBFloat16) return (seed_ >> 16 & 0x80FF) + ((127 + least) << 7);
    if (dtype == DType::kFloat16) return (seed_ >> 16 & 0x87FF) + ((15 + least) << 10);
    return dtype == DType::kInt8 ? seed_ >> 24 : (seed_ >> 24 & 0x9F) + 0x58;
  });
}

Sample::Optional Sample::values(const Optional& like, Sizes shape, int power) {
  return has(like) && like ? Optional(values(like->dtype, shape, power)) : std::nullopt;
}

TensorView Sample::scales(Sizes shape, int power) {
  const TensorView view = values(DType::kFloat32, shape, power);
  for (Index i = 0; has_memory_ && i < view.size(); ++i)
    write(view.at(0) + 4 * i, std::abs(read<float>(view.at(0) + 4 * i)));
  return view;
}

Sample::Optional Sample::scales(const Optional& like, Sizes shape, int power) {
  return has(like) ? Optional(scales(shape, power)) : std::nullopt;
}

TensorView Sample::list(DType dtype, Sizes entries) {
  return indices(dtype, {std::ssize(entries)}, [&](Index i) { return entries.begin()[i]; });
}

Sample::Optional Sample::list(const Optional& like, Sizes entries) {
  return has(like) && like ? Optional(list(like->dtype, entries)) : std::nullopt;
}

TensorView Sample::result(DType dtype, Sizes shape) {
  const TensorView view = blank(dtype, shape);
  if (has_memory_)
    std::memset(view.data, is_integer(dtype) ? 0x55 : 0xFF, view.size() * size_of(dtype));
  return changed(view);
}

Sample::Optional Sample::result(const Optional& like, Sizes shape) {
  return has(like) && like ? Optional(result(like->dtype, shape)) : std::nullopt;
}

TensorView Sample::changed(const TensorView& input) {
  if (has_memory_) results_.push_back(input);
  return input;
}

void Sample::allow(double share) { slack_ = std::max(slack_, share); }

bool Sample::agrees_with(const Sample& expected) const {
  return std::ranges::equal(results_, expected.results_,
                            [&](const auto& a, const auto& b) { return rows_agree(a, b, slack_); });
}

}  // namespace latenta
