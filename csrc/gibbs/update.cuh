// Changes an RBM from a batch's data and chains, in two launches, or in three with centring.
//
// With each row's share s of the gradient, which is negative for a chain, the weights move along
//   G = sum of s (p - hidden_offset) (features - feature_offset)^T.
// Centring takes  G feature_offset  from the hidden bias's step, and  G^T hidden_offset  from the
// visible bias's. No sum uses atomics, so every run gives the same bits.
#pragma once

#include "gibbs/tile.cuh"

namespace regdeep::cuda {

// A parameter, and how it follows its gradient.
template <class T>
struct Moving {
  T *value, *velocity;
  T lr, momentum, sign;

  __device__ __forceinline__ void follow(int64_t i, T gradient) const {
    gradient *= sign;
    if (momentum != 0) gradient += momentum * velocity[i];
    if (velocity) velocity[i] = gradient;
    if (lr != 0) value[i] += lr * gradient;
  }
};

template <class T>
struct Batch {
  Rows<T> visible, features;  // the data's rows, and then the chains'
  T* hidden;                  // the same rows
  int64_t hiddens;
  const T *row_weights, *basis;
  bool persistent;
  Moving<T> weight, visible_bias, hidden_bias;
  T *feature_offset, *hidden_offset;
  T *hidden_change, *visible_change, *shifts, *drifts;  // as in TrainingRoom
  T weight_decay, offset_rate, sparsity_target, sparsity_cost;
};

// A block sums kColumns columns, each in kColumnSlices slices of the rows.
constexpr int kColumns = 16, kColumnSlices = kTileThreads / kColumns;

// The sum of term(n) over rows [0, count), in every thread of a column.
template <class T, class Term>
__device__ T column_sum(int64_t count, Term term) {
  T sum = 0;
#pragma unroll 4
  for (int64_t n = threadIdx.x / kColumns; n < count; n += kColumnSlices) sum += term(n);
  T* const slices = shared_memory<T>();
  __syncthreads();  // the last sums have been read
  slices[threadIdx.x] = sum;
  __syncthreads();  // every slice has its sum
  sum = 0;
  for (int s = 0; s < kColumnSlices; ++s) sum += slices[s * kColumns + threadIdx.x % kColumns];
  return sum;
}

// The blocks take the hidden units, then the visible ones, then the features if they are centred.
// Each probability in `hidden` becomes its term of the gradient,  s (p - hidden_offset).
template <class T>
__global__ void __launch_bounds__(kTileThreads, 2) sum_columns(const __grid_constant__ Batch<T> b) {
  const int64_t rows = b.visible.split, all = b.visible.count;
  const T even = 1 / T(rows);
  const auto data_share = [&](int64_t n) { return b.row_weights ? b.row_weights[n] * even : even; };
  const T total = b.row_weights ? column_sum<T>(rows, data_share) : 1;
  const T chain_share = -total / T(all - rows);
  const auto share = [&](int64_t n) {
    return n < rows ? data_share(n) : b.persistent ? chain_share : -data_share(n - rows);
  };
  const auto followed = [&](T offset, T mean) {
    return total != 0 ? offset + b.offset_rate * (mean / total - offset) : offset;
  };
  const bool leads = threadIdx.x < kColumns;
  const int64_t hidden_blocks = ceil_div(b.hiddens, kColumns);
  const int64_t bias_blocks = hidden_blocks + ceil_div(b.visible.width, kColumns);
  const auto column = [&](int64_t first_block) {
    return (blockIdx.x - first_block) * kColumns + threadIdx.x % kColumns;
  };

  if (blockIdx.x < hidden_blocks) {
    const int64_t j = column(0);
    const bool real = j < b.hiddens;
    T centre = real && b.hidden_offset ? b.hidden_offset[j] : 0, pushed = 0;
    if (b.hidden_offset || b.sparsity_cost != 0) {
      const T mean = column_sum<T>(
          real ? rows : 0, [&](int64_t n) { return b.hidden[n * b.hiddens + j] * data_share(n); });
      if (b.hidden_offset) centre = followed(centre, mean);
      pushed = centre - (total != 0 ? b.sparsity_cost * (b.sparsity_target - mean / total) : 0);
    }
    const T change = column_sum<T>(real ? all : 0, [&](int64_t n) {
      T& term = b.hidden[n * b.hiddens + j];
      return term = (term - (n < rows ? pushed : centre)) * share(n);
    });
    if (!real || !leads) return;
    if (!b.hidden_offset) return b.hidden_bias.follow(j, change);
    b.hidden_offset[j] = centre;
    b.hidden_change[j] = change;
  } else if (blockIdx.x < bias_blocks) {
    const int64_t i = column(hidden_blocks);
    const bool real = i < b.visible.width;
    const T change =
        column_sum<T>(real ? all : 0, [&](int64_t n) { return b.visible[n][i] * share(n); });
    if (!real || !leads) return;
    if (!b.hidden_offset) return b.visible_bias.follow(i, change);
    b.visible_change[i] = change;
  } else {
    const int64_t i = column(bias_blocks);
    const bool real = i < b.features.width;
    const T mean =
        column_sum<T>(real ? rows : 0, [&](int64_t n) { return b.features[n][i] * data_share(n); });
    if (real && leads) b.feature_offset[i] = followed(b.feature_offset[i], mean);
  }
}

template <class T, int kTall, int kWide>
__global__ void __launch_bounds__(kTileThreads, sizeof(T) == 4 ? 2 : 1)
    update_weights(const __grid_constant__ Batch<T> b) {
  const int64_t features = b.features.width;
  const Tile<T, kTall, kWide> tile(b.hiddens, features);
  const Rows<T> terms = {b.hidden, b.features.count, b.hiddens};
  tile.template multiply<Run::kAcross, Run::kGathered>(terms, b.features, [](T v) { return v; });
  tile.each([&](int64_t j, int64_t i, T gradient) {
    if (b.feature_offset) gradient -= b.hidden_change[j] * b.feature_offset[i];
    const int64_t at = j * features + i;
    b.weight.follow(at, gradient - (b.weight_decay != 0 ? b.weight_decay * b.weight.value[at] : 0));
    return gradient;
  });
  if (!b.feature_offset) return;
  __syncthreads();  // the tile holds G
  const int64_t top = tile.down * kTall, left = tile.across * kWide;
  const int tall = int(lesser<int64_t>(kTall, b.hiddens - top));
  const int wide = int(lesser<int64_t>(kWide, features - left));
  T sum = 0;
  if (const int r = threadIdx.x; r < tall) {
    for (int c = 0; c < wide; ++c) sum += tile.cell(r, c) * b.feature_offset[left + c];
    b.shifts[tile.across * b.hiddens + top + r] = sum;
  } else if (const int c = r - kTileThreads / 2; c >= 0 && c < wide) {
    for (int k = 0; k < tall; ++k) sum += tile.cell(k, c) * b.hidden_offset[top + k];
    b.drifts[tile.down * features + left + c] = sum;
  }
}

// A thread takes one hidden unit and one visible unit.
template <class T>
__global__ void __launch_bounds__(kTileThreads, 2)
    update_centred_biases(const __grid_constant__ Batch<T> b, const int64_t tiles_down,
                          const int64_t tiles_across) {
  const int64_t unit = int64_t(blockIdx.x) * kTileThreads + threadIdx.x;
  const int64_t visibles = b.visible.width, features = b.features.width;
  const auto over_tiles = [&](const T* parts, int64_t tiles, int64_t width, int64_t i) {
    T sum = 0;
#pragma unroll 8
    for (int64_t tile = 0; tile < (i < width ? tiles : 0); ++tile) sum += parts[tile * width + i];
    return sum;
  };
  const T shift = over_tiles(b.shifts, tiles_across, b.hiddens, unit);
  T drift = b.basis ? 0 : over_tiles(b.drifts, tiles_down, features, unit);
  T* const drifts = shared_memory<T>();
  for (int64_t first = 0; b.basis && first < features; first += kTileThreads) {
    __syncthreads();  // the last drifts have been read
    drifts[threadIdx.x] = over_tiles(b.drifts, tiles_down, features, first + threadIdx.x);
    __syncthreads();  // these are whole
    const int count = unit < visibles ? int(lesser<int64_t>(kTileThreads, features - first)) : 0;
#pragma unroll 8
    for (int i = 0; i < count; ++i) drift += drifts[i] * b.basis[(first + i) * visibles + unit];
  }
  if (unit < b.hiddens) b.hidden_bias.follow(unit, b.hidden_change[unit] - shift);
  if (unit < visibles) b.visible_bias.follow(unit, b.visible_change[unit] - drift);
}

template <class T>
void launch_update(const Batch<T>& b, const Context& context) {
  const int64_t visibles = b.visible.width, features = b.features.width;
  const int64_t blocks = ceil_div(b.hiddens, kColumns) + ceil_div(visibles, kColumns) +
                         (b.feature_offset ? ceil_div(features, kColumns) : 0);
  const dim3 threads(kTileThreads);
  launch(sum_columns<T>, blocks, threads, kTileThreads * sizeof(T), context, b);
  visit_tile(b.hiddens, features, context, [&](auto tall, auto wide) {
    constexpr int kTall = decltype(tall)::value, kWide = decltype(wide)::value;
    using Shape = Tile<T, kTall, kWide>;
    launch(update_weights<T, kTall, kWide>, Shape::count(b.hiddens, features), threads,
           Shape::kBytes, context, b);
    if (!b.feature_offset) return;
    launch(update_centred_biases<T>, ceil_div(greater(b.hiddens, visibles), kTileThreads), threads,
           kTileThreads * sizeof(T), context, b, ceil_div(b.hiddens, kTall),
           ceil_div(features, kWide));
  });
}

}  // namespace regdeep::cuda
