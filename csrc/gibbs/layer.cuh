// A layer of units from the one beside it, in one launch: product, bias, probability and draw.
#pragma once

#include "gibbs/draw.cuh"
#include "gibbs/tile.cuh"

namespace regdeep::cuda {

template <class T>
struct Layer {
  Rows<T> input, weight;
  int64_t units;
  const T* bias;                        // may be null
  T *activation, *probability, *state;  // each (rows, units), or null
  bool gaussian;
  Rows<std::uint8_t> known;  // on the way down; with a null head, all are
  const uint64_t* key;
  uint32_t half_step, update;
  Fault fault;  // for an input outside [0, 1], which becomes NaN
};

// The weight's rows run along the sum on the way up, and across it on the way down.
template <class T, Run kRun, int kTall, int kWide>
__global__ void __launch_bounds__(kTileThreads, sizeof(T) == 4 ? 2 : 1)
    feed_layer(const __grid_constant__ Layer<T> layer) {
  const Tile<T, kTall, kWide> tile(layer.input.count, layer.units);
  bool faulty = false;
  tile.template multiply<Run::kAlong, kRun>(layer.input, layer.weight, [&](T value) {
    if (kRun == Run::kAcross || !layer.fault.words || (value >= 0 && value <= 1)) return value;
    faulty = true;
    return T(NAN);
  });
  if (faulty && tile.across == 0) layer.fault.report();
  tile.each([&](int64_t row, int64_t unit, T sum) {
    const int64_t at = row * layer.units + unit;
    const T activation = sum + (layer.bias ? layer.bias[unit] : 0), odds = odds_against(activation);
    if (layer.activation) layer.activation[at] = activation;
    if (layer.probability) layer.probability[at] = 1 / odds;
    if (!layer.state) return sum;
    const auto word = [&](uint32_t update) {
      return unit_word(*layer.key, uint32_t(unit), uint32_t(row), layer.half_step, update);
    };
    if (kRun == Run::kAcross && layer.known.head && !layer.known[row][unit]) {
      return layer.state[at] = 0;
    }
    const uint32_t first = word(layer.update);
    layer.state[at] = kRun == Run::kAcross && layer.gaussian
                          ? activation + normal<T>(first, word(layer.update | kSecondUniform))
                          : bernoulli(first, odds);
    return sum;
  });
}

template <Run kRun, class T>
void launch_layer(const Layer<T>& layer, const Context& context) {
  visit_tile(layer.input.count, layer.units, context, [&](auto tall, auto wide) {
    constexpr int kTall = decltype(tall)::value, kWide = decltype(wide)::value;
    using Shape = Tile<T, kTall, kWide>;
    launch(feed_layer<T, kRun, kTall, kWide>, Shape::count(layer.input.count, layer.units),
           dim3(kTileThreads), Shape::kBytes, context, layer);
  });
}

}  // namespace regdeep::cuda
