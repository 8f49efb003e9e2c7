// Equations 4.2-4.4 of the thesis, as  x_p + sum_q w (x_q - x_p) / sum_q w:  summing differences
// keeps flat regions exact and an offset out of the rounding error.
#include "bilateral/folded.h"
#include "bilateral/rows.h"
#include "common/exp.h"
#include "common/kernels.h"

namespace regdeep::REGDEEP_ISA {
namespace {

// A cell is: values, sums of weighted differences, the sum of weights, then any separate guide.
int64_t forward_fields(const Filter& f) { return 2 * f.channels + 1 + f.guides; }

template <class T>
struct Weights {
  Vec<T> inv_sigma;
  int64_t channels, guides;
  bool l1;
};

// A self-guided plane of kChannels channels. The block's own pixels and sums stay in registers.
template <class T, int kChannels, bool kL1>
struct FixedPairs {
  using V = Vec<T>;
  static constexpr int kBlock = (kChannels == 1 ? 4 : 2) * kRegisters / 32;
  static constexpr int kFields = 2 * kChannels + 1;

  V* own;
  V inv_sigma, mine[kBlock][kFields];

  REGDEEP_INLINE FixedPairs(V* own, const Weights<T>& weights)
      : own(own), inv_sigma(weights.inv_sigma) {
    REGDEEP_UNROLL for (int i = 0; i < kBlock; ++i) {
      REGDEEP_UNROLL for (int k = 0; k < kFields; ++k) {
        mine[i][k] = k < kChannels ? own[i * kFields + k] : V{};
      }
    }
  }
  static constexpr int64_t fields() { return kFields; }

  template <class Logs>
  REGDEEP_INLINE void add(V* partners, const Logs& tap) {
    V difference[kBlock][kChannels], weight[kBlock];
    REGDEEP_UNROLL for (int i = 0; i < kBlock; ++i) {
      V exponent = tap.log_space(i), length = {};
      REGDEEP_UNROLL for (int c = 0; c < kChannels; ++c) {
        const V d = difference[i][c] = partners[i * kFields + c] - mine[i][c];
        if constexpr (kL1) {
          length = c ? length + magnitude<T>(d) : magnitude<T>(d);
        } else {
          exponent -= (d * inv_sigma) * (d * inv_sigma);
        }
      }
      if constexpr (kL1) exponent -= (length * inv_sigma) * (length * inv_sigma);
      weight[i] = exp2_fast<T>(exponent);
    }
    REGDEEP_UNROLL for (int i = 0; i < kBlock; ++i) {
      V* theirs = partners + i * kFields;
      REGDEEP_UNROLL for (int c = 0; c < kChannels; ++c) {
        // Clang would share the product, and so take three instructions.
        V &own_sum = mine[i][kChannels + c], &their_sum = theirs[kChannels + c];
        own_sum = multiply_add<T>(weight[i], difference[i][c], own_sum);
        their_sum = multiply_add<T>(-weight[i], difference[i][c], their_sum);
      }
      mine[i][kFields - 1] += weight[i];
      theirs[kFields - 1] += weight[i];
    }
  }

  REGDEEP_INLINE void finish(bool) {
    REGDEEP_UNROLL for (int i = 0; i < kBlock; ++i) {
      REGDEEP_UNROLL for (int k = kChannels; k < kFields; ++k) own[i * kFields + k] += mine[i][k];
    }
  }
};

// Any number of channels, with or without a guide.
template <class T>
struct AnyPairs {
  using V = Vec<T>;
  static constexpr int kBlock = kQuad;

  V* own;
  const Weights<T> weights;

  REGDEEP_INLINE AnyPairs(V* own, const Weights<T>& weights) : own(own), weights(weights) {}
  int64_t fields() const { return 2 * weights.channels + 1 + weights.guides; }

  REGDEEP_INLINE void add(V* partners, const Tap<T>& tap) {
    const int64_t channels = weights.channels, step = fields();
    const int64_t first = weights.guides ? 2 * channels + 1 : 0;
    V weight[kBlock];
    squared_distances<T, kBlock>(own + first, partners + first, step,
                                 weights.guides ? weights.guides : channels, weights.inv_sigma,
                                 weights.l1, weight);
    REGDEEP_UNROLL for (int i = 0; i < kBlock; ++i) {
      weight[i] = exp2_fast<T>(tap.log - weight[i]);
      own[i * step + 2 * channels] += weight[i];
      partners[i * step + 2 * channels] += weight[i];
    }
    for (int64_t c = 0; c < channels; ++c) {
      REGDEEP_UNROLL for (int i = 0; i < kBlock; ++i) {
        V *mine = own + i * step + c, *theirs = partners + i * step + c;
        const V difference = *theirs - *mine;
        mine[channels] += weight[i] * difference;
        theirs[channels] -= weight[i] * difference;
      }
    }
  }
  void finish(bool) {}
};

template <class T>
void sweep(const HalfWindow<T>& window, const Weights<T>& weights) {
  if (weights.guides || (weights.channels != 1 && weights.channels != 3)) {
    window.template sweep<AnyPairs<T>>(weights);
  } else if (weights.channels == 1) {
    window.template sweep<FixedPairs<T, 1, false>>(weights);
  } else if (weights.l1) {
    window.template sweep<FixedPairs<T, 3, true>>(weights);
  } else {
    window.template sweep<FixedPairs<T, 3, false>>(weights);
  }
}

void sweep(const FoldedWindow& window, const Weights<float>& weights) {
  window.start(
      [](Vec<float>* cell, Vec<float> weight) { cell[1] = Vec<float>{}, cell[2] = weight; });
  window.sweep<FixedPairs<float, 1, false>>(weights);
}

template <class T, class Window>
void filter_tile(const BilateralForward& args, Tile<T>& tile, const Window& window) {
  constexpr bool kFolded = std::is_same_v<Window, FoldedWindow>;
  using V = Vec<T>;
  const Filter& f = args.filter;
  const int64_t channels = f.channels, total = 2 * channels;
  const V unit = load_in_range(tile, args.input, channels, 0), restore = 1 / unit;
  const V guide_unit = f.guides ? load_in_range(tile, args.guide, f.guides, total + 1) : unit;
  const Weights<T> weights = {range_inv_sigmas(tile, guide_unit), channels, f.guides, f.l1};

  int64_t slot = 0;
  for (int iteration = 0; iteration < args.iterations; ++iteration) {
    if (iteration > 0 && !kFolded) tile.renew_border(channels);
    if (iteration == 0 || !kFolded)
      tile.each_cell([=](V* cell) { cell[channels] = V{}, cell[total] = splat<T>(1); });
    for (int64_t k = channels + 1; k < total; ++k) tile.each_cell([=](V* cell) { cell[k] = V{}; });
    sweep(window, weights);

    for (int64_t c = 0; c < channels; ++c) {
      tile.each_pixel([=](V* cell) { cell[c] += cell[channels + c] /= cell[total]; });
    }
    if (args.keep >> iteration & 1)
      tile.store(args.output, slot++ * args.slot_stride, channels, 0, restore);
  }
  if (args.carry.data) tile.store(args.carry, 0, channels, 0, restore);
  if (args.shift.data) tile.store(args.shift, 0, channels, channels, restore);
  if (!args.normaliser.data) return;
  if constexpr (kFolded) window.finish();
  tile.store(args.normaliser, 0, 1, total, splat<T>(1));
}

template <class T>
Tiling forward_tiling(const Filter& f, const Context& context) {
  return choose_tiling(f, false, forward_fields(f), kLanes<T>, context.threads);
}

}  // namespace

int64_t bilateral_partials(const Filter& f, const Context& context);

// A plane that is one tile stays in cache from one iteration to the next.
BilateralPlan bilateral_plan(const Filter& f, const Context& context) {
  if (rows_suit(f)) return {1, false, bilateral_partials(f, context)};
  const Tiling tiling =
      visit_math(f.dtype, [&](auto t) { return forward_tiling<decltype(t)>(f, context); });
  return {tiling.per_plane() == 1 ? 32 : 1, false, bilateral_partials(f, context)};
}

void bilateral_forward(const BilateralForward& args, const Context& context) {
  if (rows_suit(args.filter)) return filter_rows(args, context);
  visit_math(args.filter.dtype, [&](auto t) {
    using T = decltype(t);
    const Tiling tiling = forward_tiling<T>(args.filter, context);
    const auto work = [&](Tile<T>& tile, const auto& window, int64_t) {
      filter_tile(args, tile, window);
    };
    const int64_t fields = forward_fields(args.filter);
    if constexpr (sizeof(T) == 4) {
      if (FoldedWindow::suits(args.filter)) {
        return each_tile<T, FoldedWindow>(args.filter, tiling, fields, context, work);
      }
    }
    each_tile<T>(args.filter, tiling, fields, context, work);
  });
}

}  // namespace regdeep::REGDEEP_ISA
