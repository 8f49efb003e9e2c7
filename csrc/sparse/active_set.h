// Orthogonal matching pursuit, the lasso and their gradient for one signal, on the CPU and the GPU.
#pragma once

#include <type_traits>

#include "sparse/signal.h"

namespace regdeep {

// The atoms in a code, with a factor M of the inverse of their Gram matrix: M^T M = G^-1. While
// atoms only join, M is the inverse of the Cholesky factor. Products with it have no chain of
// dependent steps, as triangular solves would. It is kept in double, whatever T is.
//
// The usual solver reads G, whose rounding swamps the distance between nearly dependent atoms. The
// direct one keeps the residual, and forms the entries of G that it needs from the atoms, in
// double. It is slower, and takes the signals that the other doubts, and those with a mask.
//
// With kOnDemand, `solve` stops at an atom whose row of G is missing, and goes on when called
// again. A GPU, where no solver outlives a launch, calls `resume`.
template <class T, class Lanes, bool kDirect, bool kOnDemand = false>
class ActiveSet {
 public:
  REGDEEP_DEVICE ActiveSet(const SparseCode& args, int64_t signal, void* workspace,
                           typename Lanes::Poll& poll)
      : a(args),
        poll(poll),
        atoms(int(a.atoms)),
        width(int(a.width)),
        stride(a.layout.stride),
        signal(signal),
        scale(a.sizes ? a.sizes[2 * signal] : 1),
        squared(a.sizes ? a.sizes[2 * signal + 1] : 0),
        noise(16 * kEpsilon * std::sqrt(squared)),
        error(squared) {
    const auto place = [&](auto*& array, int64_t offset) {
      array = static_cast<std::remove_reference_t<decltype(array)>>(
          static_cast<void*>(static_cast<char*>(workspace) + offset));
    };
    const SparseLayout& l = a.layout;
    place(correlation, l.correlation), place(threshold, l.threshold), place(gain, l.gain);
    place(members, l.members), place(narrow, l.narrow), place(code, l.code), place(signs, l.signs);
    place(overlap, l.overlap), place(mixture, l.mixture), place(factor, l.factor);
    place(best_members, l.best_members), place(best_code, l.best_code);
    place(residual, l.residual), place(probe, l.probe), place(known, l.known);
    place(weights, l.weights), place(places, l.places);
    place(progress, l.progress);
    slots = a.wanted ? a.slots + signal * atoms : a.slots;
    if constexpr (kDirect) read_mask();
  }

  REGDEEP_DEVICE void solve() {
    const double inverse = 1 / scale;
    if (count == 0) Lanes::each(atoms, [&](int j) { threshold[j] = T(penalty(j, inverse)); });
    Outcome outcome = squared == squared ? search() : kSolved;
    if (can_doubt() && (outcome == kUnfinished || !is_sound())) outcome = kDoubtful;
    // Rounding may have left a member a hair beyond zero.
    if (a.positive) Lanes::each(count, [&](int i) { code[i] = greater(code[i], 0.0); });
    conclude<T, Lanes>(a, signal, outcome, members, count, [&](int i) {
      return code[i] * gain_of(members[i]) / a.lengths[members[i]] * scale;
    });
  }

  // Goes on from the last round, whose state is in the workspace, and asks for the next row.
  REGDEEP_DEVICE void resume() {
    if (a.round > 0) {
      error = progress[0], energy = progress[1], trace = progress[2];
      count = int(progress[3]), iteration = int(progress[4]);
    }
    solve();
    Lanes::each(1, [&](int) {
      progress[0] = error, progress[1] = energy, progress[2] = trace;
      progress[3] = count, progress[4] = iteration;
      a.wanted[signal] = greater(wanted, 0);
      if (wanted >= 0) slots[wanted] = int(a.round * a.signals + signal);
    });
  }

  // b = H^-1 g on the support of a code, where H is the objective's Hessian.
  REGDEEP_DEVICE void solve_on_support() {
    const T* const support = static_cast<const T*>(a.support) + signal * a.real_atoms;
    const T* const grad = static_cast<const T*>(a.grad) + signal * a.real_atoms;
    support_size = Lanes::nonzeros(support, int(a.real_atoms), support_atoms(), correlation);
    Outcome outcome = support_size > a.capacity      ? kUnfinished
                      : support_size > a.layout.most ? kDeferred
                                                     : kSolved;
    while (outcome == kSolved && count < support_size) {
      poll(int64_t(count) * stride);
      const int j = support_atoms()[count];
      double pivot = greater(project<false>(j), kFlat);
      // The group lasso may use atoms that depend on each other. Such an atom is held fixed.
      if (kDirect && a.labels && !is_apart(pivot)) pivot = 1e100;
      const double target = grad[j] / a.lengths[j] * gain_of(j);
      const double step = (target - Lanes::dot(mixture, signs, count)) / pivot;
      advance(step);
      join(j, step, pivot, target);
    }
    T* const scaled = static_cast<T*>(a.scaled_codes) + signal * a.compact.capacity;
    Lanes::each_scalar(count,
                       [&](int i) { scaled[i] = T(correlation[i] * a.lengths[members[i]]); });
    if (a.labels) {
      const double sum = Lanes::dot(code, group_directions(), count);
      Lanes::each(1, [&](int) { a.group_grad[signal] = -sum; });
    }
    if (can_doubt() && !is_sound()) outcome = kDoubtful;
    conclude<T, Lanes>(a, signal, outcome, members, count,
                       [&](int i) { return code[i] * gain_of(members[i]); });
  }

 private:
  static constexpr double kEpsilon = std::numeric_limits<T>::epsilon();
  static constexpr double kFine = std::numeric_limits<double>::epsilon();
  // The squared distance from the members' span that rounding alone can give an atom.
  const double kFlat = 16 * (kDirect ? kFine : kEpsilon);
  // The least such distance at which one may join. Nearer ones would ruin M, or give a code that
  // is too large to be rounded to T.
  const double kDependent = kDirect ? 1024 * kFine + 256 * kEpsilon * kEpsilon : kFlat + 1e-10;

  REGDEEP_DEVICE bool can_doubt() const { return !kDirect && a.dictionary; }
  REGDEEP_DEVICE double gain_of(int j) const { return kDirect ? gain[j] : 1; }
  REGDEEP_DEVICE double penalty(int j, double inverse) const {
    const double value = a.penalty[j] * inverse * gain_of(j);
    return value < kBarred && gain_of(j) > 0 ? value : kBarred;
  }
  REGDEEP_DEVICE double* row(int r) const { return factor + int64_t(r) * stride; }
  REGDEEP_DEVICE const T* atom(int j) const {
    return static_cast<const T*>(a.dictionary) + int64_t(j) * width;
  }
  // Whether the squared residual is within `units` roundings of the signal.
  REGDEEP_DEVICE bool is_exact(double units) const {
    return error <= units * units * kEpsilon * kEpsilon * squared;
  }

  REGDEEP_DEVICE bool cost_is_negligible() const { return best_cost <= 64 * kFine * squared; }
  // An exact fit of a signal's large values says nothing of those that are a million times smaller.
  // This compares each feature's measured residual with the terms that it is the sum of.
  REGDEEP_DEVICE bool fits_small_values() const {
    const T* const x = static_cast<const T*>(a.input) + signal * width;
    return !Lanes::any(width, [&](int f) {
      const double bound = std::abs(residual[f]) / (1024 * kEpsilon);
      double terms = std::abs(x[f]);
      REGDEEP_ROLLED for (int i = 0; i < count && x[f] != 0 && terms < bound; ++i) {
        terms += std::abs(code[i] * gain_of(members[i]) * atom(members[i])[f]);
      }
      return x[f] != 0 && terms < bound;
    });
  }

  // The members' rows in `a.gram`.
  REGDEEP_DEVICE const int* gram_rows() const {
    if (!kOnDemand) return members;
    Lanes::each_scalar(count, [&](int i) { best_members[i] = slots[members[i]]; });
    return best_members;
  }

  // solve_on_support uses these arrays of the search, and keeps the code's values in `correlation`.
  REGDEEP_DEVICE int* support_atoms() const { return reinterpret_cast<int*>(threshold); }
  REGDEEP_DEVICE double* group_directions() const { return best_code; }

  // The Hessian of  alpha |z|  on a group is  alpha (I - u u^T) / |z|,  where u = z / |z|. This
  // adds its entries for atom j and the members to `mixture`, and returns that for atom j alone.
  REGDEEP_DEVICE double add_group_hessian(int j) {
    const double value = correlation[count], length = a.lengths[j];
    Lanes::each(support_size, [&](int i) {
      overlap[i] = a.labels[support_atoms()[i]] == a.labels[j] ? correlation[i] / value : 0;
    });
    const double u =
        std::copysign(1 / std::sqrt(Lanes::dot(overlap, overlap, support_size)), value);
    const double weight = *a.group_penalty * u / value / length;
    Lanes::each(count, [&](int i) {
      if (overlap[i] != 0) mixture[i] -= weight * u * group_directions()[i];
    });
    Lanes::each(1, [&](int) { group_directions()[count] = u / length; });
    return weight * (1 - u * u) / length;
  }

  // The atom that most violates optimality joins, until none does. OMP has no penalty, and also
  // ends with its last atom or at its goal.
  REGDEEP_DEVICE Outcome search() {
    const bool pursuit = a.solver == Solver::kOmp;
    const double goal = pursuit ? squared_goal(a, signal) : 0;
    for (; iteration < a.most_iterations; ++iteration) {
      poll(int64_t(kDirect ? width : count + 1) * atoms);
      // The running residual has the error of G.
      const double slack = 8 * kEpsilon * (squared + energy);
      if constexpr (kDirect) {
        measure_residual();
        const double rounding = kEpsilon * kEpsilon / 4 * Lanes::dot(code, code, count);
        if (const double rise = keep_best(); !(rise <= 0)) {
          // The best code is the answer if only its own rounding to T has grown, or if it costs
          // next to nothing. OMP ends with it in any case, as no further atom lowers the error.
          if (!pursuit && !(rise <= rounding) && !cost_is_negligible()) return kUnfinished;
          measure_residual();
          return settle(goal, true);
        }
        // A full code at the rounding of the objective would only trade atoms without end.
        if (!pursuit && count == a.capacity && cost_is_negligible()) return kSolved;
      }
      if (pursuit && a.capped && count == a.capacity) return kSolved;
      if (!kDirect && pursuit && std::abs(error - goal) <= slack) measure_residual();
      if (pursuit && error <= goal) return kSolved;
      const bool exact = is_exact(8) && (!kDirect || fits_small_values());
      if (pursuit && (count == a.capacity || exact)) return settle(goal, false);

      const Best<T> best = most_violated();
      const int j = best.index;
      if (!(best.value > -kBarred / 2)) return settle(goal, true);
      const double sign = correlation[j] < 0 && !a.positive ? -1 : 1;
      double violation =
          a.preference ? best.value / static_cast<const T*>(a.preference)[j] : best.value;
      double least = noise;
      if constexpr (kDirect) {
        load_probe(j);
        violation = sign * Lanes::dot(probe, residual, width) - penalty(j, 1 / scale);
        if (!exact) least = noise * (kFine / kEpsilon) + 4 * kEpsilon * std::sqrt(error);
      }
      // Beside a penalty far above it, a violation that rounding hides costs next to nothing.
      if (!(violation > least))
        return settle(goal, violation < -noise || threshold[j] > 256 * noise);
      if (count == a.layout.most && count < a.capacity) return kDeferred;
      if (kOnDemand && slots[j] < 0) {
        wanted = j;
        return kDeferred;
      }

      const double pivot = project<true>(j);
      if (pursuit && !a.positive && is_apart(pivot)) {
        advance(sign * violation / pivot);
        join(j, sign * violation / pivot, pivot, sign);
        error -= violation * violation / pivot;
        Lanes::each(1, [&](int) { threshold[j] = T(kUnbounded); });
      } else if (const Outcome outcome = admit(j, sign, violation, pivot); outcome != kSolved) {
        if (outcome != kShort) return outcome;
        Lanes::each(1, [&](int) { threshold[j] = T(kUnbounded); });
      }
      if (pursuit && can_doubt() && !is_sound()) return kDoubtful;
    }
    return kUnfinished;
  }

  // Atom j grows while the members move to stay optimal, until it is optimal too. A member that
  // reaches zero on the way leaves. An atom in the members' span has no curvature, and so takes
  // the place of one. If it cannot, it is kShort: it stays out.
  REGDEEP_DEVICE Outcome admit(int j, double sign, double violation, double pivot) {
    if (a.solver == Solver::kOmp && !a.positive) return can_doubt() ? kDoubtful : kShort;
    if (count == a.capacity && a.ridge) return kUnfinished;
    for (double size = 0;; pivot = project<true>(j)) {
      const bool apart = is_apart(pivot);
      pivot = greater(pivot, kFlat);
      const double whole = violation / pivot;
      const auto crosses = [&](int i) {
        return !((code[i] - sign * whole * mixture[i]) * signs[i] > 0);
      };
      Best<double> soonest = {-kUnbounded, 0};
      if (count == a.capacity || Lanes::any(count, crosses)) {
        soonest = Lanes::best(count, [&](int i) {
          const double rate = sign * mixture[i] * signs[i];
          return rate > 0 ? -greater(code[i] * signs[i], 0.0) / rate : -kUnbounded;
        });
      }
      const double reach = -soonest.value;
      const bool joins = count < a.capacity ? whole < reach : reach == kUnbounded;
      if (joins && (!apart || count == a.capacity)) {
        if (can_doubt()) return kDoubtful;
        if (count == a.capacity || (kDirect && size == 0)) return kShort;
      }
      const double step = joins ? whole : reach;
      advance(sign * step);
      error -= step * (2 * violation - step * pivot);
      size += step;
      if (joins) {
        join(j, sign * size, pivot, sign);
        Lanes::each(1, [&](int) { threshold[j] = T(kUnbounded); });
        return kSolved;
      }
      leave(soonest.index);
      violation = greater(violation - reach * pivot, 0.0);
    }
  }

  // The outcome when no atom joins any more. Unless that is `certain`, G's rounding may hide one.
  REGDEEP_DEVICE Outcome settle(double goal, bool certain) {
    const bool must_meet_goal = a.solver == Solver::kOmp && !a.capped;
    if (can_doubt() && (must_meet_goal || !certain)) measure_residual();
    if (goal > 0 && error <= goal) return kSolved;
    const bool exact = is_exact(64);
    if (can_doubt() && !certain && !(goal == 0 && exact && fits_small_values())) return kDoubtful;
    return must_meet_goal && !exact ? kShort : kSolved;
  }

  // Every step lowers the objective, unless rounding has ruined M. Returns by how much it has
  // risen, and if that is above zero, brings back the best code.
  REGDEEP_DEVICE double keep_best() {
    Lanes::each_scalar(count, [&](int i) {
      const int j = members[i];
      const double ridge = a.ridge ? a.ridge[j] * gain[j] * gain[j] : 0;
      overlap[i] =
          std::sqrt(2 * penalty(j, 1 / scale) * std::abs(code[i]) + ridge * code[i] * code[i]);
    });
    const double cost = error + Lanes::dot(overlap, overlap, count);
    const double rise = cost - 1.01 * best_cost - 64 * (kEpsilon * kEpsilon + kFine) * squared;
    if (!(rise <= 0)) {
      count = best_count;
      Lanes::each(count, [&](int i) { members[i] = best_members[i], code[i] = best_code[i]; });
    } else if (cost <= best_cost) {
      best_cost = cost, best_count = count;
      Lanes::each(count, [&](int i) { best_members[i] = members[i], best_code[i] = code[i]; });
    }
    return rise;
  }

  REGDEEP_DEVICE bool is_apart(double pivot) const { return pivot > kDependent * stretch; }

  // `trace` only grows as atoms join, and is computed again when it matters.
  REGDEEP_DEVICE bool is_sound() {
    if (trace * kEpsilon <= kMostError) return true;
    trace = 0;
    REGDEEP_ROLLED for (int r = 0; r < count; ++r) trace += Lanes::dot(row(r), row(r), count);
    return trace * kEpsilon <= kMostError;
  }

  // Lists the known features. An atom's gain brings its known part to unit length.
  REGDEEP_DEVICE void read_mask() {
    const std::uint8_t* const mask = a.mask ? a.mask + signal * a.features : nullptr;
    Lanes::each(width, [&](int f) { known[f] = f < a.features; });
    if (mask) Lanes::each(int(a.features), [&](int f) { known[f] = mask[f] != 0; });
    seen = Lanes::nonzeros(known, width, places, weights);
    Lanes::each_scalar(seen, [&](int i) { places[width + i] = places[seen - 1 - i]; });
    Lanes::each(atoms, [&](int j) { gain[j] = mask ? 0 : 1; });
    if (!mask) return;
    Lanes::subtract_rows(gain, static_cast<const T*>(a.squares), atoms, places, weights, seen,
                         gain);
    Lanes::each(atoms, [&](int j) { gain[j] = gain[j] < 0 ? 1 / std::sqrt(-gain[j]) : 0; });
  }

  REGDEEP_DEVICE void measure_residual() {
    const T* const x = static_cast<const T*>(a.input) + signal * width;
    Lanes::each_scalar(count, [&](int i) { overlap[i] = code[i] * gain_of(members[i]); });
    Lanes::subtract_atoms(x, atom(0), width, members, overlap, count, residual);
    if (kDirect && a.mask) Lanes::each(width, [&](int f) { residual[f] *= known[f]; });
    // With what rounding the code to T will add.
    error = Lanes::dot(residual, residual, width) +
            kEpsilon * kEpsilon / 4 * Lanes::dot(code, code, count);
  }

  REGDEEP_DEVICE Best<T> most_violated() {
    if constexpr (kDirect) {
      // The order turns round, so that a step begins with the columns that are still in the cache.
      int* const order = places + (turned = !turned) * width;
      Lanes::each_scalar(seen, [&](int i) { weights[i] = T(-residual[order[i]]); });
      Lanes::each(atoms, [&](int j) { correlation[j] = 0; });
      Lanes::subtract_rows(correlation, static_cast<const T*>(a.columns), atoms, order, weights,
                           seen, correlation);
      if (a.mask) Lanes::each(atoms, [&](int j) { correlation[j] *= gain[j]; });
    } else {
      Lanes::each(count, [&](int i) { narrow[i] = T(code[i]); });
      Lanes::subtract_rows(static_cast<const T*>(a.targets) + signal * atoms,
                           static_cast<const T*>(a.gram), atoms, gram_rows(), narrow, count,
                           correlation);
    }
    if (const T* const preference = static_cast<const T*>(a.preference)) {
      Lanes::each(atoms, [&](int j) { correlation[j] *= preference[j]; });
    }
    return Lanes::most_above(correlation, threshold, atoms, a.positive);
  }

  REGDEEP_DEVICE void load_probe(int j) {
    const T* const own = atom(j);
    const double factor = gain[j];
    Lanes::each(width, [&](int f) { probe[f] = factor * (own[f] * known[f]); });
  }

  // Leaves in `mixture` the members' mixture nearest to atom j, and returns its squared distance.
  template <bool kSearching>
  REGDEEP_DEVICE double project(int j) {
    const int padded = int(round_up(count, 8));
    double length;
    if constexpr (kDirect) {
      if (!kSearching) load_probe(j);
      Lanes::products(probe, atom(0), width, members, count, mixture);
      Lanes::each_scalar(
          padded, [&](int i) { mixture[i] = i < count ? mixture[i] * gain[members[i]] : 0; });
      length = Lanes::dot(probe, probe, width);
    } else {
      // G is symmetric, and a search has the members' rows in the cache.
      const T* const gram = static_cast<const T*>(a.gram);
      const T* const own = gram + int64_t(kOnDemand ? slots[j] : j) * atoms;
      const int* const rows = gram_rows();
      Lanes::each_scalar(padded, [&](int i) {
        mixture[i] = i >= count   ? 0
                     : kSearching ? gram[int64_t(rows[i]) * atoms + j]
                                  : own[members[i]];
      });
      length = own[j];
      if (kSearching) Lanes::prefetch(own, atoms);
    }
    if (a.ridge) length += a.ridge[j] * gain_of(j) * gain_of(j);
    if (!kSearching && a.labels) length += add_group_hessian(j);
    Lanes::multiply(factor, stride, count, padded, mixture, overlap);
    Lanes::multiply_transposed(factor, stride, count, padded, overlap, mixture);
    stretch = 1 + Lanes::dot(mixture, mixture, padded);
    return length - Lanes::dot(overlap, overlap, count);
  }

  REGDEEP_DEVICE void advance(double step) {
    Lanes::each(count, [&](int i) { code[i] -= step * mixture[i]; });
    energy += step * step * stretch;
  }

  // Each row of M is zero from `count` to the next multiple of 8.
  REGDEEP_DEVICE void join(int j, double value, double pivot, double sign) {
    const double size = 1 / std::sqrt(pivot);
    if (count % 8 == 0)
      Lanes::each_scalar(8 * count, [&](int i) { row(i / 8)[count + i % 8] = 0; });
    Lanes::each(int(round_up(count + 1, 8)), [&](int i) {
      row(count)[i] = i < count ? -size * mixture[i] : i == count ? size : 0;
    });
    Lanes::each(1, [&](int) { members[count] = j, code[count] = value, signs[count] = sign; });
    trace += stretch * size * size;
    ++count;
  }

  // A reflection gathers column p of M in the last row. Without both, M factors the rest.
  REGDEEP_DEVICE void leave(int p) {
    const int last = count - 1, padded = int(round_up(count, 8));
    Lanes::each_scalar(count, [&](int r) { overlap[r] = row(r)[p]; });
    const double corner = overlap[last];
    const double length = std::copysign(std::sqrt(Lanes::dot(overlap, overlap, count)), corner);
    Lanes::each(1, [&](int) { overlap[last] = corner + length; });
    Lanes::multiply_transposed(factor, stride, count, padded, overlap, mixture);
    REGDEEP_ROLLED for (int r = 0; r < last; ++r) {
      const double share = overlap[r] / (length * (corner + length));
      double* const to = row(r);
      Lanes::each(padded, [&](int i) { to[i] -= share * mixture[i]; });
    }
    Lanes::each_scalar(last, [&](int r) { row(r)[p] = row(r)[last], row(r)[last] = 0; });
    Lanes::each(1, [&](int) {
      threshold[members[p]] = T(penalty(members[p], 1 / scale));
      members[p] = members[last], code[p] = code[last], signs[p] = signs[last];
    });
    --count;
  }

  const SparseCode& a;
  typename Lanes::Poll& poll;
  const int atoms, width, stride;
  const int64_t signal;
  const double scale, squared;
  const double noise;  // of a correlation that comes from G
  double error;        // the squared residual
  double energy = 0;   // the sum of the squared moves of the code
  double stretch = 1;  // 1 + |mixture|^2, by which rounding in G grows in a pivot
  double trace = 0;    // a bound on that of the members' G^-1
  T *correlation, *threshold,
      *narrow;  // an atom joins when its |correlation| is above its threshold
  T *gain, *known, *weights;
  int *members, *best_members, *places, *slots;
  double *code, *best_code, *signs, *overlap, *mixture, *factor, *residual, *probe, *progress;
  double best_cost = kUnbounded;
  int count = 0, best_count = 0, seen = 0, support_size = 0;
  int iteration = 0, wanted = -1;
  bool turned = false;
};

}  // namespace regdeep
