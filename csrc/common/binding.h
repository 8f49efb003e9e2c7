// What the bindings share. Python calls a kernel as  _C.name(backend, field=value, ...).
#pragma once

#include "common/fault.h"
#include "common/kernels.h"
#include "common/tensor.h"

namespace regdeep {

// The keyword arguments of a call, or the fields of a named tuple. It borrows them.
class Fields {
 public:
  explicit Fields(py::handle source);

  // None for a name that was not given.
  py::handle operator[](const char* name);
  // With null data and no dimensions for None.
  Tensor tensor(const char* name);
  template <class T = void>
  T* data(const char* name) {
    return tensor(name).as<T>();
  }
  int64_t integer(const char* name);
  double real(const char* name);
  bool flag(const char* name) { return (*this)[name].ptr() == Py_True; }
  template <class Enum>
  Enum choice(const char* name) {
    return (*this)[name].cast<Enum>();
  }
  Fault fault(const char* name);
  // Throws if a field was given that nothing has read.
  void finish() const;

 private:
  static constexpr int kMost = 32;
  const char* names_[kMost];
  PyObject* values_[kMost];
  int count_ = 0, next_ = 0;
  uint32_t used_ = 0;
};

// One call: its fields, a table of kernels, and the place to run them.
class Call : public Fields {
 public:
  Call(const py::tuple& backend, const py::kwargs& fields);

  bool on_gpu() const { return context.device >= 0; }
  // Memory from torch for `count` elements like those of the field `like`, until the call returns.
  void* workspace(const char* like, int64_t count);

  template <class Args>
  void run(void (*Kernels::*kernel)(const Args&, const Context&), const Args& args) const {
    finish();
    if (!(kernels->*kernel)) throw std::logic_error("this backend has no such kernel");
    try {
      py::gil_scoped_release release;
      (kernels->*kernel)(args, context);
    } catch (const Interrupted&) {
      throw py::error_already_set();
    }
  }

  const Kernels* kernels;
  Context context;
  py::object result = py::none();

 private:
  py::object workspace_;
};

void define(py::module_& module, const char* name, void (*function)(Call&));

// For a dense result in host memory, before it is first written. As NumPy does for its arrays, this
// asks for 2 MB pages: faulting in small ones can take as long as a filter.
void prefer_huge_pages(const Tensor& result);

// `extension` is as for TorchLibrary.
void find_torch(const std::string& extension);
void bind_bilateral(py::module_& module);
void bind_gibbs(py::module_& module);
void bind_joint(py::module_& module);
void bind_lattice(py::module_& module);
void bind_nmf(py::module_& module);
void bind_pwd(py::module_& module);
void bind_sparse(py::module_& module);
void bind_values(py::module_& module);

}  // namespace regdeep
