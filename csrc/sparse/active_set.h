// Orthogonal matching pursuit and the lasso for one signal, on the CPU and the GPU.
//
// `Lanes` is a thread's vector unit or a warp. All lanes hold the same scalars, and write memory
// only inside a call of `Lanes`, which waits for the others before and after.
#pragma once

#include <cmath>
#include <limits>

#include "sparse/args.h"

namespace regdeep {

template <class T>
struct Best {
  T value;
  int index;
};

// Hands out a workspace in arrays that keep its alignment.
struct Arena {
  char* next;

  template <class T>
  REGDEEP_DEVICE T* take(int64_t count) {
    T* const array = reinterpret_cast<T*>(next);
    next += round_up(count, 16) * sizeof(T);
    return array;
  }
};

// The atoms in a code, with a factor M of the inverse of their Gram matrix: M^T M = G^-1. While
// atoms only join, M is the inverse of the Cholesky factor. Products with it have no chain of
// dependent steps, as triangular solves would. It is kept in double, whatever T is.
template <class T, class Lanes>
class ActiveSet {
 public:
  REGDEEP_DEVICE ActiveSet(const SparseCode& args, int64_t signal, void* workspace)
      : a(args),
        atoms(int(a.atoms)),
        side(int(round_up(a.capacity, 16))),
        signal(signal),
        target(static_cast<T*>(a.codes) + signal * atoms) {
    Arena arena{static_cast<char*>(workspace)};
    correlation = arena.take<T>(atoms);
    bar = arena.take<T>(atoms);
    members = arena.take<int>(side);
    narrow = arena.take<T>(side);
    code = arena.take<double>(side);
    signs = arena.take<double>(side);
    overlap = arena.take<double>(side);
    shadow = arena.take<double>(side);
    factor = arena.take<double>(int64_t(side) * side);
    Lanes::each(atoms, [&](int j) { bar[j] = penalty(j); });
  }

  REGDEEP_DEVICE void pursue() {
    double residual = a.terms[3 * signal];
    while (count < a.capacity && residual > a.terms[3 * signal + 2]) {
      const Best<T> best = most_violated();
      if (!(best.value > noise())) break;
      const double pivot = project(best.index), size = correlation[best.index];
      if (!(pivot > kDependent)) break;
      advance(size / pivot);
      join(best.index, size / pivot, pivot);
      residual -= size * size / pivot;
    }
    finish(true);
  }

  // The atom that most violates optimality grows while the members move to stay optimal, until it
  // is optimal too. A member that reaches zero on the way leaves. An atom in the members' span has
  // no curvature, and so always takes the place of one.
  REGDEEP_DEVICE void lasso() {
    for (int64_t iteration = 0; iteration < a.most_iterations; ++iteration) {
      const Best<T> best = most_violated();
      if (!(best.value > noise())) return finish(true);
      const double sign = correlation[best.index] < 0 ? -1 : 1;
      for (double violation = best.value, size = 0;;) {
        const double pivot = greater(project(best.index), kDependent);
        const Best<double> soonest = Lanes::best(count, [&](int i) {
          const double rate = sign * shadow[i] * signs[i];
          return rate > 0 ? -greater(code[i] * signs[i], 0.0) / rate : -kInfinity;
        });
        const double room = -soonest.value, whole = violation / pivot;
        if (count == a.capacity && room == kInfinity) return finish(true);
        if (count < a.capacity && whole < room) {
          advance(sign * whole);
          join(best.index, sign * (size + whole), pivot);
          break;
        }
        advance(sign * room);
        leave(soonest.index);
        size += room;
        violation = greater(violation - room * pivot, 0.0);
      }
    }
    finish(false);
  }

 private:
  static constexpr double kInfinity = std::numeric_limits<double>::infinity();
  static constexpr double kEpsilon = std::numeric_limits<T>::epsilon();
  // The squared distance from the members' span that rounding alone can give an atom.
  const double kDependent = 16 * kEpsilon;

  REGDEEP_DEVICE double noise() const { return 16 * kEpsilon * std::sqrt(a.terms[3 * signal]); }
  REGDEEP_DEVICE T penalty(int j) const {
    return T(static_cast<const T*>(a.penalty)[j] * a.terms[3 * signal + 1]);
  }
  REGDEEP_DEVICE double* row(int r) const { return factor + int64_t(r) * side; }

  REGDEEP_DEVICE Best<T> most_violated() {
    Lanes::each(count, [&](int i) { narrow[i] = T(code[i]); });
    Lanes::subtract_rows(target, static_cast<const T*>(a.gram), atoms, members, narrow, count,
                         correlation);
    return Lanes::most_above(correlation, bar, atoms, a.positive);
  }

  // Leaves in `shadow` the members' mixture nearest to atom j, and returns its squared distance.
  REGDEEP_DEVICE double project(int j) {
    const T *const gram = static_cast<const T*>(a.gram), *const own = gram + int64_t(j) * atoms;
    const int padded = int(round_up(count, 8));
    // G is symmetric, and the members' rows are in the cache.
    Lanes::each(padded,
                [&](int i) { shadow[i] = i < count ? gram[int64_t(members[i]) * atoms + j] : 0; });
    const double length = own[j];
    Lanes::prefetch(own, atoms);
    Lanes::multiply(factor, side, count, padded, shadow, overlap);
    Lanes::multiply_transposed(factor, side, count, padded, overlap, shadow);
    return length - Lanes::dot(overlap, overlap, count);
  }

  REGDEEP_DEVICE void advance(double step) {
    Lanes::each(count, [&](int i) { code[i] -= step * shadow[i]; });
  }

  // Each row of M is zero from `count` to the next multiple of 8.
  REGDEEP_DEVICE void join(int j, double value, double pivot) {
    const double scale = 1 / std::sqrt(pivot);
    if (count % 8 == 0) Lanes::each(8 * count, [&](int i) { row(i / 8)[count + i % 8] = 0; });
    Lanes::each(int(round_up(count + 1, 8)), [&](int i) {
      row(count)[i] = i < count ? -scale * shadow[i] : i == count ? scale : 0;
    });
    Lanes::each(1, [&](int) {
      members[count] = j, code[count] = value, signs[count] = std::copysign(1.0, value);
      bar[j] = T(kInfinity);
    });
    ++count;
  }

  // A reflection gathers column p of M in the last row. Without both, M factors the rest.
  REGDEEP_DEVICE void leave(int p) {
    const int last = count - 1, padded = int(round_up(count, 8));
    Lanes::each(count, [&](int r) { overlap[r] = row(r)[p]; });
    const double corner = overlap[last];
    const double length = std::copysign(std::sqrt(Lanes::dot(overlap, overlap, count)), corner);
    Lanes::each(1, [&](int) { overlap[last] = corner + length; });
    Lanes::multiply_transposed(factor, side, count, padded, overlap, shadow);
    for (int r = 0; r < last; ++r) {
      const double share = overlap[r] / (length * (corner + length));
      double* const to = row(r);
      Lanes::each(padded, [&](int i) { to[i] -= share * shadow[i]; });
    }
    Lanes::each(last, [&](int r) { row(r)[p] = row(r)[last], row(r)[last] = 0; });
    Lanes::each(1, [&](int) {
      bar[members[p]] = penalty(members[p]);
      members[p] = members[last], code[p] = code[last], signs[p] = signs[last];
    });
    --count;
  }

  REGDEEP_DEVICE void finish(bool finished) {
    Lanes::each(atoms, [&](int j) { target[j] = 0; });
    Lanes::each(count, [&](int i) { target[members[i]] = T(code[i]); });
    Lanes::each(1, [&](int) { a.unfinished[signal] = !finished; });
  }

  const SparseCode& a;
  const int atoms, side;
  const int64_t signal;
  T* const target;
  T *correlation, *bar, *narrow;  // an atom joins when its |correlation| is above its bar
  int* members;
  double *code, *signs, *overlap, *shadow, *factor;
  int count = 0;
};

}  // namespace regdeep
