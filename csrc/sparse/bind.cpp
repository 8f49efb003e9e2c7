#include "common/binding.h"
#include "sparse/args.h"

namespace regdeep {
namespace {

// A GPU's warps share this much workspace, or take what one needs.
constexpr int64_t kWorkspaceBytes = 1 << 28, kMostWarps = 8192;
// In K-SVD's sweep, a block owns a part of the rows.
constexpr int64_t kRowsInAPart = 128, kMostParts = 64;

// Runs Python's signal handlers. One that raises leaves its exception set.
bool python_is_interrupted() {
  const py::gil_scoped_acquire lock;
  return PyErr_CheckSignals() != 0;
}

// From a _kernels.Codes, or None.
Codes read_codes(Call& call, const char* name) {
  const py::handle given = call[name];
  if (given.is_none()) return {};
  Fields fields(given);
  const Tensor atoms = fields.tensor("atoms");
  return {atoms.size[0], atoms.size[1], fields.data<int>("counts"), atoms.as<int>(),
          fields.data("values")};
}

void scale_rows(Call& call) {
  const Tensor input = call.tensor("input"), result = call.tensor("result");
  ScaleRows args = {};
  args.dtype = input.dtype;
  args.rows = input.size[0];
  args.features = input.size[1];
  args.width = result.size[1];
  args.input = input.data;
  args.result = result.data;
  args.mask = call.data<const std::uint8_t>("mask");
  args.sizes = call.data<double>("sizes");
  args.lengths = call.data<double>("lengths");
  call.run(&Kernels::scale_rows, args);
}

// From a _kernels._coder.Problem: what all signals share.
SparseCode read_problem(py::handle source) {
  Fields problem(source);
  SparseCode args = {};
  args.solver = problem.choice<Solver>("solver");
  args.real_atoms = problem.integer("real_atoms");
  args.features = problem.integer("features");
  args.atoms = round_up(args.real_atoms, 16);
  args.width = round_up(args.features, 16);
  args.capacity = problem.integer("capacity");
  args.most_iterations = problem.integer("most_iterations");
  args.positive = problem.flag("positive");
  args.tol = problem.real("tol");
  args.relative = problem.flag("relative");
  args.capped = problem.flag("capped");
  args.lengths = problem.data<const double>("lengths");
  args.penalty = problem.data<const double>("penalty");
  args.ridge = problem.data<const double>("ridge");
  args.favour = problem.data("favour");
  const Tensor starts = problem.tensor("starts");
  args.starts = starts.as<const int64_t>();
  args.groups = starts.given() ? starts.size[0] - 1 : 0;
  args.group_penalty = problem.data<const double>("group_penalty");
  problem.finish();
  return args;
}

void sparse_code(Call& call) {
  SparseCode args = read_problem(call["problem"]);
  args.compact = read_codes(call, "compact");
  const Tensor gram = call.tensor("gram"), dictionary = call.tensor("dictionary");
  const Tensor outcomes = call.tensor("outcomes");
  args.dtype = gram.given() ? gram.dtype : dictionary.dtype;
  args.signals = outcomes.size[0];
  args.gram = gram.data;
  args.dictionary = dictionary.data;
  args.outcomes = outcomes.as<std::uint8_t>();
  args.only_doubtful = call.flag("only_doubtful");
  args.columns = call.data("columns");
  args.squares = call.data("squares");
  args.curvature = call.data<const double>("curvature");
  args.input = call.data("input");
  args.mask = call.data<const std::uint8_t>("mask");
  args.sizes = call.data<const double>("sizes");
  args.targets = call.data("targets");
  args.tols = call.data<const double>("tols");
  args.support = call.data("support");
  args.slopes = call.data("slopes");
  args.companions = call.data("companions");
  args.dense = call.data("dense");
  if (call.on_gpu()) {
    const int64_t each = sparse_workspace_bytes(args);
    args.workers =
        greater<int64_t>(1, lesser(lesser(args.signals, kMostWarps), kWorkspaceBytes / each));
    args.workspace = call.workspace("outcomes", args.workers * each);
  } else {
    args.interrupted = python_is_interrupted;
  }
  call.run(&Kernels::sparse_code, args);
  if (PyErr_Occurred()) throw py::error_already_set();
}

void subtract_codes(Call& call) {
  SubtractCodes args = {};
  args.codes = read_codes(call, "codes");
  const Tensor dictionary = call.tensor("dictionary");
  args.dtype = dictionary.dtype;
  args.features = dictionary.size[1];
  args.dictionary = dictionary.data;
  args.start = call.data("start");
  args.measures = call.data("measures");
  args.result = call.data("result");
  call.run(&Kernels::subtract_codes, args);
}

void sum_codes(Call& call) {
  SumCodes args = {};
  args.codes = read_codes(call, "codes");
  const Tensor rows = call.tensor("rows"), cross = call.tensor("cross");
  args.dtype = rows.dtype;
  args.cross_dtype = cross.dtype;
  args.atoms = cross.size[0];
  args.features = cross.size[1];
  args.rows = rows.data;
  args.cross = cross.data;
  args.gram = call.data<double>("gram");
  call.run(&Kernels::sum_codes, args);
}

void descend_atoms(Call& call) {
  const Tensor gram = call.tensor("gram"), dictionary = call.tensor("dictionary");
  DescendAtoms args = {};
  args.atoms = dictionary.size[0];
  args.features = dictionary.size[1];
  args.stride = gram.stride[0];
  args.gram = gram.as<const double>();
  args.dictionary = dictionary.data;
  args.dtype = dictionary.dtype;
  args.cross = call.data<const double>("cross");
  args.positive = call.flag("positive");
  call.run(&Kernels::descend_atoms, args);
}

void sweep_atoms(Call& call) {
  const Tensor dictionary = call.tensor("dictionary"), residual = call.tensor("residual");
  SweepAtoms args = {};
  args.dtype = dictionary.dtype;
  args.atoms = dictionary.size[0];
  args.features = dictionary.size[1];
  args.rows = residual.size[0];
  args.dictionary = dictionary.data;
  args.residual = residual.data;
  args.free_weights = call.flag("free_weights");
  args.starts = call.data<const int64_t>("starts");
  args.users = call.data<const int64_t>("users");
  args.weights = call.data("weights");
  args.result = call.data("result");
  if (call.on_gpu()) {
    args.parts = lesser<int64_t>(1 + args.rows / kRowsInAPart, kMostParts);
    args.workspace = call.workspace("dictionary", 3 * args.parts * args.features);
  }
  call.run(&Kernels::sweep_atoms, args);
}

void correlate(Call& call) {
  const Tensor input = call.tensor("input"), dictionary = call.tensor("dictionary");
  Correlate args = {};
  args.dtype = input.dtype;
  args.signals = input.size[0];
  args.features = input.size[1];
  args.atoms = dictionary.size[0];
  args.input = input.data;
  args.dictionary = dictionary.data;
  args.result = call.data("result");
  call.run(&Kernels::correlate, args);
}

}  // namespace

void bind_sparse(py::module_& module) {
  py::enum_<Solver>(module, "Solver")
      .value("omp", Solver::kOmp)
      .value("lasso", Solver::kLasso)
      .value("group_lasso", Solver::kGroupLasso)
      .value("support", Solver::kSupport);
  define(module, "scale_rows", scale_rows);
  define(module, "sparse_code", sparse_code);
  define(module, "correlate", correlate);
  define(module, "subtract_codes", subtract_codes);
  define(module, "sum_codes", sum_codes);
  define(module, "descend_atoms", descend_atoms);
  define(module, "sweep_atoms", sweep_atoms);
}

}  // namespace regdeep
