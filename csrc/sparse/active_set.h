// Orthogonal matching pursuit, the lasso and their gradient for one signal, on the CPU and the GPU.
#pragma once

#include "sparse/signal.h"

namespace regdeep {

// The atoms in a code, with a factor M of the inverse of their Gram matrix: M^T M = G^-1. While
// atoms only join, M is the inverse of the Cholesky factor. Products with it have no chain of
// dependent steps, as triangular solves would. It is kept in double, whatever T is.
//
// The usual solver reads G, whose rounding swamps the distance between nearly dependent atoms. The
// direct one keeps the residual, and forms the entries of G that it needs from the atoms, in
// double. It is slower, and takes the signals that the other doubts, and those with a mask.
template <class T, class Lanes, bool kDirect>
class ActiveSet {
 public:
  REGDEEP_DEVICE ActiveSet(const SparseCode& args, int64_t signal, void* workspace,
                           typename Lanes::Pace& pace)
      : a(args),
        pace(pace),
        atoms(int(a.atoms)),
        width(int(a.width)),
        // Rows that are a power of two apart would share their places in the cache.
        stride(int(round_up(a.capacity, 16)) + 8),
        signal(signal),
        scale(a.sizes ? a.sizes[2 * signal] : 1),
        squared(a.sizes ? a.sizes[2 * signal + 1] : 0),
        noise(16 * kEpsilon * std::sqrt(squared)),
        error(squared) {
    const int side = stride - 8;
    Arena arena{static_cast<char*>(workspace)};
    correlation = arena.take<T>(atoms);
    bar = arena.take<T>(atoms);
    gain = arena.take<T>(atoms);
    members = arena.take<int>(side);
    narrow = arena.take<T>(side);
    code = arena.take<double>(side);
    signs = arena.take<double>(side);
    overlap = arena.take<double>(side);
    shadow = arena.take<double>(side);
    best_members = arena.take<int>(side);
    best_code = arena.take<double>(side);
    residual = arena.take<double>(width);
    probe = arena.take<double>(width);
    known = arena.take<T>(width);
    weights = arena.take<T>(width);
    places = arena.take<int>(2 * width);
    factor = arena.take<double>(int64_t(side) * stride);
    if constexpr (kDirect) read_mask();
  }

  REGDEEP_DEVICE void solve() {
    const double inverse = 1 / scale;
    Lanes::each(atoms, [&](int j) { bar[j] = T(penalty(j, inverse)); });
    Outcome outcome = squared == squared ? search() : kSolved;
    if (can_doubt() && (outcome == kUnfinished || !is_sound())) outcome = kDoubtful;
    // Rounding may have left a member a hair beyond zero.
    if (a.positive) Lanes::each(count, [&](int i) { code[i] = greater(code[i], 0.0); });
    finish(outcome);
  }

  // b = G^-1 g on the support of a code.
  REGDEEP_DEVICE void solve_on_support() {
    const T* const support = static_cast<const T*>(a.support) + signal * a.real_atoms;
    const T* const slopes = static_cast<const T*>(a.slopes) + signal * a.real_atoms;
    int* const chosen = reinterpret_cast<int*>(bar);
    const int64_t size = Lanes::nonzeros(support, int(a.real_atoms), chosen, correlation);
    while (count < lesser(size, a.capacity) && !pace.stopped(int64_t(count) * stride)) {
      const int j = chosen[count];
      const double pivot = greater(project<false>(j), kFlat);
      const double slope = slopes[j] / a.lengths[j] * gain_of(j);
      const double step = (slope - Lanes::dot(shadow, signs, count)) / pivot;
      advance(step);
      join(j, step, pivot, slope);
    }
    if (a.companions) {
      T* const values = static_cast<T*>(a.companions) + signal * a.compact.capacity;
      Lanes::each(count, [&](int i) { values[i] = correlation[i]; });
    }
    finish(can_doubt() && !is_sound() ? kDoubtful : kSolved);
  }

 private:
  static constexpr double kEpsilon = std::numeric_limits<T>::epsilon();
  static constexpr double kFine = std::numeric_limits<double>::epsilon();
  // The squared distance from the members' span that rounding alone can give an atom.
  const double kFlat = 16 * (kDirect ? kFine : kEpsilon);
  // The least such distance at which one may join. Nearer ones would spoil M, or give a code that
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

  // The atom that most violates optimality joins, until none does. OMP has no penalty, and also
  // ends with its last atom or at its goal.
  REGDEEP_DEVICE Outcome search() {
    const bool pursuit = a.solver == Solver::kOmp;
    const double goal = pursuit ? squared_goal(a, signal) : 0;
    for (int64_t iteration = 0; iteration < a.most_iterations; ++iteration) {
      if (pace.stopped(int64_t(kDirect ? width : count + 1) * atoms)) break;
      // The running residual has the error of G.
      const double slack = 8 * kEpsilon * (squared + energy);
      if constexpr (kDirect) {
        measure_residual();
        const double rounding = kEpsilon * kEpsilon / 4 * Lanes::dot(code, code, count);
        if (const double rise = keep_best(); !(rise <= 0)) {
          // If only the code's own rounding to T has grown, the best one is the answer.
          if (!(rise <= rounding)) return kUnfinished;
          measure_residual();
          return settle(goal, true);
        }
        // A full code at the rounding of the objective would only trade atoms without end.
        if (!pursuit && count == a.capacity && best_cost <= 64 * kFine * squared) return kSolved;
      }
      if (pursuit && a.capped && count == a.capacity) return kSolved;
      if (!kDirect && pursuit && std::abs(error - goal) <= slack) measure_residual();
      if (pursuit && error <= goal) return kSolved;
      if (pursuit && (count == a.capacity || is_exact(8))) return settle(goal, false);

      const Best<T> best = most_violated();
      const int j = best.index;
      if (!(best.value > -kBarred / 2)) return settle(goal, true);
      const double sign = correlation[j] < 0 && !a.positive ? -1 : 1;
      double violation = a.favour ? best.value / static_cast<const T*>(a.favour)[j] : best.value;
      double least = noise;
      if constexpr (kDirect) {
        aim(j);
        violation = sign * Lanes::dot(probe, residual, width) - penalty(j, 1 / scale);
        if (!is_exact(8)) least = noise * (kFine / kEpsilon) + 4 * kEpsilon * std::sqrt(error);
      }
      // Beside a penalty far above it, a violation that rounding hides costs next to nothing.
      if (!(violation > least)) return settle(goal, violation < -noise || bar[j] > 256 * noise);

      const double pivot = project<true>(j);
      if (pursuit && !a.positive && is_apart(pivot)) {
        advance(sign * violation / pivot);
        join(j, sign * violation / pivot, pivot, sign);
        error -= violation * violation / pivot;
        Lanes::each(1, [&](int) { bar[j] = T(kUnbounded); });
      } else if (const Outcome outcome = admit(j, sign, violation, pivot); outcome != kSolved) {
        if (outcome != kShort) return outcome;
        Lanes::each(1, [&](int) { bar[j] = T(kUnbounded); });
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
        return !((code[i] - sign * whole * shadow[i]) * signs[i] > 0);
      };
      Best<double> soonest = {-kUnbounded, 0};
      if (count == a.capacity || Lanes::any(count, crosses)) {
        soonest = Lanes::best(count, [&](int i) {
          const double rate = sign * shadow[i] * signs[i];
          return rate > 0 ? -greater(code[i] * signs[i], 0.0) / rate : -kUnbounded;
        });
      }
      const double room = -soonest.value;
      const bool joins = count < a.capacity ? whole < room : room == kUnbounded;
      if (joins && (!apart || count == a.capacity)) {
        if (can_doubt()) return kDoubtful;
        if (count == a.capacity || (kDirect && size == 0)) return kShort;
      }
      const double step = joins ? whole : room;
      advance(sign * step);
      error -= step * (2 * violation - step * pivot);
      size += step;
      if (joins) {
        join(j, sign * size, pivot, sign);
        Lanes::each(1, [&](int) { bar[j] = T(kUnbounded); });
        return kSolved;
      }
      leave(soonest.index);
      violation = greater(violation - room * pivot, 0.0);
    }
  }

  // The outcome when no atom joins any more. Unless that is `certain`, G's rounding may hide one.
  REGDEEP_DEVICE Outcome settle(double goal, bool certain) {
    const bool wanted = a.solver == Solver::kOmp && (a.tols || a.tol >= 0);
    if (can_doubt() && (wanted || !certain)) measure_residual();
    const bool fits = goal > 0 ? error <= goal : is_exact(64);
    if (fits) return kSolved;
    return can_doubt() && !certain ? kDoubtful : wanted ? kShort : kSolved;
  }

  // Every step lowers the objective, unless rounding has spoiled M. Returns by how much it has
  // risen, and if that is above zero, brings back the best code.
  REGDEEP_DEVICE double keep_best() {
    Lanes::each(count, [&](int i) {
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
    for (int r = 0; r < count; ++r) trace += Lanes::dot(row(r), row(r), count);
    return trace * kEpsilon <= kMostError;
  }

  // Lists the known features. An atom's gain brings its known part to unit length.
  REGDEEP_DEVICE void read_mask() {
    const std::uint8_t* const mask = a.mask ? a.mask + signal * a.features : nullptr;
    Lanes::each(width, [&](int f) { known[f] = f < a.features; });
    if (mask) Lanes::each(int(a.features), [&](int f) { known[f] = mask[f] != 0; });
    seen = Lanes::nonzeros(known, width, places, weights);
    Lanes::each(seen, [&](int i) { places[width + i] = places[seen - 1 - i]; });
    Lanes::each(atoms, [&](int j) { gain[j] = mask ? 0 : 1; });
    if (!mask) return;
    Lanes::subtract_rows(gain, static_cast<const T*>(a.squares), atoms, places, weights, seen,
                         gain);
    Lanes::each(atoms, [&](int j) { gain[j] = gain[j] < 0 ? 1 / std::sqrt(-gain[j]) : 0; });
  }

  REGDEEP_DEVICE void measure_residual() {
    const T* const x = static_cast<const T*>(a.input) + signal * width;
    Lanes::each(count, [&](int i) { overlap[i] = code[i] * gain_of(members[i]); });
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
      Lanes::each(seen, [&](int i) { weights[i] = T(-residual[order[i]]); });
      Lanes::each(atoms, [&](int j) { correlation[j] = 0; });
      Lanes::subtract_rows(correlation, static_cast<const T*>(a.columns), atoms, order, weights,
                           seen, correlation);
      if (a.mask) Lanes::each(atoms, [&](int j) { correlation[j] *= gain[j]; });
    } else {
      Lanes::each(count, [&](int i) { narrow[i] = T(code[i]); });
      Lanes::subtract_rows(static_cast<const T*>(a.targets) + signal * atoms,
                           static_cast<const T*>(a.gram), atoms, members, narrow, count,
                           correlation);
    }
    if (const T* const favour = static_cast<const T*>(a.favour)) {
      Lanes::each(atoms, [&](int j) { correlation[j] *= favour[j]; });
    }
    return Lanes::most_above(correlation, bar, atoms, a.positive);
  }

  REGDEEP_DEVICE void aim(int j) {
    const T* const own = atom(j);
    const double factor = gain[j];
    Lanes::each(width, [&](int f) { probe[f] = factor * (own[f] * known[f]); });
  }

  // Leaves in `shadow` the members' mixture nearest to atom j, and returns its squared distance.
  template <bool kSearching>
  REGDEEP_DEVICE double project(int j) {
    const int padded = int(round_up(count, 8));
    double length;
    if constexpr (kDirect) {
      if (!kSearching) aim(j);
      Lanes::products(probe, atom(0), width, members, count, shadow);
      Lanes::each(padded, [&](int i) { shadow[i] = i < count ? shadow[i] * gain[members[i]] : 0; });
      length = Lanes::dot(probe, probe, width);
    } else {
      // G is symmetric, and a search has the members' rows in the cache.
      const T *const gram = static_cast<const T*>(a.gram), *const own = gram + int64_t(j) * atoms;
      Lanes::each(padded, [&](int i) {
        shadow[i] = i >= count   ? 0
                    : kSearching ? gram[int64_t(members[i]) * atoms + j]
                                 : own[members[i]];
      });
      length = own[j];
      if (kSearching) Lanes::prefetch(own, atoms);
    }
    if (a.ridge) length += a.ridge[j] * gain_of(j) * gain_of(j);
    Lanes::multiply(factor, stride, count, padded, shadow, overlap);
    Lanes::multiply_transposed(factor, stride, count, padded, overlap, shadow);
    stretch = 1 + Lanes::dot(shadow, shadow, padded);
    return length - Lanes::dot(overlap, overlap, count);
  }

  REGDEEP_DEVICE void advance(double step) {
    Lanes::each(count, [&](int i) { code[i] -= step * shadow[i]; });
    energy += step * step * stretch;
  }

  // Each row of M is zero from `count` to the next multiple of 8.
  REGDEEP_DEVICE void join(int j, double value, double pivot, double sign) {
    const double size = 1 / std::sqrt(pivot);
    if (count % 8 == 0) Lanes::each(8 * count, [&](int i) { row(i / 8)[count + i % 8] = 0; });
    Lanes::each(int(round_up(count + 1, 8)), [&](int i) {
      row(count)[i] = i < count ? -size * shadow[i] : i == count ? size : 0;
    });
    Lanes::each(1, [&](int) { members[count] = j, code[count] = value, signs[count] = sign; });
    trace += stretch * size * size;
    ++count;
  }

  // A reflection gathers column p of M in the last row. Without both, M factors the rest.
  REGDEEP_DEVICE void leave(int p) {
    const int last = count - 1, padded = int(round_up(count, 8));
    Lanes::each(count, [&](int r) { overlap[r] = row(r)[p]; });
    const double corner = overlap[last];
    const double length = std::copysign(std::sqrt(Lanes::dot(overlap, overlap, count)), corner);
    Lanes::each(1, [&](int) { overlap[last] = corner + length; });
    Lanes::multiply_transposed(factor, stride, count, padded, overlap, shadow);
    for (int r = 0; r < last; ++r) {
      const double share = overlap[r] / (length * (corner + length));
      double* const to = row(r);
      Lanes::each(padded, [&](int i) { to[i] -= share * shadow[i]; });
    }
    Lanes::each(last, [&](int r) { row(r)[p] = row(r)[last], row(r)[last] = 0; });
    Lanes::each(1, [&](int) {
      bar[members[p]] = T(penalty(members[p], 1 / scale));
      members[p] = members[last], code[p] = code[last], signs[p] = signs[last];
    });
    --count;
  }

  REGDEEP_DEVICE void finish(Outcome outcome) {
    if (!(squared == squared) || (outcome == kUnfinished && !Lanes::kReportsAtOnce)) {
      write_nan<T, Lanes>(a, signal);
    } else if (outcome != kDoubtful) {
      write_code<T, Lanes>(a, signal, members, count, [&](int i) {
        return code[i] * gain_of(members[i]) / a.lengths[members[i]] * scale;
      });
    }
    Lanes::each(1, [&](int) { a.outcomes[signal] = outcome; });
  }

  const SparseCode& a;
  typename Lanes::Pace& pace;
  const int atoms, width, stride;
  const int64_t signal;
  const double scale, squared;
  const double noise;             // of a correlation that comes from G
  double error;                   // the squared residual
  double energy = 0;              // the sum of the squared moves of the code
  double stretch = 1;             // 1 + |shadow|^2, by which rounding in G grows in a pivot
  double trace = 0;               // a bound on that of the members' G^-1
  T *correlation, *bar, *narrow;  // an atom joins when its |correlation| is above its bar
  T *gain, *known, *weights;
  int *members, *best_members, *places;
  double *code, *best_code, *signs, *overlap, *shadow, *factor, *residual, *probe;
  double best_cost = kUnbounded;
  int count = 0, best_count = 0, seen = 0;
  bool turned = false;
};

}  // namespace regdeep
