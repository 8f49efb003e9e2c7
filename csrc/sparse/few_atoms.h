// The lasso on at most kFewAtoms atoms, on the CPU, with vectors across the signals.
//
// There are so few ways to give such atoms signs that it is quickest to try them all. Each is a
// linear system that all signals share, and the code is the solution that best meets the optimality
// conditions. The work is in double, on signals that are not scaled.
#pragma once

#include <algorithm>
#include <array>
#include <vector>

#include "common/simd.h"
#include "common/tasks.h"
#include "sparse/signal.h"

namespace regdeep::REGDEEP_ISA {

constexpr int kFewAtoms = 3;

template <class T>
class FewAtoms {
 public:
  explicit FewAtoms(const SparseCode& args) : a(args), atoms(int(a.real_atoms)) {
    for (int i = 0; i < atoms; ++i) {
      for (int j = 0; j < atoms; ++j) {
        for (int f = 0; f < a.features; ++f) gram[i][j] += double(atom(i)[f]) * atom(j)[f];
      }
      if (a.ridge) gram[i][i] += a.ridge[i];
    }
    const int kinds = a.positive ? 2 : 3;
    for (int number = 0; number < int(std::pow(kinds, atoms)); ++number) {
      Pattern pattern = {};
      for (int i = 0, rest = number; i < atoms; ++i, rest /= kinds) {
        pattern.signs[i] = rest % kinds == 2 ? -1 : rest % kinds;
      }
      sound = sound && invert(pattern);
      patterns.push_back(pattern);
    }
  }

  // Nearly dependent atoms leave every signal doubtful, as does a value that is not finite.
  void solve(const Context& context) const {
    if (!sound) return void(std::fill_n(a.outcomes, a.signals, kDoubtful));
    const std::array solvers = {&FewAtoms::solve_blocks<1>, &FewAtoms::solve_blocks<2>,
                                &FewAtoms::solve_blocks<kFewAtoms>};
    Tasks(context).ranges(ceil_div(a.signals, n), 1024, [&](int64_t begin, int64_t end) {
      (this->*solvers[atoms - 1])(begin, end);
    });
  }

 private:
  using V = Vec<double>;
  using Matrix = std::array<std::array<double, kFewAtoms>, kFewAtoms>;
  static constexpr int n = kLanes<double>;

  struct Pattern {
    double signs[kFewAtoms];
    Matrix inverse;  // of G on the atoms that have a sign, and zero elsewhere
  };

  const T* atom(int j) const { return static_cast<const T*>(a.dictionary) + j * a.width; }

  // Adds one atom at a time, by the inverse of a bordered matrix.
  bool invert(Pattern& p) const {
    for (int k = 0; k < atoms; ++k) {
      if (p.signs[k] == 0) continue;
      double mixture[kFewAtoms] = {}, pivot = gram[k][k];
      for (int i = 0; i < k; ++i) {
        for (int j = 0; j < k; ++j) mixture[i] += p.inverse[i][j] * gram[j][k];
        pivot -= mixture[i] * gram[i][k];
      }
      if (!(pivot > 1e-4 && gram[k][k] < 1e4 && a.penalty[k] < kUnbounded)) return false;
      mixture[k] = -1;
      for (int i = 0; i <= k; ++i) {
        for (int j = 0; j <= k; ++j) p.inverse[i][j] += mixture[i] * mixture[j] / pivot;
      }
    }
    return true;
  }

  // With the number of atoms as a constant, a block's vectors stay in registers.
  template <int kAtoms>
  void solve_blocks(int64_t begin, int64_t end) const {
    for (int64_t block = begin; block < end; ++block) solve_block<kAtoms>(block * n);
  }

  template <int kAtoms>
  REGDEEP_INLINE void solve_block(int64_t first) const {
    const T* const input = static_cast<const T*>(a.input);
    V targets[kAtoms] = {}, best[kAtoms] = {}, least = splat(kUnbounded), failed = {};
    for (int f = 0; f < a.features; ++f) {
      V x;
      REGDEEP_UNROLL for (int l = 0; l < n; ++l) {
        x[l] = input[lesser(first + l, a.signals - 1) * a.features + f];
      }
      REGDEEP_UNROLL for (int i = 0; i < kAtoms; ++i) targets[i] += x * double(atom(i)[f]);
    }
    for (const Pattern& p : patterns) {
      V code[kAtoms] = {}, violation = {};
      REGDEEP_UNROLL for (int j = 0; j < kAtoms; ++j) {
        const V target = targets[j] - p.signs[j] * a.penalty[j];
        REGDEEP_UNROLL for (int i = 0; i < kAtoms; ++i) code[i] += p.inverse[i][j] * target;
      }
      REGDEEP_UNROLL for (int j = 0; j < kAtoms; ++j) {
        V correlation = targets[j];
        REGDEEP_UNROLL for (int i = 0; i < kAtoms; ++i) correlation -= gram[j][i] * code[i];
        const V excess = (a.positive ? correlation : magnitude<double>(correlation)) - a.penalty[j];
        violation = greater(violation, p.signs[j] == 0 ? excess : -p.signs[j] * code[j]);
        failed += 0 * correlation;
      }
      REGDEEP_UNROLL for (int i = 0; i < kAtoms; ++i) {
        best[i] = violation < least ? code[i] : best[i];
      }
      least = lesser(least, violation);
    }
    REGDEEP_UNROLL for (int i = 0; i < kAtoms; ++i) {
      best[i] = (a.positive ? greater(best[i], V{}) : best[i]) / a.lengths[i];
      failed = magnitude<double>(best[i]) <= a.largest ? failed : splat(kUnbounded);
    }
    REGDEEP_UNROLL for (int l = 0; l < n; ++l) {
      if (first + l >= a.signals) return;
      a.outcomes[first + l] = failed[l] == 0 ? kSolved : kDoubtful;
      write<kAtoms>(first + l, [&](int i) { return T(best[i][l]); });
    }
  }

  template <int kAtoms, class Value>
  REGDEEP_INLINE void write(int64_t signal, Value value) const {
    if (a.dense) {
      REGDEEP_UNROLL for (int i = 0; i < kAtoms;
                          ++i) static_cast<T*>(a.dense)[signal * kAtoms + i] = value(i);
      return;
    }
    int count = 0;
    REGDEEP_UNROLL for (int i = 0; i < kAtoms; ++i) {
      const int64_t place = signal * a.compact.capacity + count;
      a.compact.atoms[place] = i, static_cast<T*>(a.compact.values)[place] = value(i);
      count += value(i) != 0;
    }
    a.compact.counts[signal] = count;
  }

  const SparseCode& a;
  const int atoms;
  Matrix gram = {};
  std::vector<Pattern> patterns;
  bool sound = true;
};

}  // namespace regdeep::REGDEEP_ISA
