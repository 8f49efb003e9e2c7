// Reads and checks the tensors of an optimizer step. In Python that would take longer than the
// step.
#include <algorithm>
#include <cmath>
#include <vector>

#include "common/binding.h"
#include "pwd/args.h"

namespace regdeep {
namespace {

// Thrown for anything that the kernel cannot take as it is. Python then converts it, or says why
// not.
struct Misfit {};

bool is_dense(const Tensor& t) {
  int64_t span = 1;
  int d = t.ndim - 1;
  for (; d >= 0 && (t.size[d] == 1 || t.stride[d] == span); --d) span *= t.size[d];
  // Otherwise the dimensions are permuted: each must start where those before it end.
  for (const int64_t count = t.numel(); d >= 0 && span < count;) {
    int next = 0;
    while (next < t.ndim && (t.size[next] == 1 || t.stride[next] != span)) ++next;
    if (next == t.ndim) return false;
    span *= t.size[next];
  }
  return true;
}

int64_t element_bytes(DType dtype) {
  return dtype == DType::kFloat32 ? 4 : dtype == DType::kFloat64 || dtype == DType::kInt64 ? 8 : 2;
}

// Finds states in an optimizer's dict. A tensor's hash is a Python call, but the dict is usually in
// the order of the parameters.
class StateFinder {
 public:
  // The state of `param` if it is next in the dict, and otherwise null.
  py::handle next(py::handle states, py::handle param) {
    PyObject *owner, *state;
    Py_ssize_t after = place_;
    if (!PyDict_Next(states.ptr(), &after, &owner, &state) || owner != param.ptr()) return nullptr;
    place_ = after;
    return state;
  }

 private:
  Py_ssize_t place_ = 0;
};

class TableBuilder {
 public:
  TableBuilder(Rule rule, const Tensor& clock, bool unscales)
      : rule_(rule), clock_(clock), unscales_(unscales) {}

  std::vector<StepGroup> groups;
  std::vector<StepTensor> tensors;
  std::vector<py::handle> written;

  Scalar scalar(py::handle value, double absent) const {
    if (value.is_none()) return {absent, nullptr, false};
    if (PyFloat_Check(value.ptr())) return {value.cast<double>(), nullptr, false};
    const Tensor t = read(value);
    if (t.numel() != 1 || (t.dtype != DType::kFloat32 && t.dtype != DType::kFloat64))
      throw Misfit();
    return {0, t.data, t.dtype == DType::kFloat64};
  }

  // `group` is a _kernels.Group.
  void add_group(Fields group) {
    Fields settings(group["settings"]);
    StepGroup g = {};
    g.lr = scalar(settings["lr"], 0);
    g.weight_decay = settings.real("weight_decay");
    g.momentum = settings.real("momentum");
    g.gain = settings.real("gain");
    g.beta2 = settings.real("beta2");
    g.eps = settings.real("eps");
    g.nesterov = settings.flag("nesterov");
    g.maximize = settings.flag("maximize");
    const bool amsgrad = settings.flag("amsgrad");
    g.pwd_beta = settings.real("beta");
    g.pwd_period = settings.integer("period");
    const bool decays_frozen = settings.flag("decays_frozen");
    settings.finish();
    g.log_momentum = std::log(g.momentum);
    g.log_beta2 = std::log(g.beta2);

    const py::list params = group["params"].cast<py::object>();
    const py::handle grads = group["grads"], states = group["states"];
    const bool by_param = PyDict_Check(states.ptr());
    const auto fits = [&](py::handle list) {
      return PyList_Check(list.ptr()) && py::len(list) == params.size();
    };
    if (g.pwd_period < 1 || groups.size() >= 1 << 24 || !(grads.is_none() || fits(grads)) ||
        !(by_param || fits(states)))
      throw Misfit();
    if (groups.empty()) tensors.reserve(params.size()), extents_.reserve(params.size());
    // A model's tensors do not fit the cache, so a few are asked for before any of them is read.
    Member members[16];
    for (size_t i = 0; i < params.size();) {
      size_t count = 0;
      for (; count < std::size(members) && i < params.size(); ++i) {
        Member& m = members[count] = {};
        m.param = PyList_GET_ITEM(params.ptr(), i);
        if (i + 4 < params.size()) {
          __builtin_prefetch(PyList_GET_ITEM(params.ptr(), i + 4));
          Handle(PyList_GET_ITEM(params.ptr(), i + 2)).prefetch();
        }
        m.grad = grads.is_none() ? Handle::gradient(m.param, m.owner)
                                 : Handle(PyList_GET_ITEM(grads.ptr(), i));
        py::handle state =
            by_param ? finder_.next(states, m.param) : PyList_GET_ITEM(states.ptr(), i);
        if (!m.grad &&
            (g.pwd_beta == 1 || !(decays_frozen || m.param.attr("requires_grad").cast<bool>())))
          continue;
        if (!state) state = PyDict_GetItem(states.ptr(), m.param.ptr());
        __builtin_prefetch((m.state = state).ptr());
        m.grad.prefetch();
        ++count;
      }
      const auto each = [&](auto visit) { std::for_each_n(members, count, visit); };
      each([&](Member& m) { find_state(m); });
      each([](const Member& m) {
        for (const Handle state : {m.step, m.first, m.second}) state.prefetch();
        Handle(m.param).prefetch_storage(), m.grad.prefetch_storage();
      });
      each([](const Member& m) {
        for (const Handle state : {m.step, m.first, m.second}) state.prefetch_storage();
      });
      each([&](const Member& m) { add_tensor(m, g.momentum != 0, amsgrad); });
    }
    groups.push_back(g);
  }

  // Threads would race on memory that two of the written tensors share.
  void refuse_overlap() {
    std::sort(extents_.begin(), extents_.end());
    for (size_t i = 1; i < extents_.size(); ++i) {
      if (extents_[i].first < extents_[i - 1].second) throw Misfit();
    }
  }

 private:
  Tensor read(Handle object) const {
    Tensor t;
    if (!t.read(object) || t.dtype == DType::kOther || t.dtype == DType::kUInt8) throw Misfit();
    if (t.device != clock_.device) throw Misfit();
    if (reinterpret_cast<std::uintptr_t>(t.data) & (element_bytes(t.dtype) - 1)) throw Misfit();
    return t;
  }

  void* like(const Tensor& param, Handle object, DType dtype) const {
    const Tensor t = read(object);
    if (t.dtype != dtype || t.ndim != param.ndim) throw Misfit();
    for (int d = 0; d < t.ndim; ++d) {
      if (t.size[d] != param.size[d] || (t.size[d] > 1 && t.stride[d] != param.stride[d]))
        throw Misfit();
    }
    return t.data;
  }

  // The tensors of one parameter. Those that its state lacks are null.
  struct Member {
    py::handle param;
    Handle grad;
    py::object owner;
    py::handle state, step, first, second, peak, residual;
  };

  void find_state(Member& m) const {
    if (!m.state || !PyDict_Check(m.state.ptr())) return;
    const py::str& first = rule_ == Rule::kDecay ? keys_.anchor
                           : rule_ == Rule::kSgd ? keys_.buffer
                                                 : keys_.mean;
    const std::pair<PyObject*, py::handle*> places[] = {{keys_.step.ptr(), &m.step},
                                                        {first.ptr(), &m.first},
                                                        {keys_.square.ptr(), &m.second},
                                                        {keys_.peak.ptr(), &m.peak},
                                                        {keys_.residual.ptr(), &m.residual}};
    // A key is one of our interned strings, unless it came from a file.
    Py_ssize_t left = PyDict_GET_SIZE(m.state.ptr()), at = 0;
    PyObject *key, *value;
    for (Py_ssize_t n = left; n > 0 && PyDict_Next(m.state.ptr(), &at, &key, &value); --n) {
      __builtin_prefetch(value);
      for (const auto& [name, place] : places) {
        if (key == name) *place = value, --left;
      }
    }
    if (left == 0) return;
    for (const auto& [name, place] : places) *place = PyDict_GetItem(m.state.ptr(), name);
  }

  void add_tensor(const Member& m, bool momentum, bool amsgrad) {
    const Tensor p = read(m.param);
    const DType dtype = p.dtype, math = dtype == DType::kFloat64 ? dtype : DType::kFloat32;
    if (dtype == DType::kInt64) throw Misfit();
    const int64_t size = p.numel();
    if (size == 0) return;
    if (!is_dense(p)) throw Misfit();

    StepTensor& t = tensors.emplace_back();
    t.size = size;
    t.group = groups.size();
    t.dtype = dtype;
    t.param = p.data;
    if (dtype != math) t.residual = static_cast<float*>(like(p, m.residual, math));
    if (rule_ == Rule::kDecay) {
      if (m.first) t.first = like(p, m.first, math);
    } else if (m.grad) {
      t.grad = like(p, m.grad, dtype);
      if (rule_ == Rule::kAdamW || momentum) t.first = like(p, m.first, math);
      if (rule_ == Rule::kAdamW) t.second = like(p, m.second, math);
      if (rule_ == Rule::kAdamW && amsgrad) t.peak = like(p, m.peak, math);
      if (t.first) {
        const Tensor step = read(m.step);
        if (step.dtype != DType::kFloat32 || step.numel() != 1) throw Misfit();
        t.step = step.as<float>();
      }
    }
    const auto writes = [&](py::handle tensor, const void* data) {
      written.push_back(tensor);
      const auto start = reinterpret_cast<std::uintptr_t>(data);
      extents_.emplace_back(start, start + size * element_bytes(dtype));
    };
    writes(m.param, t.param);
    if (unscales_ && t.grad) writes(gradients_.emplace_back(m.param.attr("grad")), t.grad);
  }

  struct Keys {
    static py::str interned(const char* name) {
      return py::reinterpret_steal<py::str>(PyUnicode_InternFromString(name));
    }
    py::str step = interned("step"), buffer = interned("momentum_buffer"),
            mean = interned("exp_avg"), square = interned("exp_avg_sq"),
            peak = interned("max_exp_avg_sq"), residual = interned("residual"),
            anchor = interned("anchor");
  };

  const Rule rule_;
  const Tensor clock_;
  const bool unscales_;
  const Keys keys_;
  std::vector<py::object> gradients_;
  StateFinder finder_;
  std::vector<std::pair<std::uintptr_t, std::uintptr_t>> extents_;
};

// Returns True, or None, with nothing changed, for a misfit.
void optimizer_step(Call& call) {
  OptimizerStep step = {};
  step.rule = call.choice<Rule>("rule");
  Tensor clock;
  if (!clock.read(call["clock"]) || clock.dtype != DType::kInt64 || clock.ndim != 1 ||
      clock.size[0] != 2 || clock.stride[0] != 1)
    return;
  step.advance = call.flag("advance");
  // The call that finishes an update has the parameters' own gradients, and not copies.
  step.unscales = step.advance && !call["grad_scale"].is_none();
  TableBuilder table(step.rule, clock, step.unscales);
  try {
    for (py::handle group : call["groups"]) table.add_group(Fields(group));
    table.refuse_overlap();
    step.grad_scale = table.scalar(call["grad_scale"], 1);
    step.found_inf = table.scalar(call["found_inf"], 0);
  } catch (const Misfit&) {
    return;
  }
  step.groups = table.groups.data();
  step.tensors = table.tensors.data();
  step.group_count = table.groups.size();
  step.tensor_count = table.tensors.size();
  step.clock = clock.as<int64_t>();
  step.lr_fault = call.fault("lr_fault");
  if (call.on_gpu() && table_words(step) > kLongWords) {
    step.workspace = call.workspace("clock", table_words(step));
  }
  assign_chunks(table.tensors.data(), step);
  increment_versions(table.written);
  call.run(&Kernels::optimizer_step, step);
  call.result = py::bool_(true);
}

// (tensor, begin, end) of every chunk, for tensors of these sizes.
py::list step_chunks(const py::list& sizes) {
  std::vector<StepTensor> tensors(sizes.size());
  for (size_t t = 0; t < sizes.size(); ++t) tensors[t].size = sizes[t].cast<int64_t>();
  OptimizerStep step = {};
  step.tensor_count = sizes.size();
  assign_chunks(tensors.data(), step);
  py::list chunks;
  for (int64_t chunk = 0; chunk < step.chunk_count; ++chunk) {
    const Span span = find_span(
        step, [&](int64_t t) -> const StepTensor& { return tensors[t]; }, chunk, chunk + 1);
    chunks.append(py::make_tuple(span.tensor, span.begin, span.end));
  }
  return chunks;
}

}  // namespace

void bind_pwd(py::module_& module) {
  py::enum_<Rule>(module, "Rule")
      .value("decay", Rule::kDecay)
      .value("sgd", Rule::kSgd)
      .value("adamw", Rule::kAdamW);
  define(module, "optimizer_step", optimizer_step);
  module.def("step_chunks", step_chunks);
}

}  // namespace regdeep
