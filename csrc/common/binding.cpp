#include "common/binding.h"

#include "common/system.h"

namespace regdeep {

Fields::Fields(py::handle source) {
  const auto add = [&](PyObject* name, PyObject* value) {
    if (count_ == kMost) throw py::type_error("too many fields");
    if (!(names_[count_] = PyUnicode_AsUTF8(name))) throw py::error_already_set();
    values_[count_++] = value;
  };
  if (PyDict_Check(source.ptr())) {
    PyObject *name, *value;
    for (Py_ssize_t at = 0; PyDict_Next(source.ptr(), &at, &name, &value);) add(name, value);
  } else {
    const py::tuple names = source.attr("_fields"), values = source.cast<py::tuple>();
    for (std::size_t i = 0; i < values.size(); ++i) add(names[i].ptr(), values[i].ptr());
  }
}

// Fields are mostly read in the order of their writing, so the search starts after the last one.
py::handle Fields::operator[](const char* name) {
  for (int tries = 0; tries < count_; ++tries) {
    const int i = next_;
    next_ = i + 1 < count_ ? i + 1 : 0;
    if (names_[i][0] != name[0] || strcmp(names_[i], name) != 0) continue;
    used_ |= 1u << i;
    return values_[i];
  }
  return Py_None;
}

Tensor Fields::tensor(const char* name) {
  Tensor tensor;
  if (const py::handle value = (*this)[name]; !value.is_none() && !tensor.read(value)) {
    throw py::type_error(std::string(name) + " must be a dense tensor with memory of its own.");
  }
  return tensor;
}

int64_t Fields::integer(const char* name) { return (*this)[name].cast<int64_t>(); }

double Fields::real(const char* name) { return (*this)[name].cast<double>(); }

Fault Fields::fault(const char* name) {
  const py::handle value = (*this)[name];
  if (value.is_none()) return {};
  Fields fault(value);
  return {reinterpret_cast<int*>(fault.integer("words")), int(fault.integer("code"))};
}

void Fields::finish() const {
  for (int i = 0; i < count_; ++i) {
    if (!(used_ >> i & 1)) throw py::type_error(std::string("unknown field ") + names_[i]);
  }
}

// `backend` is a _kernels.Backend.
Call::Call(const py::tuple& backend, const py::kwargs& fields)
    : Fields(fields),
      kernels(reinterpret_cast<const Kernels*>(backend[0].cast<int64_t>())),
      context{backend[1].cast<int>(), backend[2].cast<int>(),
              reinterpret_cast<void*>(backend[3].cast<std::uintptr_t>()), [] {
                py::gil_scoped_acquire acquire;
                return PyErr_CheckSignals() != 0;
              }} {}

void* Call::workspace(const char* like, int64_t count) {
  Tensor buffer;
  if (!buffer.read(workspace_ = (*this)[like].attr("new_empty")(count))) throw std::bad_alloc();
  return buffer.data;
}

void define(py::module_& module, const char* name, void (*function)(Call&)) {
  module.def(name, [function](const py::tuple& backend, const py::kwargs& fields) {
    Call call(backend, fields);
    function(call);
    return call.result;
  });
}

void prefer_huge_pages(const Tensor& result) {
  const int size = result.dtype == DType::kFloat64   ? 8
                   : result.dtype == DType::kFloat32 ? 4
                   : result.dtype == DType::kUInt8   ? 1
                                                     : 2;
  advise_huge_pages(result.data, result.numel() * size);
}

}  // namespace regdeep
