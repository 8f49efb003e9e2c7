// Dictionary learning on a GPU: the updates of atoms, each of which depends on the one before.
#include "common/launch.cuh"
#include "sparse/args.h"

namespace regdeep::cuda {
namespace {

constexpr int kLearnThreads = 256, kLearnWarps = kLearnThreads / kWarp;
constexpr int64_t kLearnShared = kLearnWarps * sizeof(double);

// The sum over a block, in a fixed order, in every thread. It is a barrier too.
__device__ __forceinline__ double sum_over_block(double value) {
  double* const sums = shared_memory<double>();
  value = warp_sum(value);
  __syncthreads();  // the last sums have been read
  if (threadIdx.x % kWarp == 0) sums[threadIdx.x / kWarp] = value;
  __syncthreads();  // every warp's is there
  value = 0;
  for (int w = 0; w < kLearnWarps; ++w) value += sums[w];
  return value;
}

// One block. A thread owns the same features of every atom.
template <class T>
__global__ void __launch_bounds__(kLearnThreads)
    descend_panel(const __grid_constant__ DescendAtoms a) {
  T* const atoms = static_cast<T*>(a.dictionary);
  for (int64_t k = 0; k < a.atoms; ++k) {
    T* const atom = atoms + k * a.features;
    const double* const overlaps = a.gram + k * a.stride;
    const double step = overlaps[k] > kLeastCurvature ? 1 / overlaps[k] : 0;
    double squared = 0;
    for (int64_t f = threadIdx.x; f < a.features; f += kLearnThreads) {
      double pull = a.cross[k * a.features + f];
      for (int64_t i = 0; i < a.atoms; ++i) pull -= overlaps[i] * atoms[i * a.features + f];
      const T value = T(atom[f] + step * pull);
      atom[f] = a.positive ? greater(value, T(0)) : value;
      squared += double(atom[f]) * atom[f];
    }
    const T shrink = T(1 / greater(std::sqrt(sum_over_block(squared)), 1.0));
    for (int64_t f = threadIdx.x; f < a.features; f += kLearnThreads) atom[f] *= shrink;
  }
}

// The first of an atom's users in a block's part of the rows.
__device__ __forceinline__ int64_t first_user(const SweepAtoms& a, int64_t atom, int64_t part) {
  int64_t low = a.starts[atom], high = a.starts[atom + 1];
  for (const int64_t row = a.rows * part / a.parts; low < high;) {
    const int64_t middle = (low + high) / 2;
    if (a.users[middle] < row) {
      low = middle + 1;
    } else {
      high = middle;
    }
  }
  return low;
}

// Launch k turns atom k - 1 to the sum of all blocks' pulls, and then finds each block's pull on
// atom k. A block touches only its own rows of the residual, so no other wait is needed.
template <class T>
__global__ void __launch_bounds__(kLearnThreads)
    sweep_step(const __grid_constant__ SweepAtoms a, int64_t k) {
  const int64_t features = a.features, part = blockIdx.x;
  const T* const weights = static_cast<const T*>(a.weights);
  const auto room = [&](int64_t which, int64_t p) {
    return static_cast<T*>(a.workspace) + (which * a.parts + p) * features;
  };
  const auto missed = [&](int64_t i) {
    return static_cast<T*>(a.residual) + a.users[i] * features;
  };
  if (k > 0) {
    const T* const old = static_cast<const T*>(a.dictionary) + (k - 1) * features;
    T* const fresh = room(2, part);
    double squared = 0, cosine = 0;
    for (int64_t f = threadIdx.x; f < features; f += kLearnThreads) {
      T sum = 0;
      for (int64_t p = 0; p < a.parts; ++p) sum += room((k - 1) % 2, p)[f];
      fresh[f] = sum, squared += double(sum) * sum;
    }
    const double length = std::sqrt(sum_over_block(squared));
    for (int64_t f = threadIdx.x; f < features; f += kLearnThreads) {
      fresh[f] = length == 0 ? old[f] : T(fresh[f] / length);
      cosine += double(fresh[f]) * old[f];
      if (part == 0) static_cast<T*>(a.result)[(k - 1) * features + f] = fresh[f];
    }
    cosine = sum_over_block(cosine);
    if (k == a.atoms) return;  // nothing reads the residual after the last atom
    const int64_t end = first_user(a, k - 1, part + 1);
    for (int64_t i = first_user(a, k - 1, part) + threadIdx.x / kWarp; i < end; i += kLearnWarps) {
      T *const row = missed(i), product = 0;
      for (int64_t f = threadIdx.x % kWarp; f < features; f += kWarp) product += row[f] * fresh[f];
      const T weight = weights[i],
              moved = a.free_weights ? weight * T(cosine) + warp_sum(product) : weight;
      for (int64_t f = threadIdx.x % kWarp; f < features; f += kWarp) {
        row[f] += weight * old[f] - moved * fresh[f];
      }
    }
    __syncthreads();  // the rows are whole again
  }
  const int64_t begin = first_user(a, k, part), end = first_user(a, k, part + 1);
  for (int64_t f = threadIdx.x; f < features; f += kLearnThreads) {
    const T own = static_cast<const T*>(a.dictionary)[k * features + f];
    T sum = 0;
    for (int64_t i = begin; i < end; ++i) sum += weights[i] * (missed(i)[f] + weights[i] * own);
    room(k % 2, part)[f] = sum;
  }
}

}  // namespace

void descend_atoms(const DescendAtoms& args, const Context& context) {
  visit_math(args.dtype, [&](auto t) {
    launch(descend_panel<decltype(t)>, 1, dim3(kLearnThreads), kLearnShared, context, args);
  });
}

void sweep_atoms(const SweepAtoms& args, const Context& context) {
  visit_math(args.dtype, [&](auto t) {
    for (int64_t k = 0; k <= args.atoms; ++k) {
      launch(sweep_step<decltype(t)>, args.parts, dim3(kLearnThreads), kLearnShared, context, args,
             k);
    }
  });
}

}  // namespace regdeep::cuda
