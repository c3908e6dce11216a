#include "shortcut.hpp"

#include <nanobind/stl/optional.h>

#include <optional>

namespace latenta::bindings {
namespace {

namespace nb = nanobind;

struct Names {
  PyObject* is_cpu = PyUnicode_InternFromString("is_cpu");
  PyObject* is_neg = PyUnicode_InternFromString("is_neg");
  PyObject* requires_grad = PyUnicode_InternFromString("requires_grad");
  PyObject* recipe = PyUnicode_InternFromString("_latenta_recipe");  // See _core/staleness.py
  PyObject* fields = PyUnicode_InternFromString("__dataclass_fields__");
  PyObject* dict = PyUnicode_InternFromString("__dict__");
};

struct Survey {
  bool is_plain_tensor(nb::handle value) {
    int own = -1;
    if (!nb::getattr(value, names.is_cpu).is(Py_True)) {
      if (!value.attr("is_cuda").is(Py_True)) return false;
      own = nb::cast<int>(value.attr("get_device")());
    }
    if (device.value_or(own) != own || value.attr(names.is_neg)().is(Py_True)) return false;
    device = own;
    if (nb::hasattr(value, names.recipe)) stale.append(value);
    return !gradients || !nb::getattr(value, names.requires_grad).is(Py_True);
  }

  bool is_plain(nb::handle value) {
    PyObject* const object = value.ptr();
    if (value.type().is(tensor) || value.type().is(parameter)) return is_plain_tensor(value);
    if (value.is_none() || PyLong_Check(object) || PyFloat_CheckExact(object)) return true;
    if (PyDict_Check(object)) {
      PyObject* item = nullptr;
      for (Py_ssize_t i = 0; PyDict_Next(object, &i, nullptr, &item) != 0;) {
        if (!is_plain(item)) return false;
      }
    } else if (const bool is_tuple = PyTuple_Check(object); is_tuple || PyList_Check(object)) {
      const auto item = is_tuple ? PyTuple_GetItem : PyList_GetItem;
      for (Py_ssize_t i = 0, count = PyObject_Size(object); i < count; ++i) {
        if (!is_plain(item(object, i))) return false;
      }
    } else if (nb::hasattr(value, names.fields)) {
      return is_plain(nb::getattr(value, names.dict));
    } else if (PyType_IsSubtype(Py_TYPE(object), reinterpret_cast<PyTypeObject*>(tensor.ptr()))) {
      return false;
    }
    return true;
  }

  const Names& names;
  nb::handle tensor;
  nb::handle parameter;
  bool gradients;
  nb::list stale;
  std::optional<int> device{};
};

}  // namespace

void define_shortcut(nb::module_& module) {
  module.def("plain_device", [names = Names{}](nb::handle call, const nb::tuple& kinds,
                                               bool gradients, const nb::list& stale) {
    Survey survey{names, kinds[0], kinds[1], gradients, stale};
    return survey.is_plain(call) ? survey.device : std::nullopt;
  });
}

}  // namespace latenta::bindings
