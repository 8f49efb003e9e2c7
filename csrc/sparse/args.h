// Arguments of sparse coding. Every matrix is contiguous.
#pragma once

#include "common/dtype.h"

namespace regdeep {

enum class Solver : int { kOmp, kLasso, kGroupLasso };

// For each signal, minimises  z G z / 2 - c z  under a count of atoms or a penalty. The caller
// scales atoms and signals to about unit length.
struct SparseCode {
  DType dtype;
  Solver solver;
  int64_t signals, atoms;  // `atoms` is a multiple of 16
  int64_t capacity;        // the most atoms in a code, or in the group lasso's working set
  bool positive;
  const void* gram;     // G, (atoms, atoms)
  const void* penalty;  // (atoms): the weight of each |z|
  // (signals, 3): the squared length, a factor on all penalties, and the goal. That is the squared
  // residual for OMP, and the size of a subgradient for the group lasso.
  const double* terms;
  const int64_t* starts;  // (groups + 1): the groups are runs of atoms
  int64_t groups;
  double group_penalty;
  const double* curvature;  // one bound on G's eigenvalues
  int64_t most_iterations;
  void* codes;               // (signals, atoms): c, which z replaces
  std::uint8_t* unfinished;  // (signals): whether the iterations ran out
  void* workspace;           // on a GPU, sparse_workspace_bytes for each of `workers` warps
  int64_t workers;
};

constexpr int kGroupLassoArrays = 20;

// The memory that one solver needs.
REGDEEP_INLINE int64_t sparse_workspace_bytes(Solver solver, int64_t atoms, int64_t capacity) {
  const int64_t side = round_up(capacity, 16);
  return 8 * ((solver == Solver::kGroupLasso ? kGroupLassoArrays : 2) * atoms + side * (side + 6));
}

// result = signals dictionary^T on the CPU. Unlike a BLAS, it gives a row the same bits in any
// batch, and skips a signal's zeros.
struct Correlate {
  DType dtype;
  int64_t signals, features, atoms;
  const void *input, *dictionary;
  void* result;
};

}  // namespace regdeep
