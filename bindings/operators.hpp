// Each operator is a function of the module that takes resources, and then its call as a dict.
#pragma once

#include <functional>

#include "reader.hpp"

namespace latenta::bindings {

/// Runs `body` without the interpreter's lock, with the context that `resources` describe:
///
///   (allocate, threads, gpu, on_launch)         `allocate(size)` gives a tensor of bytes. `gpu` is
///                                               None, or a stream, an error flag and a function
///                                               that gives cuBLAS's handle, library and workspace.
///   None, or a function `read(address, size)`   The call is only checked. The function copies
///                                               those bytes of a GPU into a tensor.
void with_context(nb::handle resources, const std::function<void(const Context&)>& body);

/// Call this for a tensor that is about to be filled. A large one comes fresh from the system, and
/// a fault for each of its small pages can cost more than the kernel.
void prefer_huge_pages(const TensorView& tensor);

template <typename Call, typename Run>
void define(nb::module_& module, const char* name, Run run) {
  module.attr("operators").attr("append")(name);
  const auto function = [name, run](nb::handle resources, const nb::dict& given) {
    Reader reader;
    Call call = reader.read_call<Call>(name, given);
    if constexpr (requires { call.out; }) prefer_huge_pages(call.out);
    with_context(resources, [&](const Context& context) { run(call, context); });
  };
  module.def(name, function, nb::arg().none(), nb::arg());
}

void define_operators(nb::module_& module);
void define_layers(nb::module_& module);

}  // namespace latenta::bindings
