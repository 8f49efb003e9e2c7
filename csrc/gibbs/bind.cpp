#include "common/binding.h"
#include "common/philox.h"
#include "gibbs/args.h"
#include "gibbs/rooms.h"

namespace regdeep {
namespace {

Clamp clamp(const Tensor& mask) {
  return {mask.as<const std::uint8_t>(), mask.ndim == 2 ? mask.size[1] : 0};
}

Units units(Call& call) { return {call.choice<Family>("family"), call.integer("categories")}; }

void gibbs_chain(Call& call) {
  const Tensor weight = call.tensor("weight"), visible = call.tensor("visible");
  GibbsChain args = {};
  args.dtype = weight.dtype;
  args.chains = visible.size[0];
  args.visibles = weight.size[1];
  args.hiddens = weight.size[0];
  args.weight = weight.data;
  args.visible_bias = call.data("visible_bias");
  args.hidden_bias = call.data("hidden_bias");
  args.clamp = clamp(call.tensor("clamp"));
  args.key = call.data<const uint64_t>("key");
  args.first_step = uint32_t(call.integer("first_step"));
  args.steps = uint32_t(call.integer("steps"));
  args.first_chain = uint32_t(call.integer("first_chain"));
  args.visible = visible.data;
  args.hidden = call.data("hidden");
  args.first_probability = call.data("first_probability");
  args.last_probability = call.data("last_probability");
  if (call.on_gpu()) args.workspace = call.workspace("weight", ChainRoom(args).elements());
  call.run(&Kernels::gibbs_chain, args);
}

void gibbs_draw(Call& call) {
  const Tensor input = call.tensor("input"), bias = call.tensor("bias");
  GibbsDraw args = {};
  args.dtype = input.dtype;
  args.kind = units(call);
  args.chains = input.size[0];
  args.units = input.size[1];
  args.input = input.data;
  args.bias = bias.data;
  args.bias_stride = bias.ndim == 2 ? args.units : 0;
  args.clamp = clamp(call.tensor("clamp"));
  args.key = call.data<const uint64_t>("key");
  args.half_step = uint32_t(call.integer("half_step"));
  args.update = uint32_t(call.integer("update"));
  args.state = call.data("state");
  args.probability = call.data("probability");
  args.terms = call.data<BFloat16>("terms");
  call.run(&Kernels::gibbs_draw, args);
}

void split_weights(Call& call) {
  const Tensor weight = call.tensor("weight");
  SplitWeights args = {};
  args.hiddens = weight.size[0];
  args.visibles = weight.size[1];
  args.weight = weight.as<const float>();
  args.up = call.data<BFloat16>("up");
  args.down = call.data<BFloat16>("down");
  call.run(&Kernels::split_weights, args);
}

// What training and `divergence` share: the model, the data, and where the gradients go.
RbmTraining model_and_data(Call& call) {
  const Tensor weight = call.tensor("weight"), data = call.tensor("data");
  RbmTraining args = {};
  args.dtype = data.dtype;
  args.visibles = call.tensor("visible_bias").size[0];
  args.features = weight.size[1];
  args.hiddens = weight.size[0];
  args.weight = weight.data;
  args.visible_bias = call.data("visible_bias");
  args.hidden_bias = call.data("hidden_bias");
  args.velocity[0] = call.data("weight_velocity");
  args.velocity[1] = call.data("visible_velocity");
  args.velocity[2] = call.data("hidden_velocity");
  args.data = data.data;
  args.rows = args.batch = data.size[0];
  args.key = call.data<const uint64_t>("key");
  args.steps = uint32_t(call.integer("steps"));
  return args;
}

void train_rbm(Call& call) {
  RbmTraining args = model_and_data(call);
  const Tensor chains = call.tensor("chains"), index = call.tensor("index");
  args.kind = units(call);
  args.basis = call.data("basis");
  args.feature_offset = call.data("feature_offset");
  args.hidden_offset = call.data("hidden_offset");
  args.chains = chains.data;
  args.chain_count = chains.given() ? chains.size[0] : 0;
  args.index = index.as<const int64_t>();
  args.row_weights = call.data("row_weights");
  args.known = call.data<const std::uint8_t>("known");
  if (index.given()) args.rows = index.size[0];
  if (const Tensor starts = call.tensor("starts"); starts.given()) {
    const Tensor sites = call.tensor("sites");
    args.sparse = {starts.as<const int64_t>(), sites.as<const int64_t>(), sites.size[0],
                   call.flag("only_stored")};
    args.rows = starts.size[0] - 1;
  }
  args.batch = lesser(call.integer("batch"), args.rows);
  args.first_update = uint32_t(call.integer("first_update"));
  args.lr[0] = call.real("weight_lr");
  args.lr[1] = call.real("visible_lr");
  args.lr[2] = call.real("hidden_lr");
  args.momentum = call.real("momentum");
  args.weight_decay = call.real("weight_decay");
  args.offset_rate = call.real("offset_rate");
  args.sparsity_target = call.real("sparsity_target");
  args.sparsity_cost = call.real("sparsity_cost");
  if (call.on_gpu()) {
    args.workspace = call.workspace(
        "weight", args.sparse.only ? EntryRoom(args).elements : TrainingRoom(args).elements);
  }
  call.run(&Kernels::train_rbm, args);
}

void divergence(Call& call) {
  Divergence args = {};
  args.training = model_and_data(call);
  args.training.kind = {Family::kBernoulli, 1};
  const Tensor start = call.tensor("start");
  args.training.chain_count = start.given() ? start.size[0] : 0;
  args.start = start.data;
  args.end = call.data("end");
  args.data_fault = call.fault("data_fault");
  args.start_fault = call.fault("start_fault");
  if (call.on_gpu()) {
    args.training.workspace = call.workspace("weight", TrainingRoom(args.training).elements);
  }
  call.run(&Kernels::divergence, args);
}

}  // namespace

void bind_gibbs(py::module_& module) {
  py::enum_<Family>(module, "Family")
      .value("bernoulli", Family::kBernoulli)
      .value("gaussian", Family::kGaussian)
      .value("categorical", Family::kCategorical);
  define(module, "gibbs_chain", gibbs_chain);
  define(module, "gibbs_draw", gibbs_draw);
  define(module, "split_weights", split_weights);
  define(module, "train_rbm", train_rbm);
  define(module, "divergence", divergence);
  module.def("chain_fits", [](int64_t visibles, int64_t hiddens, int64_t element_bytes) {
    return ChainRoom(visibles, hiddens, element_bytes).fits();
  });
  module.def("terms_width", [](int64_t units) { return kTerms * term_pitch(units); });
  module.def("philox", [](const py::tuple& counter, uint64_t key) {
    uint32_t words[4];
    for (int i = 0; i < 4; ++i) words[i] = counter[i].cast<uint32_t>();
    philox(words, key);
    return py::make_tuple(words[0], words[1], words[2], words[3]);
  });
}

}  // namespace regdeep
