// Sparse coding on a GPU: a warp solves one signal at a time, with its lanes across the atoms.
//
// All warps read the one Gram matrix, which stays in the L2 cache. A warp's own state is small.
#include <array>

#include "common/launch.cuh"
#include "sparse/group_lasso.h"

namespace regdeep::cuda {
namespace {

constexpr int kWarps = 2;

struct WarpLanes {
  static __device__ __forceinline__ int lane() { return threadIdx.x % kWarp; }

  template <class Work>
  static __device__ __forceinline__ void each(int count, Work work) {
    __syncwarp();  // what `work` overwrites has been read
    for (int i = lane(); i < count; i += kWarp) work(i);
    __syncwarp();  // what it wrote can be read
  }

  template <class T>
  static __device__ __forceinline__ T dot(const T* a, const T* b, int count) {
    T sum = 0;
    for (int i = lane(); i < count; i += kWarp) sum += a[i] * b[i];
    return warp_sum(sum);
  }

  // Inside `each`, by one lane alone.
  template <class T>
  static __device__ __forceinline__ T squares(const T* values, int count) {
    T sum = 0;
    for (int i = 0; i < count; ++i) sum += values[i] * values[i];
    return sum;
  }

  // The first of the highest scores.
  template <class Score>
  static __device__ __forceinline__ auto best(int count, Score score) {
    using T = decltype(score(0));
    Best<T> found = {-std::numeric_limits<T>::infinity(), 0};
    for (int i = lane(); i < count; i += kWarp) {
      if (const T value = score(i); value > found.value) found = {value, i};
    }
    for (int gap = kWarp / 2; gap > 0; gap /= 2) {
      const Best<T> other = {__shfl_xor_sync(kWholeWarp, found.value, gap),
                             __shfl_xor_sync(kWholeWarp, found.index, gap)};
      if (other.value > found.value || (other.value == found.value && other.index < found.index)) {
        found = other;
      }
    }
    return found;
  }

  template <class T>
  static __device__ __forceinline__ Best<T> most_above(const T* correlation, const T* bar,
                                                       int atoms, bool positive) {
    return best(atoms, [&](int j) {
      return (positive ? correlation[j] : std::abs(correlation[j])) - bar[j];
    });
  }

  template <class T>
  static __device__ __forceinline__ void prefetch(const T*, int) {}  // other warps hide the wait

  // A lane takes four neighbouring atoms, so a warp reads 512 bytes of a row at a time.
  template <class T>
  static __device__ __forceinline__ void subtract_rows(const T* start, const T* gram, int atoms,
                                                       const int* index, const T* weight, int count,
                                                       T* result) {
    struct alignas(16) Four {
      T at[4];
    };
    each(atoms / 4, [&](int j) {
      Four sum = reinterpret_cast<const Four*>(start)[j];
#pragma unroll 4
      for (int i = 0; i < count; ++i) {
        const Four row = reinterpret_cast<const Four*>(gram + int64_t(index[i]) * atoms)[j];
#pragma unroll
        for (int k = 0; k < 4; ++k) sum.at[k] -= row.at[k] * weight[i];
      }
      reinterpret_cast<Four*>(result)[j] = sum;
    });
  }

  static __device__ __forceinline__ void multiply(const double* matrix, int stride, int rows,
                                                  int columns, const double* vector,
                                                  double* result) {
    each(rows, [&](int64_t r) {
      double sum = 0;
      for (int j = 0; j < columns; ++j) sum += matrix[r * stride + j] * vector[j];
      result[r] = sum;
    });
  }

  static __device__ __forceinline__ void multiply_transposed(const double* matrix, int stride,
                                                             int rows, int columns,
                                                             const double* vector, double* result) {
    each(columns, [&](int j) {
      double sum = 0;
      for (int64_t r = 0; r < rows; ++r) sum += matrix[r * stride + j] * vector[r];
      result[j] = sum;
    });
  }

  template <class T>
  static __device__ __forceinline__ int nonzeros(const T* dense, int atoms, int* index, T* values) {
    int count = 0;
    for (int j = lane(); j - lane() < atoms; j += kWarp) {
      const bool on = j < atoms && dense[j] != 0;
      const unsigned mask = __ballot_sync(kWholeWarp, on);
      const int at = count + __popc(mask & ((1u << lane()) - 1));
      if (on) index[at] = j, values[at] = dense[j];
      count += __popc(mask);
    }
    return count;
  }
};

template <class T, Solver kSolver>
__global__ void __launch_bounds__(kWarps* kWarp, 4)
    solve_all(const __grid_constant__ SparseCode args) {
  const int64_t worker = int64_t(blockIdx.x) * kWarps + threadIdx.x / kWarp;
  if (worker >= args.workers) return;
  char* const workspace = static_cast<char*>(args.workspace) +
                          worker * sparse_workspace_bytes(kSolver, args.atoms, args.capacity);
  for (int64_t signal = worker; signal < args.signals; signal += args.workers) {
    solve<T, WarpLanes, kSolver>(args, signal, workspace);
  }
}

}  // namespace

void sparse_code(const SparseCode& args, const Context& context) {
  visit_math(args.dtype, [&](auto t) {
    using T = decltype(t);
    const std::array kernels = {solve_all<T, Solver::kOmp>, solve_all<T, Solver::kLasso>,
                                solve_all<T, Solver::kGroupLasso>};
    launch(kernels[int(args.solver)], ceil_div(args.workers, kWarps), dim3(kWarps * kWarp), 0,
           context, args);
  });
}

}  // namespace regdeep::cuda
