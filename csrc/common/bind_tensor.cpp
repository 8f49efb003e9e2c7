// Reads tensors through the C functions of torch's stable ABI, in the library that torch has
// loaded. They take a third of the time of DLPack's exchange table, which torch has only from 2.10
// on.
#include "common/system.h"
#include "common/tensor.h"

namespace regdeep {
namespace {

class StableAbi {
 public:
  template <class T>
  using Getter = std::int32_t (*)(const void* handle, T* result);  // returns 0 on success

  Getter<void*> data;
  Getter<int64_t> ndim;
  Getter<const int64_t*> size, stride;
  Getter<std::int32_t> dtype, device_type, device_index;
  Getter<std::int32_t> layout;  // null in torch 2.8, where Python is asked
  py::handle strided_object;
  std::int32_t strided, dtypes[int(DType::kOther)];
  PyTypeObject *tensor_type, *parameter_type;
  std::size_t handle_offset;

  explicit StableAbi(const std::string& extension) : library_(extension, "aoti_torch_get_dim") {
    const py::module_ torch = py::module_::import("torch");
    find(data, "get_data_ptr"), find(ndim, "get_dim");
    find(size, "get_sizes"), find(stride, "get_strides");
    find(dtype, "get_dtype");
    library_.find(layout, "aoti_torch_get_layout");
    strided_object = py::object(torch.attr("strided")).release();
    find(device_type, "get_device_type"), find(device_index, "get_device_index");
    strided = constant("layout_strided");
    int next = 0;  // in the order of DType
    for (const char* name :
         {"float32", "float64", "float16", "bfloat16", "uint8", "uint16", "int64"}) {
      dtypes[next++] = constant(std::string("dtype_") + name);
    }
    const auto keep = [](py::object t) {
      return reinterpret_cast<PyTypeObject*>(t.release().ptr());
    };
    tensor_type = keep(torch.attr("Tensor"));
    parameter_type = keep(torch.attr("nn").attr("Parameter"));
    handle_offset = find_handle(torch.attr("empty")(0, py::arg("device") = "cpu"));
  }

  bool is_tensor(py::handle object) const {
    return Py_TYPE(object.ptr()) == parameter_type || PyObject_TypeCheck(object.ptr(), tensor_type);
  }

  bool is_strided(Handle tensor) const {
    if (!layout) return py::getattr(tensor.object, "layout").is(strided_object);
    std::int32_t found;
    return layout(tensor.address, &found) == 0 && found == strided;
  }

 private:
  template <class Function>
  void find(Function& function, const std::string& name) const {
    if (!library_.find(function, "aoti_torch_" + name)) {
      throw py::import_error("regdeep_native needs torch 2.8 or later");
    }
  }

  std::int32_t constant(const std::string& name) const {
    std::int32_t (*get)();
    find(get, name);
    return get();
  }

  // A handle is the address of an at::Tensor, which is one pointer: the one that `_cdata` shows. No
  // public call gives the handle of a Python tensor, so its place in the object is looked up once.
  std::size_t find_handle(const py::object& sample) const {
    const auto wanted = sample.attr("_cdata").cast<std::uintptr_t>();
    const auto* words = reinterpret_cast<const std::uintptr_t*>(sample.ptr());
    for (std::size_t i = 0; i < tensor_type->tp_basicsize / sizeof wanted; ++i) {
      if (words[i] == wanted) return i * sizeof wanted;
    }
    throw py::import_error("regdeep_native cannot read this torch's tensors. Upgrade it.");
  }

  const TorchLibrary library_;
};

const StableAbi* abi = nullptr;

}  // namespace

void find_torch(const std::string& extension) { abi = new StableAbi(extension); }

Handle::Handle(py::handle object) : object(object) {
  if (!object || !abi->is_tensor(object)) return;
  address = reinterpret_cast<const char*>(object.ptr()) + abi->handle_offset;
}

void Handle::prefetch() const {
  if (!address) return;
  const char* const tensor = *static_cast<const char* const*>(address);
  for (int byte = 0; byte < 256; byte += 64) __builtin_prefetch(tensor + byte);
}

// The storage follows the vtable and the reference counts. Were that wrong, only the hint would be.
void Handle::prefetch_storage() const {
  if (!address) return;
  const char* const storage = (*static_cast<const char* const* const*>(address))[2];
  __builtin_prefetch(storage), __builtin_prefetch(storage + 64);
}

bool Handle::is_subclass() const {
  const PyTypeObject* const type = address ? Py_TYPE(object.ptr()) : abi->tensor_type;
  return type != abi->parameter_type && type != abi->tensor_type;
}

bool Handle::is_parameter() const {
  return py::isinstance(object, reinterpret_cast<PyObject*>(abi->parameter_type));
}

bool Tensor::read(Handle tensor) {
  const void* const handle = tensor.address;
  if (!handle) return false;
  std::int32_t type, device_type, device_index;
  if (!abi->is_strided(tensor) || abi->data(handle, &data) || abi->ndim(handle, &ndim) ||
      abi->size(handle, &size) || abi->stride(handle, &stride) || abi->dtype(handle, &type) ||
      abi->device_type(handle, &device_type) || abi->device_index(handle, &device_index)) {
    return false;
  }
  device = int64_t(device_type) * 65536 + device_index;
  int known = 0;
  while (known < int(DType::kOther) && abi->dtypes[known] != type) ++known;
  dtype = DType(known);
  return data || numel() == 0;
}

}  // namespace regdeep
