#include "common/binding.h"
#include "sparse/args.h"

namespace regdeep {
namespace {

// A GPU's warps share this much workspace, or take what one needs.
constexpr int64_t kWorkspaceBytes = 1 << 28, kMostWarps = 8192;

void sparse_code(Call& call) {
  const Tensor gram = call.tensor("gram"), codes = call.tensor("codes");
  const Tensor starts = call.tensor("starts");
  SparseCode args = {};
  args.dtype = gram.dtype;
  args.solver = call.choice<Solver>("solver");
  args.signals = codes.size[0];
  args.atoms = gram.size[0];
  args.capacity = call.integer("capacity");
  args.positive = call.flag("positive");
  args.gram = gram.data;
  args.penalty = call.data("penalty");
  args.terms = call.data<const double>("terms");
  args.starts = starts.as<const int64_t>();
  args.groups = starts.given() ? starts.size[0] - 1 : 0;
  args.group_penalty = call.real("group_penalty");
  args.curvature = call.data<const double>("curvature");
  args.most_iterations = call.integer("most_iterations");
  args.codes = codes.data;
  args.unfinished = call.data<std::uint8_t>("unfinished");
  if (call.on_gpu()) {
    const int64_t each = sparse_workspace_bytes(args.solver, args.atoms, args.capacity);
    args.workers =
        greater<int64_t>(1, lesser(lesser(args.signals, kMostWarps), kWorkspaceBytes / each));
    args.workspace = call.workspace("unfinished", args.workers * each);
  }
  call.run(&Kernels::sparse_code, args);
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
      .value("group_lasso", Solver::kGroupLasso);
  define(module, "sparse_code", sparse_code);
  define(module, "correlate", correlate);
}

}  // namespace regdeep
