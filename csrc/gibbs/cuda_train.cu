// Contrastive divergence on a GPU: the launches of many batches, with no return to Python.
// `rbm/_gradient.py` has the same steps in torch's operators.
#include "gibbs/layer.cuh"
#include "gibbs/update.cuh"

namespace regdeep::cuda {
namespace {

template <class T>
__global__ void __launch_bounds__(kTileThreads)
    forget_unknown(T* const states, const Rows<std::uint8_t> known) {
  const int64_t at = int64_t(blockIdx.x) * kTileThreads + threadIdx.x;
  if (at < known.count * known.width && !known[at / known.width][at % known.width]) states[at] = 0;
}

template <class T>
class Trainer {
 public:
  // With a `sign` of -1, the velocities get the gradients of the negative log-likelihood.
  Trainer(const RbmTraining& args, const Context& context, T* visible = nullptr, T sign = 1)
      : a(args),
        context_(context),
        room_(args),
        states_(a.chains ? static_cast<T*>(a.chains) : at(room_.states)),
        visible_(visible ? visible : at(room_.visible)),
        features_(a.basis ? at(room_.chain_features) : visible_),
        sign_(sign) {
    if (a.basis) project(data(0, a.rows), at(room_.data_features));
  }

  // Learns from the batch that starts at row `first`. The chains start at the visible states
  // `start` if there are any, or else at the persistent hidden states, or else at the data.
  void learn(int64_t first, const T* start = nullptr, Fault data_fault = {},
             Fault start_fault = {}) {
    const int64_t rows = lesser(a.batch, a.rows - first);
    const int64_t chains = a.chain_count && !a.known ? a.chain_count : rows;
    update_ = uint32_t(a.first_update + first / a.batch);
    Rows<T> visible = data(first, rows), features = visible;
    if (a.basis) features = {at(room_.data_features) + first * a.features, rows, a.features};
    T* const hidden = at(room_.hidden);

    up(features, hidden, a.chain_count ? nullptr : states_, 0, data_fault);
    if (start) up({start, chains, a.visibles}, nullptr, states_, 0, start_fault);
    for (uint32_t step = 1; step <= a.steps; ++step) {
      down(chains, known(first, rows), 2 * step - 1);
      if (a.basis) project({visible_, chains, a.visibles}, features_);
      up({features_, chains, a.features}, step == a.steps ? hidden + rows * a.hiddens : nullptr,
         a.chains || step < a.steps ? states_ : nullptr, 2 * step);
    }
    visible.tail = visible_, features.tail = features_;
    visible.split = features.split = rows;
    visible.count = features.count = rows + chains;
    update(visible, features, first);
  }

 private:
  T* at(int64_t offset) const { return static_cast<T*>(a.workspace) + offset; }

  template <class Value>
  Rows<Value> part(const Value* all, int64_t first, int64_t rows) const {
    if (a.index || !all) return {all, rows, a.visibles, all ? a.index + first : nullptr};
    return {all + first * a.visibles, rows, a.visibles};
  }
  Rows<T> data(int64_t first, int64_t rows) const {
    return part(static_cast<const T*>(a.data), first, rows);
  }
  Rows<std::uint8_t> known(int64_t first, int64_t rows) const { return part(a.known, first, rows); }
  Rows<T> weight() const { return {static_cast<const T*>(a.weight), a.hiddens, a.features}; }
  Rows<T> basis() const { return {static_cast<const T*>(a.basis), a.features, a.visibles}; }

  Layer<T> layer(Rows<T> input, Rows<T> weight, int64_t units, const void* bias = nullptr,
                 uint32_t half_step = 0) const {
    Layer<T> layer = {};
    layer.input = input, layer.weight = weight, layer.units = units;
    layer.bias = static_cast<const T*>(bias);
    layer.key = a.key, layer.half_step = half_step, layer.update = update_;
    return layer;
  }

  void project(Rows<T> visible, T* features) const {
    Layer<T> product = layer(visible, basis(), a.features);
    product.activation = features;
    launch_layer<Run::kAlong>(product, context_);
  }

  void up(Rows<T> features, T* probability, T* state, uint32_t half_step, Fault fault = {}) const {
    Layer<T> hidden = layer(features, weight(), a.hiddens, a.hidden_bias, half_step);
    hidden.probability = probability, hidden.state = state, hidden.fault = fault;
    launch_layer<Run::kAlong>(hidden, context_);
  }

  void down(int64_t chains, Rows<std::uint8_t> known, uint32_t half_step) const {
    Rows<T> input = {states_, chains, a.hiddens};
    if (a.basis) {
      Layer<T> product = layer(input, weight(), a.features);
      product.activation = features_;
      launch_layer<Run::kAcross>(product, context_);
      input = {features_, chains, a.features};
    }
    Layer<T> units =
        layer(input, a.basis ? basis() : weight(), a.visibles, a.visible_bias, half_step);
    const bool categorical = a.kind.family == Family::kCategorical;
    (categorical ? units.activation : units.state) = visible_;
    units.known = known;
    units.gaussian = a.kind.family == Family::kGaussian;
    launch_layer<Run::kAcross>(units, context_);
    if (!categorical) return;
    // A site may span several tiles, so its draw follows the product.
    GibbsDraw draw = {};
    draw.dtype = a.dtype, draw.kind = a.kind, draw.chains = chains, draw.units = a.visibles;
    draw.input = draw.state = visible_;
    draw.key = a.key, draw.half_step = half_step, draw.update = update_;
    gibbs_draw(draw, context_);
    if (!known.head) return;
    launch(forget_unknown<T>, ceil_div(chains * a.visibles, kTileThreads), dim3(kTileThreads), 0,
           context_, visible_, known);
  }

  void update(Rows<T> visible, Rows<T> features, int64_t first) const {
    const auto moving = [&](void* value, int which) {
      return Moving<T>{static_cast<T*>(value), static_cast<T*>(a.velocity[which]), T(a.lr[which]),
                       T(a.momentum), sign_};
    };
    Batch<T> b = {};
    b.visible = visible, b.features = features;
    b.hidden = at(room_.hidden), b.hiddens = a.hiddens;
    b.row_weights = a.row_weights ? static_cast<const T*>(a.row_weights) + first : nullptr;
    b.basis = static_cast<const T*>(a.basis);
    b.persistent = a.chain_count > 0 && !a.known;
    b.weight = moving(a.weight, 0);
    b.visible_bias = moving(a.visible_bias, 1);
    b.hidden_bias = moving(a.hidden_bias, 2);
    b.feature_offset = static_cast<T*>(a.feature_offset);
    b.hidden_offset = static_cast<T*>(a.hidden_offset);
    b.hidden_change = at(room_.hidden_change), b.visible_change = at(room_.visible_change);
    b.shifts = at(room_.shifts), b.drifts = at(room_.drifts);
    b.weight_decay = T(a.weight_decay), b.offset_rate = T(a.offset_rate);
    b.sparsity_target = T(a.sparsity_target), b.sparsity_cost = T(a.sparsity_cost);
    launch_update(b, context_);
  }

  const RbmTraining& a;
  const Context& context_;
  const TrainingRoom room_;
  T *const states_, *const visible_, *const features_;  // of the chains
  const T sign_;
  uint32_t update_ = 0;
};

}  // namespace

void train_on_entries(const RbmTraining& args, const Context& context);

void train_rbm(const RbmTraining& args, const Context& context) {
  if (args.sparse.only) return train_on_entries(args, context);
  visit_math(args.dtype, [&](auto t) {
    Trainer<decltype(t)> trainer(args, context);
    for (int64_t first = 0; first < args.rows; first += args.batch) trainer.learn(first);
  });
}

void divergence(const Divergence& args, const Context& context) {
  visit_math(args.training.dtype, [&](auto t) {
    using T = decltype(t);
    Trainer<T>(args.training, context, static_cast<T*>(args.end), -1)
        .learn(0, static_cast<const T*>(args.start), args.data_fault, args.start_fault);
  });
}

}  // namespace regdeep::cuda
