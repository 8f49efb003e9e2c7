// The update of one element, for the CPU and the GPU alike.
#pragma once

#include <cmath>

#include "pwd/args.h"

namespace regdeep {

enum class Mode { kShrink, kAnchor, kSgd, kMomentum, kAdam, kAmsgrad };

template <class Stored>
REGDEEP_INLINE bool rounds_to(float value, Stored stored) {
  return Stored(value).bits == stored.bits;
}

template <class StoredType, Mode kMode>
struct Update {
  using Stored = StoredType;
  using T = Math<Stored>;
  static constexpr bool kAdam = kMode == Mode::kAdam || kMode == Mode::kAmsgrad;
  static constexpr bool kGrad = kMode != Mode::kShrink && kMode != Mode::kAnchor;
  static constexpr bool kWritesFirst = kAdam || kMode == Mode::kMomentum;
  static constexpr bool kReadsFirst = kWritesFirst || kMode == Mode::kAnchor;
  static constexpr bool kPeak = kMode == Mode::kAmsgrad;
  static constexpr bool kResidual = sizeof(Stored) == 2;

  T scale, lr, weight_decay, momentum, gain, beta, beta2, gain2, eps, unbias;
  bool nesterov, unscales;

  REGDEEP_INLINE Update(const OptimizerStep& step, const StepGroup& g, const StepTensor& t,
                        bool decays)
      : scale(T(g.maximize ? -1 : 1) / T(step.grad_scale.get())),
        lr(g.lr.get()),
        weight_decay(g.weight_decay),
        momentum(g.momentum),
        gain(g.gain),
        beta(decays ? g.pwd_beta : 1),
        beta2(g.beta2),
        gain2(1 - g.beta2),
        eps(g.eps),
        unbias(1),
        nesterov(g.nesterov),
        unscales(kGrad && step.unscales),
        unscale_(1 / T(step.grad_scale.get())) {
    if constexpr (kAdam) {
      // 1 - b^n as -expm1(n log b), which keeps its digits in float.
      const T n = T(*t.step) + 1;
      weight_decay *= lr;
      lr /= -std::expm1(n * T(g.log_momentum));
      unbias = 1 / std::sqrt(-std::expm1(n * T(g.log_beta2)));
    } else if constexpr (kMode == Mode::kMomentum) {
      // As in torch, the buffer starts as the first gradient, undamped.
      if (*t.step == 0) gain = 1;
    }
  }

  // Arrays that this mode does not use are never touched.
  REGDEEP_INLINE void operator()(int64_t i, Stored* param, const Stored* grad, T* first, T* second,
                                 T* peak, float* residual) const {
    T w = T(param[i]);
    if constexpr (kResidual) {
      // A residual that we left rounds away. Any other belongs to a weight that was overwritten.
      const T exact = w + residual[i];
      w = rounds_to(exact, param[i]) ? exact : w;
    }
    // An infinite weight, as in a mask, is not decayed: that would take inf - inf or 0 * inf.
    const bool infinite = std::fabs(w) == T(INFINITY);
    const T decayed = infinite ? T(0) : w;
    if constexpr (kAdam) {
      const T g = T(grad[i]) * scale;
      const T mean = first[i] = momentum * first[i] + gain * g;
      T square = second[i] = beta2 * second[i] + gain2 * g * g;
      if constexpr (kPeak) square = peak[i] = greater(square, peak[i]);
      w -= weight_decay * decayed + lr * mean / (std::sqrt(square) * unbias + eps);
    } else if constexpr (kGrad) {
      T g = T(grad[i]) * scale + weight_decay * decayed;
      if constexpr (kMode == Mode::kMomentum) {
        const T buffer = first[i] = momentum * first[i] + gain * g;
        g = nesterov ? g + momentum * buffer : buffer;
      }
      w -= lr * g;
    }
    // Equation 5.7: the decay follows the update, and does not depend on the learning rate.
    if constexpr (kMode == Mode::kAnchor) {
      const T anchor = first[i];
      w = infinite ? w : anchor + beta * (w - anchor);
    } else {
      w *= infinite ? T(1) : beta;
    }
    const Stored rounded = param[i] = Stored(w);
    if constexpr (kResidual) residual[i] = w - T(rounded);
  }

  REGDEEP_INLINE void unscale(Stored& grad) const { grad = Stored(T(grad) * unscale_); }

 private:
  T unscale_;
};

// Calls visit(update) with the Update that a tensor needs in this step, if it needs one. kRule only
// spares compiling the modes of other rules.
template <Rule kRule, class Visit>
REGDEEP_INLINE void visit_update(const OptimizerStep& step, const StepGroup& g, const StepTensor& t,
                                 Visit visit) {
  const bool decays = g.pwd_beta != 1 && (*step.clock + 1) % g.pwd_period == 0;
  if (!t.grad && !decays) return;
  const auto with_type = [&](auto stored) {
    using S = decltype(stored);
    if constexpr (kRule == Rule::kDecay) {
      if (t.first) return visit(Update<S, Mode::kAnchor>(step, g, t, decays));
    } else if constexpr (kRule == Rule::kSgd) {
      if (t.grad && t.first) return visit(Update<S, Mode::kMomentum>(step, g, t, decays));
      if (t.grad) return visit(Update<S, Mode::kSgd>(step, g, t, decays));
    } else {
      if (t.grad && t.peak) return visit(Update<S, Mode::kAmsgrad>(step, g, t, decays));
      if (t.grad) return visit(Update<S, Mode::kAdam>(step, g, t, decays));
    }
    visit(Update<S, Mode::kShrink>(step, g, t, decays));
  };
  switch (t.dtype) {
    case DType::kFloat64:
      return with_type(double());
    case DType::kFloat16:
      return with_type(Half());
    case DType::kBFloat16:
      return with_type(BFloat16());
    default:
      return with_type(float());
  }
}

// Calls visit(rule) with the rule as a compile-time constant.
template <class Visit>
inline void visit_rule(Rule rule, Visit visit) {
  if (rule == Rule::kDecay) visit(std::integral_constant<Rule, Rule::kDecay>());
  if (rule == Rule::kSgd) visit(std::integral_constant<Rule, Rule::kSgd>());
  if (rule == Rule::kAdamW) visit(std::integral_constant<Rule, Rule::kAdamW>());
}

}  // namespace regdeep
