// The gradient of one iteration, over the image and its border, which is then folded back. Small
// planes have their border folded into the weights instead.
#include "bilateral/folded.h"
#include "common/exp.h"
#include "common/kernels.h"

namespace regdeep::REGDEEP_ISA {
namespace {

// A cell is: values, scaled, their gradient, drift, then any separate guide and its gradient.
int64_t backward_fields(const Filter& f) { return 3 * f.channels + 1 + 2 * f.guides; }

template <class T>
struct Sweep {
  // `gradient_scale` turns rate * weight * u into a gradient: it is inv_sigma / kGaussian^2
  // in the caller's units.
  Vec<T> inv_sigma, gradient_scale;
  int64_t channels, guides;
  bool l1, of_sigmas;
  Vec<T> sigma_sums[4];
};

// kChannels > 0 fixes the channels of a self-guided plane; 0 takes any number, and any guide.
template <class T, int kChannels>
struct Pairs {
  using V = Vec<T>;
  static constexpr int kBlock = kChannels == 1 ? kRegisters / 8 : 2;

  V* own;
  Sweep<T>& sweep;
  const V inv_sigma, gradient_scale;
  const int64_t any_channels, any_guides;
  const bool l1, of_sigmas;
  V sigma_sums[4] = {}, mine[kBlock][kChannels ? kChannels : 1] = {};

  REGDEEP_INLINE Pairs(V* own, Sweep<T>& s)
      : own(own),
        sweep(s),
        inv_sigma(s.inv_sigma),
        gradient_scale(s.gradient_scale),
        any_channels(s.channels),
        any_guides(s.guides),
        l1(kChannels != 1 && s.l1),
        of_sigmas(s.of_sigmas) {}
  int64_t channels() const { return kChannels ? kChannels : any_channels; }
  int64_t guides() const { return kChannels ? 0 : any_guides; }
  int64_t fields() const { return 3 * channels() + 1 + 2 * guides(); }

  REGDEEP_INLINE void add(V* partners, const Tap<T>& tap) {
    const int64_t n = channels(), step = fields(), scaled = n, gradient = 2 * n, drift = 3 * n;
    const int64_t guide = guides() ? drift + 1 : 0, count = guides() ? guides() : n;
    const V far = splat<T>(kFar);
    V squares[kBlock], weights[kBlock], total = {};
    squared_distances<T, kBlock>(own + guide, partners + guide, step, count, inv_sigma, l1,
                                 squares);
    REGDEEP_UNROLL for (int i = 0; i < kBlock; ++i) weights[i] = exp2_fast<T>(tap.log - squares[i]);

    REGDEEP_UNROLL for (int i = 0; i < kBlock; ++i) {
      V *p = own + i * step, *q = partners + i * step;
      const V weight = weights[i];
      V rate = -p[drift] - q[drift], length = {};
      for (int64_t c = 0; c < n; ++c) rate += (q[c] - p[c]) * (p[scaled + c] - q[scaled + c]);
      rate *= weight;
      if (of_sigmas) total += rate, sigma_sums[0] += rate * lesser(squares[i], far * far);

      if (l1) {
        for (int64_t k = 0; k < count; ++k) length += magnitude<T>(q[guide + k] - p[guide + k]);
        length = lesser(length * inv_sigma, far);
      }
      // How strongly channel k of the guide draws p toward q.
      const auto force = [&](int64_t k) REGDEEP_INLINE_LAMBDA {
        const V d = q[guide + k] - p[guide + k];
        const V u = l1 ? (d > 0   ? length
                          : d < 0 ? -length
                                  : V{})
                       : greater(lesser(d * inv_sigma, far), -far);
        return rate * u * gradient_scale;
      };
      for (int64_t c = 0; c < n; ++c) {
        const V drawn = guides() ? V{} : force(c), to_p = q[scaled + c], to_q = p[scaled + c];
        const V theirs = q[gradient + c];
        (kChannels ? mine[i][c] : p[gradient + c]) += weight * to_p + drawn;
        q[gradient + c] = theirs + (weight * to_q - drawn);
      }
      for (int64_t k = 0; k < guides(); ++k) {
        const V drawn = force(k);
        p[guide + count + k] += drawn;
        q[guide + count + k] -= drawn;
      }
    }
    if (!of_sigmas) return;
    REGDEEP_UNROLL for (int axis = 0; axis < 3; ++axis) sigma_sums[1 + axis] +=
        total * tap.squares[axis];
  }

  // A pair counts toward the sigmas in the one tile that holds its first pixel.
  REGDEEP_INLINE void finish(bool inside) {
    REGDEEP_UNROLL for (int i = 0; i < kBlock; ++i) {
      for (int c = 0; c < kChannels; ++c) own[i * fields() + 2 * kChannels + c] += mine[i][c];
    }
    if (!inside) return;
    REGDEEP_UNROLL for (int k = 0; k < 4; ++k) sweep.sigma_sums[k] += sigma_sums[k];
  }
};

template <class T>
void differentiate_tile(const BilateralBackward& args, Tile<T>& tile, const HalfWindow<T>& window,
                        int64_t first_tile) {
  using V = Vec<T>;
  const Filter& f = args.filter;
  const int64_t n = f.channels, drift = 3 * n, guide_gradient = drift + 1 + f.guides;
  const V unit = load_in_range(tile, args.input, n, 0);
  const V guide_unit = f.guides ? load_in_range(tile, args.guide, f.guides, drift + 1) : unit;
  tile.load(args.scaled, n, n, false);
  tile.load(args.drift, 1, drift, false);
  tile.each_cell([&](V* cell) {
    cell[drift] *= unit;
    // A pixel is in its own window, with weight 1.
    for (int64_t c = 0; c < n; ++c) cell[2 * n + c] = cell[n + c];
    for (int64_t k = 0; k < f.guides; ++k) cell[guide_gradient + k] = V{};
  });

  Sweep<T> sweep = {range_inv_sigmas(tile, guide_unit),
                    range_inv_sigmas(tile, unit * T(kGaussian * kGaussian)),
                    n,
                    f.guides,
                    f.l1,
                    args.sigma_sums != nullptr,
                    {}};
  if (f.guides || (n != 1 && n != 3)) {
    window.template sweep<Pairs<T, 0>>(sweep);
  } else if (n == 1) {
    window.template sweep<Pairs<T, 1>>(sweep);
  } else {
    window.template sweep<Pairs<T, 3>>(sweep);
  }

  tile.store(args.padded_input, 0, n, 2 * n, splat<T>(1));
  tile.store(args.padded_guide, 0, f.guides, guide_gradient, splat<T>(1));
  for (int l = 0; args.sigma_sums && l < tile.used; ++l) {
    for (int k = 0; k < 4; ++k) {
      args.sigma_sums[4 * (first_tile + l) + k] = double(sweep.sigma_sums[k][l]) / unit[l];
    }
  }
}

// Pairs of one self-guided channel, where the sigmas need no gradient.
struct FoldedPairs {
  using V = Vec<float>;
  static constexpr int kBlock = kRegisters / 8, kFields = 4;
  enum { kValue, kScaled, kGradient, kDrift };

  V* own;
  const V inv_sigma, gradient_scale;
  V mine[kBlock] = {};

  REGDEEP_INLINE FoldedPairs(V* own, const Sweep<float>& s)
      : own(own), inv_sigma(s.inv_sigma), gradient_scale(s.gradient_scale) {}

  template <class Logs>
  REGDEEP_INLINE void add(V* partners, const Logs& tap) {
    V difference[kBlock], weight[kBlock];
    REGDEEP_UNROLL for (int i = 0; i < kBlock; ++i) {
      const V d = difference[i] = partners[i * kFields + kValue] - own[i * kFields + kValue];
      weight[i] = exp2_fast<float>(tap.log_space(i) - (d * inv_sigma) * (d * inv_sigma));
    }
    REGDEEP_UNROLL for (int i = 0; i < kBlock; ++i) {
      V *const p = own + i * kFields, *const q = partners + i * kFields;
      const V rate = difference[i] * (p[kScaled] - q[kScaled]) - (p[kDrift] + q[kDrift]);
      // The weight comes first: it is 0 where difference * inv_sigma would overflow.
      const V force = rate * (weight[i] * difference[i] * inv_sigma);
      mine[i] = multiply_add<float>(force, gradient_scale, mine[i] + weight[i] * q[kScaled]);
      q[kGradient] =
          multiply_add<float>(-force, gradient_scale, q[kGradient] + weight[i] * p[kScaled]);
    }
  }

  REGDEEP_INLINE void finish(bool) {
    REGDEEP_UNROLL for (int i = 0; i < kBlock; ++i) own[i * kFields + kGradient] += mine[i];
  }
};

void differentiate_folded(const BilateralBackward& args, Tile<float>& tile,
                          const FoldedWindow& window) {
  using V = Vec<float>;
  using P = FoldedPairs;
  const Tiling& t = tile.tiling;
  const V unit = load_in_range(tile, args.input, 1, P::kValue, false);
  tile.load(args.scaled, 1, P::kScaled, false);
  tile.load(args.drift, 1, P::kDrift, false);
  V* cell = tile.cell(0, -t.halo[1], -t.halo[2]);
  for (int64_t y = -t.halo[1]; y < t.size[1] + t.halo[1]; ++y) {
    for (int64_t x = -t.halo[2]; x < t.size[2] + t.halo[2]; ++x, cell += P::kFields) {
      // The weights hold this share, and the normaliser that both were divided by does not.
      const V doubling = 1 / window.share(y, x);
      cell[P::kScaled] *= doubling, cell[P::kDrift] *= doubling * unit, cell[P::kGradient] = V{};
    }
  }
  window.start([](V* own, V weight) { own[P::kGradient] = weight * own[P::kScaled]; });
  Sweep<float> sweep = {};
  sweep.inv_sigma = range_inv_sigmas(tile, unit);
  sweep.gradient_scale = range_inv_sigmas(tile, unit * float(kGaussian * kGaussian));
  window.sweep<P>(sweep);
  tile.store(args.grad_input, 0, 1, P::kGradient, splat(1.f));
}

// Both images are contiguous.
template <class T>
void fold(const Filter& f, const Image& padded, const Image& result, int64_t channels,
          int threads) {
  const int64_t depth = f.size[0], height = f.size[1], width = f.size[2], r = f.radius[2];
  parallel_ranges(threads, f.samples * channels * depth * height, [&](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row) {
      const int64_t plane = row / (depth * height), n = plane / channels, c = plane % channels;
      T* to = static_cast<T*>(result.data) + row * width;
      std::fill_n(to, width, T(0));
      each_reader(f, 0, row / height % depth, [&](int64_t z) {
        each_reader(f, 1, row % height, [&](int64_t y) {
          const T* from = static_cast<const T*>(padded.data) + padded.offset(n, c, z, y, r);
          for (int64_t x = 0; x < width; ++x) to[x] += from[x];
          if (f.border == Border::kConstant) return;
          for (int64_t k = 1; k <= r; ++k) {
            to[f.source(2, -k)] += from[-k];
            to[f.source(2, width - 1 + k)] += from[width - 1 + k];
          }
        });
      });
    }
  });
}

template <class T>
Tiling backward_tiling(const Filter& f, const Context& context) {
  return choose_tiling(f, true, backward_fields(f), kLanes<T>, context.threads);
}

}  // namespace

int64_t bilateral_partials(const Filter& f, const Context& context) {
  return visit_math(f.dtype,
                    [&](auto t) { return backward_tiling<decltype(t)>(f, context).per_plane(); });
}

void bilateral_backward(const BilateralBackward& args, const Context& context) {
  const Filter& f = args.filter;
  if (f.dtype != DType::kFloat64 && !args.sigma_sums && FoldedWindow::suits(f)) {
    constexpr int kFields = FoldedPairs::kFields;
    const Tiling tiling = choose_tiling(f, false, kFields, kLanes<float>, context.threads);
    return each_tile<float, FoldedWindow>(
        f, tiling, kFields, context, [&](Tile<float>& tile, const FoldedWindow& window, int64_t) {
          differentiate_folded(args, tile, window);
        });
  }
  visit_math(f.dtype, [&](auto t) {
    using T = decltype(t);
    each_tile<T>(f, backward_tiling<T>(f, context), backward_fields(f), context,
                 [&](Tile<T>& tile, const HalfWindow<T>& window, int64_t first_tile) {
                   differentiate_tile(args, tile, window, first_tile);
                 });
    fold<T>(f, args.padded_input, args.grad_input, f.groups * f.channels, context.threads);
    fold<T>(f, args.padded_guide, args.grad_guide, f.groups * f.guides, context.threads);
  });
}

}  // namespace regdeep::REGDEEP_ISA
