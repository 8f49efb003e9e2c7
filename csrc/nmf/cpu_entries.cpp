// Updates from a row's entries. Each vector lane is an entry, so the partner's rows that they name
// are first gathered into a tile, with a line for each atom.
#include <cmath>

#include "nmf/rows.h"

namespace regdeep::REGDEEP_ISA {
namespace {

// Within two units in the last place, and in half the time of a division.
template <class V>
REGDEEP_INLINE V quick_reciprocal(V v) {
#if defined(__AVX2__)
  if constexpr (sizeof(v[0]) == 4) {
#if defined(__AVX512F__)
    const V guess = _mm512_maskz_rcp14_ps(0xffff, v);
#else
    const V guess = _mm256_rcp_ps(v);
#endif
    return guess + guess * (1 - v * guess);
  }
#endif
  return 1 / v;
}

// Of positive normal numbers: v = 2^e f with f near 1, and log f = 2 atanh((f - 1) / (f + 1)).
template <class T>
REGDEEP_INLINE Vec<T> series_log(Vec<T> v) {
  using Words = Vec<Word<T>>;
  constexpr int kFraction = sizeof(T) == 4 ? 23 : 52, kTerms = sizeof(T) == 4 ? 5 : 11;
  const Word<T> one = bit_cast<Word<T>>(T(1)), root = bit_cast<Word<T>>(T(0.7071067811865476));
  const Words biased = (bit_cast<Words>(v) + (one - root)) >> kFraction;
  const Vec<T> f = bit_cast<Vec<T>>(bit_cast<Words>(v) + one - (biased << kFraction));
  const T shift = T(Word<T>(1) << kFraction);  // the last bits of this number count in ones
  const Vec<T> e =
      bit_cast<Vec<T>>(biased + bit_cast<Word<T>>(shift)) - (shift + (one >> kFraction));
  const Vec<T> t = (f - 1) / (f + 1);
  Vec<T> sum = {};
  REGDEEP_UNROLL for (int n = kTerms - 1; n >= 0; --n) sum = sum * (t * t) + T(2) / (2 * n + 1);
  return e * T(1 / kLog2E) + t * sum;
}

template <class T>
class EntryRow {
 public:
  using V = Vec<T>;

  EntryRow(const EntryUpdate& update, const PaddedRows<T>& partner, int64_t longest, Tasks& tasks)
      : update_(update),
        a_(update.factor),
        partner_(partner),
        tasks_(tasks),
        most_(ceil_div(longest, kLanes<T>) | 1),
        memory_((a_.atoms + 3) * most_ * kLanes<T>),
        values_(a_.atoms),
        x_(memory_.vectors()),
        model_(x_ + most_),
        inverse_(model_ + most_),
        tile_(inverse_ + most_) {}

  void solve(int64_t row) {
    read(row);
    for (int64_t sweep = 0; sweep < a_.sweeps; ++sweep) {
      if (sweep % 16 == 15) tasks_.check();
      predict();
      T moved = 0, largest = 0;
      for (int64_t atom = 0; atom < a_.atoms; ++atom) {
        if (n_ > 1024) tasks_.check();
        const T l1 = penalty_at<T>(a_.l1, a_.l1_stride, row, atom);
        const T l2 = penalty_at<T>(a_.l2, a_.l2_stride, row, atom);
        const T value = update_.kl ? step_kl(atom, l1, l2) : step_squares(atom, l1, l2);
        const T change = value - values_[atom];
        if (change != 0 && !a_.multiplicative) move(atom, change);
        values_[atom] = value;
        moved = greater(moved, std::abs(change)), largest = greater(largest, value);
      }
      if (moved <= T(update_.tol) * largest) break;
    }
    if (a_.losses) a_.losses[row] = loss();
    finish_factor(a_, values_.data(), row * a_.atoms, a_.atoms);
  }

 private:
  // An odd length keeps the lines in different sets of the cache.
  V* line(int64_t atom) const { return tile_ + atom * (n_ | 1); }

  void read(int64_t row) {
    const StoredMatrix& x = update_.x;
    const int64_t first = x.first(row), count = x.first(row + 1) - first;
    const bool has_tile = !x.sites && n_ > 0;  // dense rows all have the same
    n_ = ceil_div(count, kLanes<T>);
    if (n_) x_[n_ - 1] = V{};
    std::copy_n(static_cast<const T*>(x.values) + first, count, memory_.data());
    std::copy_n(static_cast<const T*>(a_.start) + row * a_.atoms, a_.atoms, values_.data());
    V top = {};
    for (int64_t i = 0; i < n_; ++i) top = greater(top, x_[i]);
    least_ = least_model(largest_lane(top));
    if (!has_tile) gather(x.sites ? x.sites + first : nullptr, count);
  }

  void gather(const int32_t* sites, int64_t count) {
    for (int64_t i = 0; i < n_; ++i) {
      const T* rows[kLanes<T>];
      for (int l = 0; l < kLanes<T>; ++l) {
        const int64_t entry = i * kLanes<T> + l;
        rows[l] = entry < count ? partner_[sites ? sites[entry] : entry] : nullptr;
      }
      for (int64_t atom = 0; atom < a_.atoms; atom += kLanes<T>) {
        V square[kLanes<T>];
        REGDEEP_UNROLL for (int l = 0; l < kLanes<T>; ++l) {
          square[l] = rows[l] ? load(rows[l] + atom) : V{};
        }
        transpose<T>(square);
        V* const to = line(atom) + i;
        const int64_t lines = a_.atoms - atom, stride = n_ | 1;
        REGDEEP_UNROLL for (int l = 0; l < kLanes<T>; ++l) {
          if (l < lines) to[l * stride] = square[l];
        }
      }
    }
  }

  // Each sweep starts from a fresh model, so that rounding does not add up.
  void predict() {
    std::fill_n(model_, n_, V{});
    for (int64_t atom = 0; atom < a_.atoms; ++atom) {
      if (values_[atom] != 0) add(atom, values_[atom]);
    }
    if (update_.kl) move(0, 0);
  }

  void add(int64_t atom, T amount) {
    const V* const h = line(atom);
    for (int64_t i = 0; i < n_; ++i) model_[i] += amount * h[i];
  }

  void move(int64_t atom, T change) {
    if (!update_.kl) return add(atom, change);
    const V *const h = line(atom), least = splat(least_);
    for (int64_t i = 0; i < n_; ++i) {
      const V model = greater(model_[i] + change * h[i], least);
      model_[i] = model, inverse_[i] = quick_reciprocal(model);
    }
  }

  T step_squares(int64_t atom, T l1, T l2) const {
    const V* const h = line(atom);
    V gradient = {}, curvature = {};
    for (int64_t i = 0; i < n_; ++i)
      gradient += (model_[i] - x_[i]) * h[i], curvature += h[i] * h[i];
    const T value = values_[atom];
    return parabola_step(value, lane_sum<T>(gradient) + l1 + l2 * value,
                         lane_sum<T>(curvature) + l2);
  }

  T total(int64_t atom) const {
    if (update_.totals) return static_cast<const T*>(update_.totals)[atom];
    V sum = {};
    for (int64_t i = 0; i < n_; ++i) sum += line(atom)[i];
    return lane_sum<T>(sum);
  }

  T step_kl(int64_t atom, T l1, T l2) const {
    const V* const h = line(atom);
    const T value = values_[atom], fall = total(atom) + l1 + l2 * value;
    V rise = {}, curvature = {}, steepest = {};
    for (int64_t i = 0; i < n_; ++i) {
      const V share = h[i] * inverse_[i], weighted = x_[i] * share;
      rise += weighted, curvature += weighted * share;
      steepest = greater(steepest, x_[i] > 0 ? share : V{});
    }
    const T sum = lane_sum<T>(rise);
    if (a_.multiplicative) return multiplicative_step(value, sum, fall, T(a_.least));
    if (value == 0 && sum <= fall) return 0;  // as most values do
    return kl_step(value, {sum, lane_sum<T>(curvature), largest_lane(steepest)}, fall, l2);
  }

  double loss() {
    if (a_.multiplicative || a_.sweeps == 0) predict();
    double sum = 0;
    for (int64_t first = 0; first < n_; first += 16) {
      V part = {};
      for (int64_t i = first; i < lesser(n_, first + 16); ++i) {
        const V x = x_[i], error = model_[i] - x;
        if (update_.kl) {
          part += x * (series_log<T>(greater(x * inverse_[i], splat(kNegligible<T>))) - 1);
        } else {
          part += T(0.5) * error * error;
        }
      }
      sum += lane_sum<T>(part);
    }
    if (update_.kl) {
      for (int64_t atom = 0; atom < a_.atoms; ++atom) sum += double(values_[atom]) * total(atom);
    }
    return sum;
  }

  static REGDEEP_INLINE T largest_lane(V v) {
    return fold_lanes<T>(v, [](auto a, auto b) { return a > b ? a : b; });
  }

  const EntryUpdate& update_;
  const FactorUpdate& a_;
  const PaddedRows<T>& partner_;
  Tasks& tasks_;
  const int64_t most_;
  Scratch<T> memory_, values_;
  V *const x_, *const model_, *const inverse_, *const tile_;
  int64_t n_ = 0;  // the vectors that the row's entries fill
  T least_ = 0;
};

}  // namespace

void update_by_entries(const EntryUpdate& update, const Context& context) {
  Tasks tasks(context);
  const StoredMatrix& x = update.x;
  int64_t longest = 0;
  for (int64_t row = 0; row < x.rows; ++row) {
    longest = greater(longest, x.first(row + 1) - x.first(row));
  }
  const int64_t atoms = update.factor.atoms;
  const RowRuns runs(x, 64,
                     4 * kFactorTask / (atoms * lesser<int64_t>(update.factor.sweeps + 1, 32)));
  visit_math(x.dtype, [&](auto t) {
    using T = decltype(t);
    const PaddedRows<T> partner(update.partner, x.columns, atoms);
    tasks.share(runs.count(), [&] {
      [[maybe_unused]] const FlushDenormals flush;
      EntryRow<T> solver(update, partner, longest, tasks);
      for (int64_t run; tasks.take(run);) {
        const int64_t end = runs.first_row(run + 1);
        for (int64_t row = runs.first_row(run); row < end; ++row) solver.solve(row);
      }
    });
  });
}

}  // namespace regdeep::REGDEEP_ISA
