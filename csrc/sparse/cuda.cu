// Sparse coding on a GPU: a warp solves one signal at a time, with its lanes across the atoms.
//
// All warps read the one Gram matrix, which stays in the L2 cache. A warp keeps its own state in
// shared memory if that fits, and otherwise in a workspace.
// OMP of the usual sizes first tries a block for each signal, which reads each row of G once.
#include <array>

#include "common/launch.cuh"
#include "sparse/group_lasso.h"

namespace regdeep::cuda {
namespace {

constexpr int kScalingWarps = 2;
// A solver is a block of one warp. With this many on a multiprocessor, it has 128 registers.
constexpr int kResidentSolvers = 16;

struct WarpLanes {
  struct Poll {
    __device__ __forceinline__ void operator()(int64_t) const {}
  };

  static __device__ __forceinline__ int lane() { return threadIdx.x % kWarp; }

  template <class Work>
  static __device__ __forceinline__ void each(int count, Work work) {
    __syncwarp();  // what `work` overwrites has been read
    REGDEEP_ROLLED for (int i = lane(); i < count; i += kWarp) work(i);
    __syncwarp();  // what it wrote can be read
  }
  template <class Work>
  static __device__ __forceinline__ void each_scalar(int count, Work work) {
    each(count, work);
  }

  template <class T>
  static __device__ __forceinline__ T dot(const T* a, const T* b, int count) {
    T sum = 0;
    REGDEEP_ROLLED for (int i = lane(); i < count; i += kWarp) sum += a[i] * b[i];
    return warp_sum(sum);
  }

  // Inside `each`, by one lane alone.
  template <class T>
  static __device__ __forceinline__ T squares(const T* values, int count) {
    T sum = 0;
    for (int i = 0; i < count; ++i) sum += values[i] * values[i];
    return sum;
  }

  template <class Test>
  static __device__ __forceinline__ bool any(int count, Test test) {
    bool found = false;
    REGDEEP_ROLLED for (int i = lane(); i < count; i += kWarp) found |= test(i);
    return __ballot_sync(kWholeWarp, found);
  }

  // The first of the highest scores.
  template <class Score>
  static __device__ __forceinline__ auto best(int count, Score score) {
    using T = decltype(score(0));
    Best<T> found = {-std::numeric_limits<T>::infinity(), 0};
    REGDEEP_ROLLED for (int i = lane(); i < count; i += kWarp) {
      if (const T value = score(i); value > found.value) found = {value, i};
    }
    return highest(found);
  }

  template <class T>
  static __device__ __forceinline__ Best<T> highest(Best<T> found) {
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
  static __device__ __forceinline__ Best<T> most_above(const T* correlation, const T* threshold,
                                                       int atoms, bool positive) {
    return best(atoms, [&](int j) {
      return (positive ? correlation[j] : std::abs(correlation[j])) - threshold[j];
    });
  }

  template <class T>
  static __device__ __forceinline__ T largest(const T* values, int count) {
    return best(count, [&](int i) { return std::abs(values[i]); }).value;
  }

  template <class T>
  static __device__ __forceinline__ void subtract_atoms(const T* start, const T* atoms, int width,
                                                        const int* index, const double* weight,
                                                        int count, double* result) {
    each(width, [&](int f) {
      double sum = start[f];
#pragma unroll 4
      for (int i = 0; i < count; ++i) sum -= atoms[int64_t(index[i]) * width + f] * weight[i];
      result[f] = sum;
    });
  }

  template <class T>
  static __device__ __forceinline__ void products(const double* probe, const T* atoms, int width,
                                                  const int* index, int count, double* result) {
    each(count, [&](int i) {
      const T* const atom = atoms + int64_t(index[i]) * width;
      double sum = 0;
#pragma unroll 4
      for (int f = 0; f < width; ++f) sum += probe[f] * atom[f];
      result[i] = sum;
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
#pragma unroll 4
      for (int j = 0; j < columns; ++j) sum += matrix[r * stride + j] * vector[j];
      result[r] = sum;
    });
  }

  static __device__ __forceinline__ void multiply_transposed(const double* matrix, int stride,
                                                             int rows, int columns,
                                                             const double* vector, double* result) {
    each(columns, [&](int j) {
      double sum = 0;
#pragma unroll 4
      for (int64_t r = 0; r < rows; ++r) sum += matrix[r * stride + j] * vector[r];
      result[j] = sum;
    });
  }

  template <class T>
  static __device__ __forceinline__ int nonzeros(const T* dense, int atoms, int* index, T* values) {
    int count = 0;
    REGDEEP_ROLLED for (int j = lane(); j - lane() < atoms; j += kWarp) {
      const bool on = j < atoms && dense[j] != 0;
      const unsigned mask = __ballot_sync(kWholeWarp, on);
      const int at = count + __popc(mask & ((1u << lane()) - 1));
      if (on) index[at] = j, values[at] = dense[j];
      count += __popc(mask);
    }
    __syncwarp();  // the list can be read
    return count;
  }
};

template <class T, Job kJob>
__global__ void __launch_bounds__(kWarp, kResidentSolvers)
    solve_all(const __grid_constant__ SparseCode args) {
  char* const workspace = args.workspace
                              ? static_cast<char*>(args.workspace) + blockIdx.x * args.layout.bytes
                              : shared_memory<char>();
  WarpLanes::Poll poll;
  for (int64_t signal = blockIdx.x; signal < args.signals; signal += gridDim.x) {
    solve<T, WarpLanes, kJob>(args, signal, workspace, poll);
  }
}

// Solves the signals whose codes have up to `most` atoms, and defers the others.
void launch_solvers(SparseCode args, int64_t most, const Context& context) {
  args.layout = sparse_layout(args, most, kWarpPadding);
  const int64_t bytes = args.layout.bytes;
  const bool shared = bytes <= kSolverShared;
  if (shared) args.workspace = nullptr;
  const int64_t blocks = lesser(args.signals, shared ? 1 << 16 : args.workspace_bytes / bytes);
  visit_math(args.dtype, [&](auto t) {
    using T = decltype(t);
    const std::array kernels = {solve_all<T, Job::kSearch>, solve_all<T, Job::kDirectSearch>,
                                solve_all<T, Job::kSupport>, solve_all<T, Job::kDirectSupport>,
                                solve_all<T, Job::kGroups>};
    launch(kernels[int(job_of(args))], blocks, dim3(kWarp), shared ? bytes : 0, context, args);
  });
}

// A round for signals that get their rows of G one by one. Each keeps its workspace throughout.
template <class T>
__global__ void __launch_bounds__(kWarp) resume_all(const __grid_constant__ SparseCode args) {
  const int64_t signal = blockIdx.x;
  if (args.round > 0 && args.outcomes[signal] != kDeferred) return;
  char* const workspace = static_cast<char*>(args.workspace) + signal * args.layout.bytes;
  WarpLanes::Poll poll;
  ActiveSet<T, WarpLanes, false, true>(args, signal, workspace, poll).resume();
}

template <class T>
__global__ void scale_all_rows(const __grid_constant__ ScaleRows args) {
  const int64_t row = int64_t(blockIdx.x) * kScalingWarps + threadIdx.x / kWarp;
  if (row < args.rows) scale_row<T, WarpLanes>(args, row);
}

constexpr int kPursuitAtoms = 1024, kPursuitSteps = kWarp;

struct Pursuit {
  Best<float> tops[kWarp];                     // of each warp
  float factor[kPursuitSteps][kPursuitSteps];  // Cholesky's, with the inverse of its diagonal
  float along[kPursuitSteps];                  // the signal's part along each direction
  float code[kPursuitSteps];
  int members[kPursuitSteps];
};

// OMP with a thread for each atom. Its registers hold the atom's products with an orthonormal basis
// of the chosen ones, so a step reads one row of G. Whatever is not a plain case is deferred.
// The inner loops have constant bounds, without which nvcc moves that basis to local memory.
__global__ void __launch_bounds__(kPursuitAtoms)
    pursue_in_registers(const __grid_constant__ SparseCode a) {
  constexpr float kEpsilon = std::numeric_limits<float>::epsilon();
  Pursuit& s = *shared_memory<Pursuit>();
  const int j = threadIdx.x, atoms = int(a.atoms);
  const int64_t signal = blockIdx.x;
  const float squared = float(a.sizes[2 * signal + 1]), goal = float(squared_goal(a, signal));
  const float noise = 16 * kEpsilon * std::sqrt(squared), slack = 256 * kEpsilon * squared;
  const float* const gram = static_cast<const float*>(a.gram);
  bool open = j < atoms && a.penalty[j] < kBarred;
  float correlation = open ? static_cast<const float*>(a.targets)[signal * atoms + j] : 0;
  float distance = open ? gram[j * atoms + j] : 0, error = squared, basis[kPursuitSteps];
  int count = 0;

#pragma unroll
  for (int k = 0; k < kPursuitSteps; ++k) {
    if (k == a.capacity || !(error > goal + slack)) break;
    const Best<float> own = WarpLanes::highest<float>({open ? std::abs(correlation) : -1, j});
    if (WarpLanes::lane() == 0) s.tops[j / kWarp] = own;
    __syncthreads();  // every warp has offered its best
    const bool offered = WarpLanes::lane() < int(blockDim.x) / kWarp;
    const Best<float> best =
        WarpLanes::highest(offered ? s.tops[WarpLanes::lane()] : Best<float>{-1, 0});
    if (!(best.value > noise)) break;
    float product = j < atoms ? gram[best.index * atoms + j] : 0;
    if (j == best.index) {
#pragma unroll
      for (int i = 0; i < kPursuitSteps; ++i) {
        if (i < k) s.factor[k][i] = basis[i];
      }
      const float inverse = 1 / std::sqrt(greater(distance, kEpsilon));
      s.factor[k][k] = inverse, s.along[k] = correlation * inverse, s.members[k] = j;
      open = false;
    }
    __syncthreads();  // the new row of the factor is there
#pragma unroll
    for (int i = 0; i < kPursuitSteps; ++i) {
      if (i < k) product -= s.factor[k][i] * basis[i];
    }
    basis[k] = product * s.factor[k][k];
    correlation -= s.along[k] * basis[k];
    distance -= basis[k] * basis[k];
    error -= s.along[k] * s.along[k];
    count = k + 1;
  }
  if (j >= kWarp) return;

  // Lane j finds column j of the factor's inverse M. The code is M^T along.
  float value = 0, trace = 0;
#pragma unroll
  for (int k = 0; k < kPursuitSteps; ++k) {
    if (k == count) break;
    float entry = k == j;
#pragma unroll
    for (int i = 0; i < kPursuitSteps; ++i) {
      if (i < k) entry -= s.factor[k][i] * basis[i];
    }
    basis[k] = entry * s.factor[k][k];
    value += basis[k] * s.along[k], trace += basis[k] * basis[k];
  }
  const float doubt = 8 * kEpsilon * (squared + warp_sum(value * value));
  const bool ended = (a.capped && count == a.capacity) || error + doubt <= goal;
  const bool solved = warp_sum(trace) * kEpsilon <= kMostError && ended;
  s.code[j] = value;
  __syncwarp();  // the code can be read
  conclude<float, WarpLanes>(a, signal, solved ? kSolved : kDeferred, s.members, count, [&](int i) {
    return s.code[i] / a.lengths[s.members[i]] * a.sizes[2 * signal];
  });
}

}  // namespace

void sparse_code(const SparseCode& given, const Context& context) {
  SparseCode args = given;
  if (args.most_slots) {
    return visit_math(args.dtype, [&](auto t) {
      launch(resume_all<decltype(t)>, args.signals, dim3(kWarp), 0, context, args);
    });
  }
  const bool fixed_length = args.solver == Solver::kOmp && args.tol < 0 && !args.tols;
  if (args.solver == Solver::kOmp && args.gram && args.dtype == DType::kFloat32 && !args.positive &&
      !args.preference && args.atoms <= kPursuitAtoms &&
      (args.capacity <= kPursuitSteps || !fixed_length)) {
    launch(pursue_in_registers, args.signals, dim3(unsigned(round_up(args.atoms, kWarp))),
           sizeof(Pursuit), context, args);
    args.only = kDeferred;
  }
  // The factor grows with the square of a code's atoms, and most codes have far fewer than they
  // may. So the first launches run many small solvers, and only the last has full-sized ones.
  if (args.solver != Solver::kGroupLasso && !fixed_length &&
      sparse_layout(args, args.capacity, kWarpPadding).bytes > kSolverShared) {
    for (const int64_t most : {32, 128}) {
      if (most >= args.capacity) break;
      launch_solvers(args, most, context);
      args.only = kDeferred;
    }
  }
  launch_solvers(args, args.capacity, context);
}

void scale_rows(const ScaleRows& args, const Context& context) {
  visit_math(args.dtype, [&](auto t) {
    launch(scale_all_rows<decltype(t)>, ceil_div(args.rows, kScalingWarps),
           dim3(kScalingWarps * kWarp), 0, context, args);
  });
}

}  // namespace regdeep::cuda
