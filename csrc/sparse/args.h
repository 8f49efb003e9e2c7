// Arguments of sparse coding. Every matrix is contiguous.
#pragma once

#include "common/dtype.h"

namespace regdeep {

// kSupport solves the linear system on each code's support that gives its gradient.
enum class Solver : int { kOmp, kLasso, kGroupLasso, kSupport };

// How a signal's solver ended. A short code misses OMP's tolerance. A doubtful one is not written:
// rounding in the Gram matrix may have decided it, so it needs the direct solver.
enum Outcome : std::uint8_t { kSolved, kUnfinished, kShort, kDoubtful };

// Divides each row by the power of two at its largest size, which is exact, and pads it with zeros.
struct ScaleRows {
  DType dtype;
  int64_t rows, features, width;
  const void* input;         // (rows, features)
  const std::uint8_t* mask;  // null, or (rows, features): an unknown value becomes zero
  void* result;              // (rows, width)
  double* sizes;    // (rows, 2): the divisor, and the result's squared length, or NaN if not finite
  double* lengths;  // null, or (rows): the rows' lengths, by which they are then divided instead
};

// Sparse codes, each in the first places of a row, by rising atom.
struct Codes {
  int64_t rows, capacity;
  int* counts;   // (rows)
  int* atoms;    // (rows, capacity)
  void* values;  // (rows, capacity)
};

// For each signal, minimises  z G z / 2 - c z  under a count of atoms or a penalty. Atoms and
// signals come scaled to about unit length, and codes leave in the caller's units.
struct SparseCode {
  DType dtype;
  Solver solver;
  int64_t signals;
  int64_t real_atoms, atoms;  // `atoms` and `width` are padded to multiples of 16
  int64_t features, width;
  int64_t capacity;  // the most atoms in a code, or in the group lasso's working set
  int64_t most_iterations;
  bool positive;
  bool only_doubtful;  // leaves the other signals as they are

  const void* gram;        // G, (atoms, atoms). Without it, the solver is the direct one.
  const void* dictionary;  // (atoms, width). Null if G has further terms: then nothing is doubted.
  const void* columns;     // its transpose, for the direct solver
  const void* squares;     // the squares of `columns`, if there is a mask
  const double* lengths;   // (atoms): what the atoms were divided by
  const double* penalty;   // (atoms): the weight of each |z|, not finite for a zero atom
  const double* ridge;     // null, or (atoms): an addition to G's diagonal
  const void* favour;      // null, or (atoms): OMP's weight on each correlation

  const void* input;         // (signals, width)
  const std::uint8_t* mask;  // null, or (signals, features)
  const double* sizes;       // of ScaleRows
  void* targets;             // c, (signals, atoms). The group lasso leaves its scaled codes here.

  // OMP's squared residual, or a length relative to the signal's: the residual's, or that of the
  // group lasso's subgradient. Below zero, there is none.
  double tol;
  const double* tols;  // null, or one for each signal
  bool relative;
  bool capped;  // whether `capacity` is the user's sparsity

  const int64_t* starts;  // (groups + 1): the groups are runs of atoms
  int64_t groups;
  const double* group_penalty;  // (atoms): w, for a penalty of |w z| on each group
  const double* curvature;      // one bound on G's eigenvalues

  const void* support;  // for kSupport, the codes: (signals, real_atoms)
  const void* slopes;   // and their gradients
  void* companions;     // null, or like `compact.values`: it gets the values of `support`

  void* dense;  // (signals, real_atoms), or null for `compact`
  Codes compact;
  std::uint8_t* outcomes;  // (signals)

  bool (*interrupted)();  // on the CPU, the calling thread asks this now and then
  void* workspace;        // on a GPU, sparse_workspace_bytes for each of `workers` warps
  int64_t workers;
};

constexpr int kGroupLassoArrays = 23;

// The memory that one solver needs.
REGDEEP_INLINE int64_t sparse_workspace_bytes(const SparseCode& a) {
  const int64_t side = round_up(a.capacity, 16);
  const int64_t arrays = a.solver == Solver::kGroupLasso ? kGroupLassoArrays : 4;
  return 8 * (arrays * a.atoms + 5 * a.width + side * (side + 16));
}

// result = signals dictionary^T on the CPU. Unlike a BLAS, it gives a row the same bits in any
// batch, and skips a signal's zeros.
struct Correlate {
  DType dtype;
  int64_t signals, features, atoms;
  const void *input, *dictionary;
  void* result;
};

// result = start - codes dictionary, on the CPU.
struct SubtractCodes {
  DType dtype;
  Codes codes;
  int64_t features;
  const void* dictionary;
  const void* start;  // null for zeros
  void* result;
  void*
      measures;  // null, or (rows, 3): the result's squared length, and the code's |z|_1 and |z|^2
};

// cross += codes^T rows, and gram += codes^T codes, on the CPU.
struct SumCodes {
  DType dtype, cross_dtype;
  Codes codes;
  int64_t atoms, features;
  const void* rows;
  void* cross;
  double* gram;  // may be null
};

// Lowers  tr(D^T A D) / 2 - tr(B^T D)  in each of a panel of atoms in turn, within the unit ball.
struct DescendAtoms {
  DType dtype;
  int64_t atoms, features, stride;
  bool positive;
  const double* gram;   // the panel's own block of A, whose rows are `stride` apart
  const double* cross;  // the panel's rows of B, less what the other atoms account for
  void* dictionary;     // the panel's rows of D
};

// An atom with less on the diagonal of A is not in use, and stays.
constexpr double kLeastCurvature = 1e-200;

// K-SVD's sweep: each atom in turn takes a step of the power method on what its users would miss
// without it, and the residual follows.
struct SweepAtoms {
  DType dtype;
  int64_t atoms, features, rows;
  bool free_weights;      // whether they move with the atom
  const int64_t* starts;  // (atoms + 1): each atom's run of users
  const int64_t* users;   // rows, rising in each run
  const void* weights;    // one for each user
  const void* dictionary;
  void* result;     // the new atoms
  void* residual;   // (rows, features)
  void* workspace;  // on a GPU, (3, parts, features)
  int64_t parts;
};

}  // namespace regdeep
