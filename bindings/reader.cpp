#include "reader.hpp"

#include <nanobind/stl/array.h>

#include <algorithm>

#include "core/message.hpp"
#include "tensor_caster.hpp"

namespace latenta::bindings {
namespace {

/// Names in Python source are interned, so they are nearly always found by their address.
const Member* find(std::span<const Member> members, PyObject* name) {
  for (const Member& member : members) {
    if (member.name == name) return &member;
  }
  if (!PyUnicode_Check(name)) return nullptr;
  Py_INCREF(name);
  PyUnicode_InternInPlace(&name);
  const auto found = std::ranges::find(members, nb::steal(name).ptr(), &Member::name);
  return found == members.end() ? nullptr : &*found;
}

/// In Python, a packed matrix is a view whose last axes are [outputs / 64, 64, inputs / run, run].
/// This makes them [outputs, inputs], or returns false if they are not those of a packed matrix.
bool join_panels(TensorView& weight) {
  const int first = weight.rank - 4;
  const auto shape = std::span(weight.shape).subspan(first);
  const auto strides = std::span(weight.strides).subspan(first);
  const Index run = packed_run(weight.dtype);
  const Index inputs = shape[2] * run;
  const std::array expected{inputs * kPackedColumns, run, kPackedColumns * run, Index{1}};
  if (shape[1] != kPackedColumns || shape[3] != run) return false;
  for (std::size_t axis = 0; axis < expected.size(); ++axis) {
    if (shape[axis] > 1 && strides[axis] != expected.at(axis)) return false;
  }
  weight.rank -= 2;
  shape[0] *= kPackedColumns;
  shape[1] = strides[0] = inputs;
  strides[1] = 1;
  return true;
}

}  // namespace

void Reader::refuse(std::string_view op, const Refusal& refusal) {
  throw Error(refusal.kind, message(op, ": ", refusal.path, " ", refusal.problem));
}

void Reader::require(bool holds, std::string_view expected, nb::handle value) {
  if (!holds) throw Refusal(message("must be ", expected, ", got ", nb::inst_name(value).c_str()));
}

std::size_t Reader::length_of(nb::handle list) {
  require(PySequence_Check(list.ptr()) != 0, "a list", list);
  return nb::len(list);
}

std::size_t Reader::place_among(std::span<const std::string_view> names, nb::handle value) {
  const nb::str text(value);
  const auto found = std::ranges::find(names, text.c_str());
  if (found != names.end()) return found - names.begin();
  std::string choices;
  for (const std::string_view name : names) choices += message(name, ", ");
  throw Refusal(message("must be one of ", choices, "got ", text.c_str()), Error::Kind::kValue);
}

void Reader::read_members(nb::handle value, std::span<const Member> members, void* owner) {
  static PyObject* const kFields = PyUnicode_InternFromString("_fields");
  static PyObject* const kDict = PyUnicode_InternFromString("__dict__");
  const bool is_dict = PyDict_Check(value.ptr());
  const bool is_tuple = PyTuple_Check(value.ptr());
  const nb::object names =
      is_dict ? nb::borrow(value) : nb::getattr(value, is_tuple ? kFields : kDict, nb::none());
  require(!names.is_none(), "an object with named members", value);

  const auto take = [&](PyObject* name, PyObject* item) {
    if (item == Py_None) return;
    try {
      if (const Member* member = find(members, name)) return member->read(*this, item, owner);
      if (is_dict || is_tuple) throw Refusal("is not an argument");
    } catch (Refusal& refusal) {
      refusal.path =
          message(nb::str(nb::handle(name)).c_str(), refusal.path.empty() ? "" : ".", refusal.path);
      throw;
    }
  };
  if (is_tuple) {
    for (Py_ssize_t i = 0; i < PyTuple_Size(value.ptr()); ++i)
      take(PyTuple_GetItem(names.ptr(), i), PyTuple_GetItem(value.ptr(), i));
    return;
  }
  PyObject* name = nullptr;
  PyObject* item = nullptr;
  for (Py_ssize_t i = 0; PyDict_Next(names.ptr(), &i, &name, &item) != 0;) take(name, item);
}

void Reader::read(nb::handle value, bool& target) {
  require(nb::try_cast(value, target), "a bool", value);
}

void Reader::read(nb::handle value, Index& target) {
  require(nb::try_cast(value, target), "an int", value);
}

void Reader::read(nb::handle value, float& target) {
  require(nb::try_cast(value, target), "a number", value);
}

void Reader::read(nb::handle value, TensorView& target) {
  require(view_of(value, target), "a strided Tensor", value);
}

void Reader::read(nb::handle value, std::array<Index, 3>& target) {
  require(nb::try_cast(value, target), "three ints", value);
}

void Reader::read(nb::handle value, DType& target) {
  static constexpr std::array<std::string_view, 8> kNames{
      "torch.float32",       "torch.bfloat16",       "torch.float16",          "torch.int8",
      "torch.float8_e4m3fn", "torch.float8_e8m0fnu", "torch.float4_e2m1fn_x2", "torch.int4"};
  static constexpr std::array kStored{DType::kFloat32,    DType::kBFloat16,   DType::kFloat16,
                                      DType::kInt8,       DType::kFloat8E4M3, DType::kFloat8E8M0,
                                      DType::kFloat4E2M1, DType::kInt4};
  target = kStored.at(place_among(kNames, value));
}

void Reader::read(nb::handle value, Pairing& target) {
  static constexpr std::array<std::string_view, 4> kNames{"halves", "adjacent",
                                                          "adjacent_to_halves", "none"};
  target = static_cast<Pairing>(place_among(kNames, value));
}

void Reader::read(nb::handle value, Path& target) {
  target = static_cast<Path>(place_among(kPathNames, value));
}

void Reader::read(nb::handle value, RowPartList& target) {
  for (std::size_t i = 0, count = length_of(value); i < count; ++i) {
    RowPart part;
    read(value[i], part);
    target.push_back(part);
  }
}

// In Python a static scale has any shape that broadcasts over the cache's rows.
void Reader::read(nb::handle value, LatentCache& target) {
  read<LatentCache>(value, target);
  if (!target.static_scale || !target.scale || target.scale->rank >= TensorView::kMaxRank) return;
  TensorView& scale = *target.scale;
  if (scale.rank == 0) scale.shape[0] = scale.rank = 1;
  while (scale.rank < target.latent.rank) scale = scale.split(0, 1);
  for (int axis = 0; axis + 1 < scale.rank; ++axis) {
    if (scale.shape.at(axis) != 1) continue;
    scale.shape.at(axis) = target.latent.shape.at(axis);
    scale.strides.at(axis) = 0;
  }
}

// `weight_only` is a property of the projection's class in Python, and not a member.
void Reader::read(nb::handle value, Projection& target) {
  read<Projection>(value, target);
  TensorView& weight = target.weight;
  if (weight.dtype == DType::kInt8 && nb::hasattr(value, "weight_only")) target.weight_only = true;
  if (weight.rank != 4) return;
  if (!join_panels(weight)) {
    throw Refusal(message("must have a weight of 2 axes, or the 4 and the strides that "
                          "PreparedWeights gives it for ",
                          name_of(weight.dtype)),
                  Error::Kind::kValue);
  }
  target.packed = true;
}

void Reader::read(nb::handle value, BmmTransposeArgs& target) {
  read<BmmTransposeArgs>(value, target);
  if (target.b.rank != 5) return;
  if (!join_panels(target.b)) {
    throw Refusal(message("b must have 3 axes, or the 5 and the strides that prepare_bmm gives it "
                          "for ",
                          name_of(target.b.dtype)),
                  Error::Kind::kValue);
  }
  target.b = target.b.transpose(1, 2);
  target.packed = true;
}

// Python's MLAWeights holds the members of `attention` beside the others.
void Reader::read(nb::handle value, LayerWeights& target) {
  read<LayerWeights>(value, target);
  if (!PyDict_Check(value.ptr())) read(value, target.attention);
}

}  // namespace latenta::bindings
