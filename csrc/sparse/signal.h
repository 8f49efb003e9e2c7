// What the solvers share: one signal's sizes and goal, and the writing of its code.
//
// `Lanes` is a thread's vector unit or a warp. All lanes hold the same scalars, and write memory
// only inside a call of `Lanes`, which waits for the others before and after.
#pragma once

#include <cmath>
#include <limits>

#include "sparse/args.h"

namespace regdeep {

constexpr double kUnbounded = std::numeric_limits<double>::infinity();
// A penalty this high keeps an atom out of every code, and is finite in float.
constexpr double kBarred = 1e30;
// The trace of the inverse of a code's Gram matrix, times the precision of that matrix, is about
// the code's relative error at worst. Above this, the code is kDoubtful.
constexpr double kMostError = 4e-3;

template <class T>
struct Best {
  T value;
  int index;
};

template <class T, class Lanes>
REGDEEP_DEVICE void scale_row(const ScaleRows& a, int64_t row) {
  const int features = int(a.features);
  const T* const from = static_cast<const T*>(a.input) + row * features;
  T* const to = static_cast<T*>(a.result) + row * a.width;
  Lanes::each(features, [&](int f) { to[f] = from[f]; });
  if (a.mask) {
    const std::uint8_t* const known = a.mask + row * features;
    Lanes::each(features, [&](int f) { to[f] = known[f] ? to[f] : 0; });
  }
  Lanes::each(int(a.width) - features, [&](int f) { to[features + f] = 0; });
  const T largest = Lanes::largest(to, int(a.width));
  // The power of two is the value without its mantissa. Its inverse must be finite too.
  double scale = 1;
  if (largest > 0 && largest <= std::numeric_limits<T>::max()) {
    const double power = bit_cast<double>(bit_cast<uint64_t>(double(largest)) >> 52 << 52);
    scale = greater(power, 2.0 * std::numeric_limits<T>::min());
  }
  const T inverse = T(1 / scale);
  Lanes::each(int(a.width), [&](int f) { to[f] *= inverse; });
  const double squared = Lanes::dot(to, to, int(a.width));
  const T length = T(std::sqrt(squared));
  if (a.lengths && length > 0) Lanes::each(int(a.width), [&](int f) { to[f] /= length; });
  Lanes::each(1, [&](int) {
    if (a.lengths) a.lengths[row] = (length + 0 * length) * scale;
    a.sizes[2 * row] = scale;
    a.sizes[2 * row + 1] = squared + 0 * squared;
  });
}

// The square of the length that `tol` allows, in the scaled units.
REGDEEP_DEVICE double squared_goal(const SparseCode& a, int64_t signal) {
  const double tol = a.tols ? a.tols[signal] : greater(a.tol, 0.0), scale = a.sizes[2 * signal];
  return a.relative ? tol * tol * a.sizes[2 * signal + 1] : tol / scale / scale;
}

// value(i) is that of atom members[i].
template <class T, class Lanes, class Index, class Value>
REGDEEP_DEVICE void write_code(const SparseCode& a, int64_t signal, const Index* members, int count,
                               Value value) {
  if (a.dense) {
    T* const code = static_cast<T*>(a.dense) + signal * a.real_atoms;
    Lanes::each(int(a.real_atoms), [&](int j) { code[j] = 0; });
    Lanes::each_scalar(count, [&](int i) { code[members[i]] = T(value(i)); });
    return;
  }
  const int64_t first = signal * a.compact.capacity;
  Lanes::each_scalar(count, [&](int i) {
    int rank = 0;
    REGDEEP_ROLLED for (int other = 0; other < count; ++other) rank += members[other] < members[i];
    a.compact.atoms[first + rank] = int(members[i]);
    static_cast<T*>(a.compact.values)[first + rank] = T(value(i));
  });
  Lanes::each(1, [&](int) { a.compact.counts[signal] = count; });
}

template <class T, class Lanes>
REGDEEP_DEVICE void write_nan(const SparseCode& a, int64_t signal) {
  constexpr T kNan = std::numeric_limits<T>::quiet_NaN();
  if (a.dense) {
    T* const code = static_cast<T*>(a.dense) + signal * a.real_atoms;
    return Lanes::each(int(a.real_atoms), [&](int j) { code[j] = kNan; });
  }
  Lanes::each(1, [&](int) {
    a.compact.counts[signal] = 1, a.compact.atoms[signal * a.compact.capacity] = 0;
    static_cast<T*>(a.compact.values)[signal * a.compact.capacity] = kNan;
  });
}

// Writes the outcome, and the code if there is one. A GPU raises its errors later, so a code that
// has failed is NaN, as is that of a signal that is not finite.
template <class T, class Lanes, class Index, class Value>
REGDEEP_DEVICE void conclude(const SparseCode& a, int64_t signal, Outcome outcome,
                             const Index* members, int count, Value value) {
  if (!a.strict && (outcome == kUnfinished || outcome == kShort)) outcome = kSolved;
  if (outcome == kSolved &&
      Lanes::any(count, [&](int i) { return std::abs(value(i)) > a.largest; })) {
    outcome = kOverflow;
  }
  const bool failed = outcome != kSolved && outcome < kDoubtful;
  if (failed || (a.sizes && std::isnan(a.sizes[2 * signal + 1]))) {
    write_nan<T, Lanes>(a, signal);
  } else if (outcome == kSolved) {
    write_code<T, Lanes>(a, signal, members, count, value);
  }
  Lanes::each(1, [&](int) {
    a.outcomes[signal] = outcome;
    if (failed && a.faults[outcome - 1].words) a.faults[outcome - 1].report();
  });
}

}  // namespace regdeep
