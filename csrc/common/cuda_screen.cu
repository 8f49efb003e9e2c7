// Checks the range of values on a GPU.
#include "common/fault.h"
#include "common/launch.cuh"

namespace regdeep::cuda {
namespace {

constexpr int kScreenThreads = 256;

template <class T>
__global__ void __launch_bounds__(kScreenThreads) screen_values(const Screen args) {
  const T low = T(args.low), high = T(args.high);
  bool faulty = false;
  for (int64_t i = int64_t(blockIdx.x) * kScreenThreads + threadIdx.x; i < args.count;
       i += int64_t(gridDim.x) * kScreenThreads) {
    const T value = static_cast<const T*>(args.input)[i];
    const bool good = value >= low && value <= high;
    if (args.output) static_cast<T*>(args.output)[i] = !good ? T(NAN) : args.copies ? value : 0;
    faulty |= !good;
  }
  // A report crosses the bus, so a warp sends one at most.
  if (__ballot_sync(kWholeWarp, faulty) && threadIdx.x % kWarp == 0) args.fault.report();
}

}  // namespace

void screen(const Screen& args, const Context& context) {
  const int64_t blocks = lesser<int64_t>(ceil_div(args.count, kScreenThreads), 8 * context.threads);
  visit_math(args.dtype, [&](auto t) {
    launch(screen_values<decltype(t)>, blocks, dim3(kScreenThreads), 0, context, args);
  });
}

}  // namespace regdeep::cuda
