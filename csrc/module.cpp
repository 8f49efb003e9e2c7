// regdeep_native._C. It trusts its caller, regdeep_native._kernels, to have checked every size.
#include "common/binding.h"
#include "common/pool.h"
#include "common/processor.h"

namespace regdeep {
namespace {

std::uintptr_t address(const Kernels& kernels) {
  return reinterpret_cast<std::uintptr_t>(&kernels);
}

// The instruction sets that this CPU runs, best first.
py::dict cpu_tables() {
  py::dict tables;
#ifdef __x86_64__
  if (processor.has_avx512) tables["avx512"] = address(avx512::kernels);
  if (processor.has_avx2) tables["avx2"] = address(avx2::kernels);
#endif
  tables["baseline"] = address(baseline::kernels);
  return tables;
}

}  // namespace

PYBIND11_MODULE(_C, module) {
  const py::object path = py::module_::import("torch._C").attr("__file__");
  const std::string extension = py::bytes(py::module_::import("os").attr("fsencode")(path));
  find_torch(extension);
  module.attr("thread_pool") = pool::attach(extension);
  module.attr("cpu_tables") = cpu_tables();
#ifdef REGDEEP_WITH_CUDA
  module.attr("cuda_table") = address(cuda::kernels);
  module.attr("cuda_runtime") = cuda::runtime_version;
#else
  module.attr("cuda_table") = 0;
  module.attr("cuda_runtime") = 0;
#endif
  module.attr("cuda_note") = REGDEEP_CUDA_NOTE;
  bind_bilateral(module);
  bind_gibbs(module);
  bind_joint(module);
  bind_lattice(module);
  bind_nmf(module);
  bind_pwd(module);
  bind_sparse(module);
  bind_values(module);
}

}  // namespace regdeep
