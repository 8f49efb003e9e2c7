#include <cuda_runtime.h>

#include "common/kernels.h"

namespace regdeep::cuda {

REGDEEP_KERNELS(REGDEEP_DECLARE)
REGDEEP_CUDA_KERNELS(REGDEEP_DECLARE)
const Kernels kernels = {REGDEEP_KERNELS(REGDEEP_ADDRESS) REGDEEP_CPU_KERNELS(REGDEEP_ABSENT)
                             REGDEEP_CUDA_KERNELS(REGDEEP_ADDRESS)};
const int runtime_version = CUDART_VERSION;

}  // namespace regdeep::cuda
