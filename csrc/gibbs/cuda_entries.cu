// Trains on the stored entries of sparse rows alone, in three launches a batch, or four if the
// update is deferred.
//
// A block runs a row's whole chain. A warp owns a range of sites, and takes their terms in the
// rows' order, so no sum uses atomics.
#include "gibbs/draw.cuh"
#include "gibbs/update.cuh"

namespace regdeep::cuda {
namespace {

constexpr int kEntryThreads = 128, kEntryWarps = kEntryThreads / kWarp;

// The workspace, and the batch at hand.
template <class T>
struct EntryBatch {
  RbmTraining a;
  T *weight, *pending, *bias_pending, *hidden, *states, *inputs, *drawn;
  int* stamps;
  int64_t first, rows, number;

  __device__ T* visible_bias() const { return static_cast<T*>(a.visible_bias); }
  __device__ const T* data() const { return static_cast<const T*>(a.data); }
  __device__ int64_t sites() const { return a.visibles / a.kind.categories; }
};

// Copies the weights to the workspace, or catches up with every batch and copies them back. A
// thread takes one weight, and those of the first hidden unit take the visible bias too.
template <class T>
__global__ void __launch_bounds__(kEntryThreads, 4)
    exchange_weights(const __grid_constant__ EntryBatch<T> b, const bool back) {
  const RbmTraining& a = b.a;
  const int64_t at = int64_t(blockIdx.x) * kEntryThreads + threadIdx.x;
  if (at >= a.visibles * a.hiddens) return;
  const int64_t i = at / a.hiddens, j = at % a.hiddens, theirs = j * a.visibles + i;
  T *const weight = static_cast<T*>(a.weight), *const velocity = static_cast<T*>(a.velocity[0]);
  T* const bias_velocity = static_cast<T*>(a.velocity[1]);
  if (!back) {
    b.weight[at] = weight[theirs];
    if (!defers(a)) return;
    b.pending[at] = velocity ? T(a.momentum) * velocity[theirs] : 0;
    if (j == 0) b.bias_pending[i] = velocity ? T(a.momentum) * bias_velocity[i] : 0;
    if (j == 0 && i < b.sites()) b.stamps[i] = 0;
    return;
  }
  T x = b.weight[at];
  if (defers(a)) {
    const int64_t missed = b.number - b.stamps[i / a.kind.categories];
    T u = b.pending[at];
    drift_over(a, 0, missed, true).template apply<T>(x, u);
    if (velocity) velocity[theirs] = u;
    if (j == 0)
      drift_over(a, 1, missed, true).template apply<T>(b.visible_bias()[i], b.bias_pending[i]);
    if (j == 0 && velocity) bias_velocity[i] = b.bias_pending[i];
  }
  weight[theirs] = x;
}

// Calls visit(row of the batch, entry) in the whole warp, for the batch's entries at its sites.
template <class T, class Visit>
__device__ void each_owned(const EntryBatch<T>& b, Visit visit) {
  const int64_t warps = int64_t(gridDim.x) * kEntryWarps;
  const int64_t warp = int64_t(blockIdx.x) * kEntryWarps + threadIdx.x / kWarp;
  const int64_t low = b.sites() * warp / warps, high = b.sites() * (warp + 1) / warps;
  const SparseRows& rows = b.a.sparse;
  const int lane = threadIdx.x % kWarp;
  int64_t* const found = shared_memory<int64_t>() + threadIdx.x / kWarp * kWarp;
  for (int64_t top = 0; top < b.rows; top += kWarp) {
    // Each lane searches one row.
    const int64_t row = b.first + top + lane;
    const bool real = top + lane < b.rows;
    const int64_t start = found[lane] = real ? first_entry(rows, row, low) : 0;
    unsigned some =
        __ballot_sync(kWholeWarp, real && start < rows.starts[row + 1] && rows.sites[start] < high);
    __syncwarp();  // the starts are written
    for (; some; some &= some - 1) {
      const int l = __popc(~some & (some - 1));
      const int64_t end = rows.starts[b.first + top + l + 1];
      for (int64_t e = found[l]; e < end && rows.sites[e] < high; ++e) visit(top + l, e);
    }
    __syncwarp();  // and have been read
  }
}

template <class T>
__global__ void __launch_bounds__(kEntryThreads, 4)
    catch_up(const __grid_constant__ EntryBatch<T> b) {
  const RbmTraining& a = b.a;
  const int lane = threadIdx.x % kWarp;
  each_owned(b, [&](int64_t, int64_t e) {
    const int64_t site = a.sparse.sites[e], missed = b.number - b.stamps[site];
    if (missed == 0) return;
    __syncwarp();  // the stamp has been read
    if (lane == 0) b.stamps[site] = int(b.number);
    const int64_t first = site * a.kind.categories, end = first + a.kind.categories;
    const Drift weight = drift_over(a, 0, missed, false);
    for (int64_t at = first * a.hiddens + lane; at < end * a.hiddens; at += kWarp) {
      weight.template apply<T>(b.weight[at], b.pending[at]);
    }
    for (int64_t i = first + lane; i < end; i += kWarp) {
      drift_over(a, 1, missed, false).template apply<T>(b.visible_bias()[i], b.bias_pending[i]);
    }
    __syncwarp();  // the new stamp is written
  });
}

// Leaves p(h | v) of the data and of the chains in `hidden`.
template <class T>
__global__ void __launch_bounds__(kEntryThreads, sizeof(T) == 4 ? 4 : 2)
    entry_chains(const __grid_constant__ EntryBatch<T> b) {
  const RbmTraining& a = b.a;
  const int64_t n = blockIdx.x, count = a.kind.categories;
  const int64_t begin = a.sparse.starts[b.first + n], end = a.sparse.starts[b.first + n + 1];
  T* const state = b.states + n * a.hiddens;
  const auto word = [&](int64_t unit, uint32_t half_step, uint32_t flag = 0) {
    return unit_word(*a.key, uint32_t(unit), uint32_t(n), half_step,
                     uint32_t(a.first_update + b.number) | flag);
  };
  for (uint32_t step = 0;; ++step) {
    const T* const values = step ? b.drawn : b.data();
    for (int64_t j = threadIdx.x; j < a.hiddens; j += kEntryThreads) {
      T sum = static_cast<const T*>(a.hidden_bias)[j];
#pragma unroll 4
      for (int64_t e = begin; e < end; ++e) {
        const Entry<T> entry(a.kind, a.sparse.sites[e], values[e]);
        sum += b.weight[entry.unit * a.hiddens + j] * entry.amount;
      }
      const T odds = odds_against(sum);
      b.hidden[(step ? b.rows + n : n) * a.hiddens + j] = 1 / odds;
      if (a.chains ? step > 0 : step < a.steps) state[j] = bernoulli(word(j, 2 * step), odds);
    }
    if (step == a.steps) return;
    __syncthreads();  // the hidden state is whole
    for (int64_t at = begin * count + threadIdx.x / kWarp; at < end * count; at += kEntryWarps) {
      const int64_t unit = a.sparse.sites[at / count] * count + at % count;
      T sum = 0;
      for (int64_t j = threadIdx.x % kWarp; j < a.hiddens; j += kWarp) {
        sum += b.weight[unit * a.hiddens + j] * state[j];
      }
      sum = warp_sum(sum);
      if (threadIdx.x % kWarp == 0) b.inputs[at] = sum + b.visible_bias()[unit];
    }
    __syncthreads();  // the inputs are whole
    for (int64_t e = begin + threadIdx.x; e < end; e += kEntryThreads) {
      T* const input = b.inputs + e * count;
      const uint32_t first = word(a.sparse.sites[e], 2 * step + 1);
      if (a.kind.family == Family::kBernoulli) {
        b.drawn[e] = bernoulli(first, odds_against(*input));
      } else if (a.kind.family == Family::kGaussian) {
        b.drawn[e] =
            *input + normal<T>(first, word(a.sparse.sites[e], 2 * step + 1, kSecondUniform));
      } else {
        T top = input[0], number = 0;
        for (int64_t k = 1; k < count; ++k) top = greater(top, input[k]);
        const auto weight = [&](int64_t k) { return power_of_two((input[k] - top) * T(kLog2E)); };
        choose_category(uniform<float>(first), count, weight, input);
        for (int64_t k = 0; k < count; ++k) number += T(k) * input[k];
        b.drawn[e] = number;
      }
    }
    __syncthreads();  // the visible state is whole
  }
}

template <class T>
__global__ void __launch_bounds__(kEntryThreads, 4)
    add_terms(const __grid_constant__ EntryBatch<T> b) {
  const RbmTraining& a = b.a;
  const bool later = defers(a);
  T *const to = later ? b.pending : b.weight, *const bias =
                                                  later ? b.bias_pending : b.visible_bias();
  const T rate = later ? 1 : T(a.lr[0]), bias_rate = (later ? 1 : T(a.lr[1])) / T(b.rows);
  each_owned(b, [&](int64_t n, int64_t e) {
    const Entry<T> data(a.kind, a.sparse.sites[e], b.data()[e]);
    const Entry<T> chain(a.kind, a.sparse.sites[e], b.drawn[e]);
    for (int64_t j = threadIdx.x % kWarp; j < a.hiddens; j += kWarp) {
      to[data.unit * a.hiddens + j] += b.hidden[n * a.hiddens + j] * (rate * data.amount);
      to[chain.unit * a.hiddens + j] +=
          b.hidden[(b.rows + n) * a.hiddens + j] * (rate * chain.amount);
    }
    if (threadIdx.x % kWarp != 0) return;
    const T share =
        bias_rate * (a.row_weights ? static_cast<const T*>(a.row_weights)[b.first + n] : 1);
    bias[data.unit] += share * data.amount;
    bias[chain.unit] -= share * chain.amount;
  });
}

// The dense trainer's sums over the hidden units: with no visible ones, it launches no others.
template <class T>
void weigh_hidden(const EntryBatch<T>& e, const Context& context) {
  const RbmTraining& a = e.a;
  Batch<T> b = {};
  b.visible.split = e.rows, b.visible.count = 2 * e.rows;
  b.hidden = e.hidden, b.hiddens = a.hiddens;
  b.row_weights = a.row_weights ? static_cast<const T*>(a.row_weights) + e.first : nullptr;
  b.hidden_bias = {static_cast<T*>(a.hidden_bias), static_cast<T*>(a.velocity[2]), T(a.lr[2]),
                   T(a.momentum), 1};
  b.sparsity_target = T(a.sparsity_target), b.sparsity_cost = T(a.sparsity_cost);
  launch(sum_columns<T>, ceil_div(a.hiddens, kColumns), dim3(kTileThreads),
         kTileThreads * sizeof(T), context, b);
}

}  // namespace

void train_on_entries(const RbmTraining& a, const Context& context) {
  visit_math(a.dtype, [&](auto t) {
    using T = decltype(t);
    const EntryRoom room(a);
    T* const w = static_cast<T*>(a.workspace);
    EntryBatch<T> b = {};
    b.a = a, b.weight = w + room.weight, b.pending = w + room.pending;
    b.bias_pending = w + room.bias_pending, b.stamps = reinterpret_cast<int*>(w + room.stamps);
    b.hidden = w + room.hidden, b.states = a.chains ? static_cast<T*>(a.chains) : w + room.states;
    b.inputs = w + room.inputs, b.drawn = w + room.drawn;

    const dim3 threads(kEntryThreads);
    const int64_t all = ceil_div(a.visibles * a.hiddens, kEntryThreads);
    const int64_t owners =
        lesser<int64_t>(ceil_div(a.visibles / a.kind.categories, kEntryWarps), 4 * context.threads);
    constexpr int64_t kBytes = kEntryThreads * sizeof(int64_t);
    launch(exchange_weights<T>, all, threads, 0, context, b, false);
    for (; b.first < a.rows; b.first += a.batch, ++b.number) {
      b.rows = lesser(a.batch, a.rows - b.first);
      if (defers(a) && b.number > 0) launch(catch_up<T>, owners, threads, kBytes, context, b);
      launch(entry_chains<T>, b.rows, threads, 0, context, b);
      weigh_hidden(b, context);
      launch(add_terms<T>, owners, threads, kBytes, context, b);
    }
    launch(exchange_weights<T>, all, threads, 0, context, b, true);
  });
}

}  // namespace regdeep::cuda
