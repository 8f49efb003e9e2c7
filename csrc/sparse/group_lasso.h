// The sparse group lasso for one signal, by accelerated proximal gradient steps with restarts.
#pragma once

#include "sparse/active_set.h"

namespace regdeep {

// The steps run on a working set of atoms, with a copy of its Gram matrix that stays in the cache.
// Between runs of steps, the atoms that most violate optimality join it. A set that outgrows the
// copy becomes the whole dictionary.
template <class T, class Lanes>
class GroupLasso {
 public:
  REGDEEP_DEVICE GroupLasso(const SparseCode& args, int64_t signal, void* workspace,
                            typename Lanes::Poll& poll)
      : a(args),
        poll(poll),
        atoms(int(a.atoms)),
        signal(signal),
        workspace(static_cast<T*>(workspace)),
        curvature(T(0.05 * *a.curvature)) {}

  REGDEEP_DEVICE void solve() {
    const double goal = std::sqrt(squared_goal(a, signal)), inverse = 1 / a.sizes[2 * signal];
    T *const code = array(kCode), *const correlation = array(kCorrelation),
             *const chosen = array(kChosen);
    Lanes::each(atoms, [&](int j) {
      code[j] = chosen[j] = 0, correlation[j] = target()[j];
      array(kAllPenalties)[j] = T(lesser(a.penalty[j] * inverse, kBarred));
      array(kAllWeights)[j] = T(lesser(a.group_penalty[j] * inverse, kHeaviest));
    });
    const T* const weights = array(kAllWeights);
    even = !Lanes::any(int(a.real_atoms), [&](int j) { return weights[j] != weights[0]; });
    Lanes::each(int(a.real_atoms),
                [&](int j) { array(kRest)[j] = j == 0 || a.labels[j] != a.labels[j - 1]; });
    all_groups =
        Lanes::nonzeros(array(kRest), int(a.real_atoms), indices(kAllStarts), array(kValues));

    bool finished = false;
    for (double residual = 0;;) {  // the length of a subgradient in the working set
      const double violation = score();
      finished = !(residual * residual + violation * violation > goal * goal);
      if (finished) break;
      const bool grew = choose();
      finished = !grew && !(residual > goal);
      if (finished) break;
      if (steps >= a.most_iterations) {
        finished = !(std::sqrt(residual * residual + violation * violation) > a.slack * goal);
        break;
      }
      poll(atoms);
      if (grew) gather();
      // A set that is likely to change again is not worth solving well.
      residual = descend(whole || !grew ? goal : greater(goal, kRough * violation));
      Lanes::each_scalar(size, [&](int i) { code[indices(kMembers)[i]] = array(kLast)[i]; });
      finished = whole && !(residual > goal);
      if (finished) break;
      correlate(code, target(), static_cast<const T*>(a.gram), atoms, correlation);
    }
    conclude<T, Lanes>(a, signal, finished ? kSolved : kUnfinished, a.order, int(a.real_atoms),
                       [&](int j) { return code[j] / a.lengths[j] * a.sizes[2 * signal]; });
  }

 private:
  static constexpr int kJoining = 32;
  static constexpr double kRough = 0.1;
  static constexpr double kHeaviest = 1e15;  // whose square is finite in float

  // The workspace is these arrays, each with a place for every atom, and then the copy of G. The
  // correlation of a point z is c - G z.
  enum Array {
    // For each atom.
    kCode,
    kCorrelation,
    kChosen,
    kScore,
    kThreshold,
    kAllStarts,
    kAllPenalties,
    kAllWeights,
    // For each member. The points are the last, the one ahead of it, and the next.
    kMembers,
    kTarget,
    kPenalty,
    kWeights,
    kLast,
    kLastCorrelation,
    kAhead,
    kAheadCorrelation,
    kNext,
    kNextCorrelation,
    kMove,
    kRest,
    kStarts,
    kNonzeros,
    kValues,
    kCopy,
  };
  static_assert(kCopy == kGroupLassoArrays);

  REGDEEP_DEVICE T* array(Array which) const { return workspace + int64_t(which) * atoms; }
  REGDEEP_DEVICE int* indices(Array which) const { return reinterpret_cast<int*>(array(which)); }
  REGDEEP_DEVICE const T* target() const {
    return static_cast<const T*>(a.targets) + signal * atoms;
  }

  REGDEEP_DEVICE T soft(T value, T bound) const {
    return greater(value - bound, T(0)) + (a.positive ? 0 : lesser(value + bound, T(0)));
  }

  // The proximal step of  step |w z|,  by one lane.
  REGDEEP_DEVICE void shrink_group(T* values, const T* weights, int count, T step) const {
    if (even) {
      const T length = std::sqrt(Lanes::squares(values, count)), bound = weights[0] * step;
      const T keep = length > bound ? 1 - bound / length : 0;
      for (int j = 0; j < count; ++j) values[j] *= keep;
      return;
    }
    // z = v t / (t + step w^2), where t = |w z| makes  s = |w v / (t + step w^2)|  equal 1. The
    // inverse of s is concave and nearly linear in t, so Newton's steps rise to it from zero.
    const auto stiffness = [&](int j) {
      return greater(double(step) * weights[j] * weights[j], 1e-100);
    };
    double t = 0;
    for (int round = 0; round < 50; ++round) {
      double sum = 0, slope = 0;
      for (int j = 0; j < count; ++j) {
        const double inverse = 1 / (t + stiffness(j)), part = inverse * weights[j] * values[j];
        sum += part * part, slope += part * part * inverse;
      }
      const double rise = (std::sqrt(sum) - 1) * sum / slope;
      if (!(rise > std::numeric_limits<T>::epsilon() * t)) break;
      t += rise;
    }
    for (int j = 0; j < count; ++j) {
      if (weights[j] > 0) values[j] *= T(t / (t + stiffness(j)));
    }
  }

  REGDEEP_DEVICE void correlate(const T* z, const T* start, const T* gram, int width,
                                T* correlation) {
    const int count = Lanes::nonzeros(z, width, indices(kNonzeros), array(kValues));
    Lanes::subtract_rows(start, gram, width, indices(kNonzeros), array(kValues), count,
                         correlation);
  }

  // Scores the atoms at zero by the shortest subgradient, and returns its length over them.
  REGDEEP_DEVICE double score() {
    const T *const code = array(kCode), *const correlation = array(kCorrelation);
    const T* const penalty = array(kAllPenalties);
    T* const scores = array(kScore);
    Lanes::each(atoms, [&](int j) {
      const T excess = std::abs(soft(correlation[j], penalty[j]));
      scores[j] = code[j] == 0 ? excess : 0;
    });
    const int* const starts = indices(kAllStarts);
    Lanes::each_scalar(all_groups, [&](int g) {
      const int begin = starts[g];
      const int count = (g + 1 < all_groups ? starts[g + 1] : int(a.real_atoms)) - begin;
      if (Lanes::squares(code + begin, count) == 0)
        shrink_group(scores + begin, array(kAllWeights) + begin, count, 1);
    });
    return std::sqrt(Lanes::dot(scores, scores, atoms));
  }

  // Adds the best scores to the working set, and returns whether there were any.
  REGDEEP_DEVICE bool choose() {
    T *const chosen = array(kChosen), *const threshold = array(kThreshold);
    Lanes::each(atoms, [&](int j) { threshold[j] = chosen[j] * std::numeric_limits<T>::max(); });
    int joined = 0;
    for (; joined < greater(kJoining, size / 2); ++joined) {
      const Best<T> best = Lanes::most_above(array(kScore), threshold, atoms, true);
      if (!(best.value > 0)) break;
      Lanes::each(1, [&](int) {
        chosen[best.index] = 1, threshold[best.index] = std::numeric_limits<T>::max();
      });
    }
    size += joined;
    return joined > 0;
  }

  // Copies out the members' problem, padded with zeros.
  REGDEEP_DEVICE void gather() {
    whole = size > a.capacity;
    if (whole) Lanes::each(atoms, [&](int j) { array(kChosen)[j] = 1; });
    int* const members = indices(kMembers);
    size = Lanes::nonzeros(array(kChosen), atoms, members, array(kValues));
    const int width = int(round_up(size, 16));
    const auto copy = [&](const T* from, T* to) {
      Lanes::each_scalar(size, [&](int i) { to[i] = from[members[i]]; });
      Lanes::each(width - size, [&](int i) { to[size + i] = 0; });
    };
    copy(target(), array(kTarget));
    copy(array(kAllPenalties), array(kPenalty));
    copy(array(kAllWeights), array(kWeights));
    copy(array(kCode), array(kLast));
    copy(array(kCorrelation), array(kLastCorrelation));
    for (int64_t r = 0; r < size && !whole; ++r) {
      copy(static_cast<const T*>(a.gram) + int64_t(members[r]) * atoms, array(kCopy) + r * width);
    }
    Lanes::each(size, [&](int i) {
      array(kRest)[i] = i == 0 || a.labels[members[i]] != a.labels[members[i - 1]];
    });
    groups = Lanes::nonzeros(array(kRest), size, indices(kStarts), array(kValues));
  }

  // Steps until a subgradient is no longer than `goal`, and returns its length. The curvature along
  // a sparse code is far below G's largest eigenvalue, so the step adapts. A correlation is linear
  // in its point, and that of an extrapolated point costs no product.
  REGDEEP_DEVICE double descend(double goal) {
    const int width = int(round_up(size, 16));
    const T* const gram = whole ? static_cast<const T*>(a.gram) : array(kCopy);
    T *const z = array(kLast), *const y = array(kAhead), *const next = array(kNext);
    T *const z_correlation = array(kLastCorrelation), *const y_correlation =
                                                          array(kAheadCorrelation);
    T *const next_correlation = array(kNextCorrelation), *const move = array(kMove),
             *const rest = array(kRest);
    T* const gain = array(kValues);
    const T* const penalty = array(kPenalty);
    const int* const starts = indices(kStarts);
    Lanes::each(width, [&](int j) { y[j] = z[j], y_correlation[j] = z_correlation[j]; });

    double residual = std::numeric_limits<double>::infinity();
    for (T momentum = 1; steps < a.most_iterations && residual > goal; ++steps) {
      poll(int64_t(width) * width);
      const T step = 1 / curvature;
      Lanes::each(
          width, [&](int j) { next[j] = soft(y[j] + step * y_correlation[j], step * penalty[j]); });
      Lanes::each_scalar(groups, [&](int g) {
        const int count = (g + 1 < groups ? starts[g + 1] : size) - starts[g];
        shrink_group(next + starts[g], array(kWeights) + starts[g], count, step);
      });
      correlate(next, array(kTarget), gram, width, next_correlation);
      Lanes::each(width, [&](int j) {
        move[j] = next[j] - y[j], rest[j] = y_correlation[j] - next_correlation[j];
      });
      if (curvature < T(*a.curvature) &&
          Lanes::dot(move, rest, width) > curvature * Lanes::dot(move, move, width)) {
        curvature = lesser(2 * curvature, T(*a.curvature));
        continue;
      }
      // (G - curvature) move is a subgradient at `next`.
      Lanes::each(width, [&](int j) { rest[j] -= curvature * move[j], gain[j] = next[j] - z[j]; });
      residual = std::sqrt(Lanes::dot(rest, rest, width));
      if (Lanes::dot(move, gain, width) < 0) momentum = 1;
      const T later = (1 + std::sqrt(1 + 4 * momentum * momentum)) / 2,
              ahead = (momentum - 1) / later;
      Lanes::each(width, [&](int j) { y[j] = next[j] + ahead * gain[j], z[j] = next[j]; });
      Lanes::each(width, [&](int j) {
        y_correlation[j] = next_correlation[j] + ahead * (next_correlation[j] - z_correlation[j]),
        z_correlation[j] = next_correlation[j];
      });
      momentum = later;
      curvature = greater(curvature * T(0.85), T(1e-3 * *a.curvature));
    }
    return residual;
  }

  const SparseCode& a;
  typename Lanes::Poll& poll;
  const int atoms;
  const int64_t signal;
  T* const workspace;
  T curvature;
  int size = 0, groups = 0;  // of the working set
  int all_groups = 0;
  bool whole = false;
  bool even = true;  // whether all atoms have one weight in the group penalty
  int64_t steps = 0;
};

// What a kernel is compiled for. OMP and the lasso share theirs.
enum class Job { kSearch, kDirectSearch, kSupport, kDirectSupport, kGroups };

REGDEEP_INLINE Job job_of(const SparseCode& args) {
  if (args.solver == Solver::kGroupLasso) return Job::kGroups;
  return Job(2 * (args.solver == Solver::kSupport) + !args.gram);
}

template <class T, class Lanes, Job kJob>
REGDEEP_DEVICE void solve(const SparseCode& args, int64_t signal, void* workspace,
                          typename Lanes::Poll& poll) {
  if (args.only != kSolved && args.outcomes[signal] != args.only) return;
  if constexpr (kJob == Job::kGroups) {
    GroupLasso<T, Lanes>(args, signal, workspace, poll).solve();
  } else {
    constexpr bool kDirect = kJob == Job::kDirectSearch || kJob == Job::kDirectSupport;
    ActiveSet<T, Lanes, kDirect> set(args, signal, workspace, poll);
    if constexpr (kJob == Job::kSearch || kJob == Job::kDirectSearch) {
      set.solve();
    } else {
      set.solve_on_support();
    }
  }
}

}  // namespace regdeep
