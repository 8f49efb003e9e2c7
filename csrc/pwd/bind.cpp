// Reads and checks the tensors of an optimizer step, and builds a table of them for each device. In
// Python that would take longer than the step.
#include <algorithm>
#include <cmath>
#include <deque>
#include <vector>

#include "common/binding.h"
#include "pwd/args.h"
#include "pwd/lookup.h"

namespace regdeep {
namespace {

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

// The rule of `check_decay` in _kernels/_step.py.
bool rounds_away(double beta, DType dtype) {
  return element_bytes(dtype) == 2 && beta != 1 &&
         1 - beta < (dtype == DType::kFloat16 ? 0x1p-10 : 0x1p-7);
}

// One device's part of a step.
struct DeviceTable {
  Call& call;
  int64_t device = 0;
  OptimizerStep step = {};
  std::vector<StepGroup> groups = {};
  std::vector<StepTensor> tensors = {};
};

// A parameter's place in the groups.
struct ParamIndex {
  uint32_t group, index;
  bool operator<(const ParamIndex& other) const {
    return group != other.group ? group < other.group : index < other.index;
  }
};

class TableBuilder {
 public:
  // The tests' GPUs live in host memory, so they pass a `device_of` that tells them apart.
  TableBuilder(Rule rule, bool advance, py::handle device_of)
      : rule_(rule), advance_(advance), device_of_(device_of) {}

  std::vector<DeviceTable> tables;
  // The parameters that the kernel cannot take as they are. Python converts them, or says why not.
  std::vector<ParamIndex> rest;
  py::list written;

  void add_device(Call& call) {
    Tensor clock;
    if (!read(call["clock"], clock) || clock.dtype != DType::kInt64 || clock.ndim != 1 ||
        clock.size[0] != 2 || clock.stride[0] != 1) {
      throw py::value_error("the optimizer's clock was replaced by another tensor.");
    }
    DeviceTable& table = tables.emplace_back(DeviceTable{call, clock.device});
    OptimizerStep& step = table.step;
    step.rule = rule_;
    step.advance = advance_;
    step.clock = clock.as<int64_t>();
    step.grad_scale = scalar(table, call["grad_scale"], 1);
    step.found_inf = scalar(table, call["found_inf"], 0);
    step.lr_fault = call.fault("lr_fault");
    // The call that finishes an update has the parameters' own gradients, and not copies.
    step.unscales = advance_ && !call["grad_scale"].is_none();
  }

  // `group` is a _kernels.Group.
  void add_group(Fields group) {
    Fields settings(group["settings"]);
    StepGroup g = {};
    const py::handle lr = settings["lr"];
    g.weight_decay = settings.real("weight_decay");
    g.momentum = settings.real("momentum");
    g.gain = settings.real("gain");
    g.beta2 = settings.real("beta2");
    g.eps = settings.real("eps");
    g.nesterov = settings.flag("nesterov");
    g.maximize = settings.flag("maximize");
    const bool amsgrad = settings.flag("amsgrad"), master = settings.flag("master_weights");
    g.pwd_beta = settings.real("beta");
    g.pwd_noise = settings.real("noise");
    g.pwd_period = settings.integer("period");
    const bool on_copies = settings.flag("on_copies");
    settings.finish();
    g.log_momentum = std::log(g.momentum);
    g.log_beta2 = std::log(g.beta2);

    const py::list params = group["params"].cast<py::object>();
    const py::handle grads = group["grads"], states = group["states"], rows = group["noise_rows"];
    const bool by_param = PyDict_Check(states.ptr());
    const auto fits = [&](py::handle list) {
      return PyList_Check(list.ptr()) && py::len(list) == params.size();
    };
    const uint32_t number = tables[0].groups.size();
    if (g.pwd_period < 1 || number >= 1 << 23 || !(grads.is_none() || fits(grads)) ||
        !(by_param || fits(states)) || (g.pwd_noise != 0 && !fits(rows))) {
      throw py::value_error("a group's period, gradients or state do not fit its parameters.");
    }
    bool may_decay = false;
    for (DeviceTable& table : tables) {
      // A rate that is a tensor has a copy on each device.
      const py::handle rates = table.call["rates"];
      g.lr = scalar(table, rates.is_none() ? lr : py::object(rates[py::int_(number)]), 0);
      table.groups.push_back(g);
      if (g.pwd_noise != 0 && !table.step.noise) find_noise(table, group["noise"]);
      may_decay |= table.call.on_gpu() || (*table.step.clock + 1) % g.pwd_period == 0;
    }
    may_decay &= g.pwd_beta != 1;
    if (number == 0) tables[0].tensors.reserve(params.size()), extents_.reserve(params.size());

    // A model's tensors do not fit the cache, so a few are asked for before any of them is read.
    Member members[16];
    for (size_t i = 0; i < params.size();) {
      size_t count = 0;
      for (; count < std::size(members) && i < params.size(); ++i) {
        Member& m = members[count] = {};
        m.place = {number, uint32_t(i)};
        m.param = PyList_GET_ITEM(params.ptr(), i);
        if (i + 4 < params.size()) {
          __builtin_prefetch(PyList_GET_ITEM(params.ptr(), i + 4));
          Handle(PyList_GET_ITEM(params.ptr(), i + 2)).prefetch();
        }
        m.grad = grads.is_none()
                     ? grad_.of(m.param)
                     : py::reinterpret_borrow<py::object>(PyList_GET_ITEM(grads.ptr(), i));
        if (m.grad.is_none()) m.grad = {};
        py::handle state =
            by_param ? finder_.next(states, m.param) : PyList_GET_ITEM(states.ptr(), i);
        m.frozen = (m.grad ? may_decay : g.pwd_beta != 1) && !on_copies && is_frozen(m);
        if (!m.grad && (g.pwd_beta == 1 || m.frozen)) continue;
        if (g.pwd_noise != 0) {
          m.noise_row = py::handle(PyList_GET_ITEM(rows.ptr(), i)).cast<uint32_t>();
          if (m.noise_row >= noise_rows_) {
            throw py::value_error("pwd_noise takes at most 1,048,576 parameter tensors.");
          }
        }
        if (!state) state = PyDict_GetItem(states.ptr(), m.param.ptr());
        __builtin_prefetch((m.state = state).ptr());
        Handle(m.grad).prefetch();
        ++count;
      }
      const auto each = [&](auto visit) { std::for_each_n(members, count, visit); };
      each([&](Member& m) { find_state(m); });
      each([](const Member& m) {
        for (const Handle state : {m.step, m.first, m.second}) state.prefetch();
        Handle(m.param).prefetch_storage(), Handle(m.grad).prefetch_storage();
      });
      each([](const Member& m) {
        for (const Handle state : {m.step, m.first, m.second}) state.prefetch_storage();
      });
      each([&](const Member& m) {
        if (!add_tensor(m, g, amsgrad, master)) rest.push_back(m.place);
      });
    }
  }

  // Threads would race on memory that two of the written tensors share, so those join `rest`.
  void remove_overlaps() {
    std::sort(extents_.begin(), extents_.end(),
              [](const Extent& a, const Extent& b) { return a.begin < b.begin; });
    std::uintptr_t reached = 0;
    for (size_t i = 0; i < extents_.size(); ++i) {
      const Extent& e = extents_[i];
      const bool shared =
          e.begin < reached || (i + 1 < extents_.size() && extents_[i + 1].begin < e.end);
      reached = greater(reached, e.end);
      if (!shared || !e.table || !e.table->tensors[e.row].param) continue;
      e.table->tensors[e.row] = {};  // an empty record, which the kernel passes over
      rest.push_back(e.place);
    }
    std::sort(rest.begin(), rest.end());
  }

 private:
  // The tensors of one parameter. Those that it lacks are null.
  struct Member {
    ParamIndex place;
    bool frozen;
    uint32_t noise_row;
    py::object grad;
    py::handle param, state, step, first, second, peak, residual;
  };

  // Memory that the step writes. `table` is null if its parameter is in `rest`.
  struct Extent {
    std::uintptr_t begin, end;
    DeviceTable* table;
    size_t row;
    ParamIndex place;
  };

  bool read(py::handle object, Tensor& t) const {
    if (!t.read(object) || t.dtype == DType::kOther || t.dtype == DType::kUInt8 ||
        t.dtype == DType::kUInt16)
      return false;
    if (!device_of_.is_none()) t.device = device_of_(object).cast<int64_t>();
    return !(reinterpret_cast<std::uintptr_t>(t.data) & (element_bytes(t.dtype) - 1));
  }

  Scalar scalar(const DeviceTable& table, py::handle value, double absent) const {
    if (value.is_none()) return {absent, nullptr, false};
    if (PyFloat_Check(value.ptr())) return {value.cast<double>(), nullptr, false};
    Tensor t;
    if (!read(value, t) || t.device != table.device || t.numel() != 1 ||
        (t.dtype != DType::kFloat32 && t.dtype != DType::kFloat64)) {
      throw py::value_error("lr, grad_scale and found_inf must each hold one number.");
    }
    return {0, t.data, t.dtype == DType::kFloat64};
  }

  // `source` is a _kernels.NoiseTable, which keeps its copies alive. A step's groups share one.
  void find_noise(DeviceTable& table, py::handle source) {
    Tensor t;
    if (!read(source.attr("on")(table.call["clock"].attr("device")), t) || t.ndim < 1) {
      throw py::value_error("the optimizer's table of noise cannot be read.");
    }
    table.step.noise = t.as<const NoiseSource>();
    noise_rows_ = lesser<int64_t>(t.size[0], 1 << 20);
  }

  // The rule of `is_frozen` in _kernels/_step.py.
  bool is_frozen(const Member& m) {
    if (requires_grad_.of(m.param).ptr() == Py_True) return false;
    return !m.grad || Handle(m.param).is_parameter();
  }

  // This rank's shard of a DTensor, which that keeps alive. Null for any other object.
  py::handle shard_of(py::handle tensor) const {
    if (!Handle(tensor).is_subclass()) return {};
    return py::getattr(tensor, names_.local, py::handle()).ptr();
  }

  void find_state(Member& m) const {
    if (!m.state || !PyDict_Check(m.state.ptr())) return;
    const py::handle first = rule_ == Rule::kDecay ? names_.anchor
                             : rule_ == Rule::kSgd ? names_.buffer
                                                   : names_.mean;
    const std::pair<PyObject*, py::handle*> places[] = {{names_.step.ptr(), &m.step},
                                                        {first.ptr(), &m.first},
                                                        {names_.square.ptr(), &m.second},
                                                        {names_.peak.ptr(), &m.peak},
                                                        {names_.residual.ptr(), &m.residual}};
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

  // Adds the parameter to its device's table, or returns false.
  bool add_tensor(const Member& m, const StepGroup& g, bool amsgrad, bool master) {
    const py::handle shard = shard_of(m.param);
    const py::object placements = shard ? py::getattr(m.param, names_.placements) : py::object();
    Tensor p;
    if (!read(shard ? shard : m.param, p) || p.dtype == DType::kInt64) return false;
    const DType dtype = p.dtype,
                state = master && element_bytes(dtype) == 2 ? DType::kFloat32 : dtype;
    const int64_t size = p.numel();
    const auto table = std::find_if(tables.begin(), tables.end(),
                                    [&](const DeviceTable& t) { return t.device == p.device; });
    bool fits = table != tables.end() && (size == 0 || is_dense(p));

    // The memory of a tensor that has the parameter's device, sharding, shape and strides.
    const auto like = [&](py::handle object, DType wanted) -> void* {
      if (!fits) return nullptr;
      const py::handle own = shard ? shard_of(object) : object;
      Tensor t;
      fits = own && (!shard || py::getattr(object, names_.placements).equal(placements)) &&
             read(own, t) && t.dtype == wanted && t.device == p.device && t.ndim == p.ndim;
      for (int d = 0; fits && d < t.ndim; ++d) {
        fits = t.size[d] == p.size[d] && (t.stride[d] == p.stride[d] || t.size[d] == 1 || !size);
      }
      return t.data;
    };
    StepTensor t = {};
    t.size = size;
    t.group = m.place.group;
    t.frozen = m.frozen;
    t.noise_row = m.noise_row;
    t.dtype = dtype;
    t.param = p.data;
    if (dtype != state) t.residual = static_cast<float*>(like(m.residual, state));
    if (!master) fits = fits && !m.residual && (m.frozen || !rounds_away(g.pwd_beta, dtype));
    if (rule_ == Rule::kDecay) {
      if (m.first) t.first = like(m.first, state);
    } else if (m.grad) {
      t.grad = like(m.grad, dtype);
      if (rule_ == Rule::kAdamW) t.second = like(m.second, state);
      if (rule_ == Rule::kAdamW && amsgrad) t.peak = like(m.peak, state);
      if (rule_ == Rule::kAdamW || g.momentum != 0) {
        t.first = like(m.first, state);
        // An empty shard counts too, since a checkpoint may take the count from any rank.
        Tensor step;
        fits = fits && read(m.step, step) && step.dtype == DType::kFloat32 && step.numel() == 1 &&
               step.device == p.device;
        t.step = step.as<float>();
      }
    }

    const auto add_extent = [&](const void* data, int64_t elements) {
      const auto begin = reinterpret_cast<std::uintptr_t>(data);
      if (size == 0) return;
      extents_.push_back({begin, begin + elements * element_bytes(dtype), fits ? &*table : nullptr,
                          fits ? table->tensors.size() : 0, m.place});
    };
    int64_t span = 1;
    for (int d = 0; d < p.ndim; ++d) span += (p.size[d] - 1) * p.stride[d];
    add_extent(t.param, span);
    if (!fits) return false;
    written.append(m.param);
    if (shard) written.append(shard);
    if (table->step.unscales && t.grad) {
      add_extent(t.grad, size);
      written.append(m.grad);
    }
    table->tensors.push_back(t);
    return true;
  }

  static const StepNames& names() {
    static const StepNames kNames;
    return kNames;
  }

  const Rule rule_;
  const bool advance_;
  const py::handle device_of_;
  const StepNames& names_ = names();
  Attribute grad_{names_.grad}, requires_grad_{names_.requires_grad};
  int64_t noise_rows_ = 0;
  StateFinder finder_;
  std::vector<Extent> extents_;
};

// Returns whether each device had something to do. `rest` is called first, with the (group, index)
// of each parameter that the kernel cannot take. If it raises, no kernel runs.
void optimizer_step(Call& call) {
  TableBuilder builder(call.choice<Rule>("rule"), call.flag("advance"), call["device_of"]);
  builder.add_device(call);
  std::deque<Call> others;
  for (const py::handle other : call["others"]) {
    builder.add_device(others.emplace_back(other.attr("backend").cast<py::tuple>(),
                                           other.attr("fields").cast<py::kwargs>()));
  }
  for (const py::handle group : call["groups"]) builder.add_group(Fields(group));
  builder.remove_overlaps();

  bool all_used = true;
  for (DeviceTable& table : builder.tables) {
    OptimizerStep& step = table.step;
    table.call["rates"];  // unread if there are no groups
    step.groups = table.groups.data();
    step.tensors = table.tensors.data();
    step.group_count = table.groups.size();
    step.tensor_count = table.tensors.size();
    if (table.call.on_gpu() && table_words(step) > kLongWords) {
      step.workspace = table.call.workspace("clock", table_words(step));
    }
    assign_chunks(table.tensors.data(), step);
    all_used &= !table.tensors.empty();
  }
  if (const py::handle rest = call["rest"]; !builder.rest.empty()) {
    py::list places;
    for (const ParamIndex place : builder.rest) {
      places.append(py::make_tuple(place.group, place.index));
    }
    rest(places);
  }
  call["increment_versions"](builder.written);
  for (DeviceTable& table : builder.tables) table.call.run(&Kernels::optimizer_step, table.step);
  call.result = py::bool_(all_used);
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
