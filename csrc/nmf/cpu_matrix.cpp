// The product of a sparse matrix and a factor, and the two conversions that come before a fit.
#include <numeric>

#include "nmf/rows.h"

namespace regdeep::REGDEEP_ISA {
namespace {

// The part of the partner that stays in the L2 cache while a run of long rows passes over it.
constexpr int64_t kPartnerBytes = 192 << 10;

// Adds the partner's rows, times the values, to kVectors vectors of `sums`.
template <class T, int kVectors>
void add_entries(const int32_t* sites, const T* values, int64_t count, const T* partner,
                 int64_t width, Vec<T>* sums) {
  constexpr int kChains = kVectors <= 2 ? 4 : 2;
  Vec<T> chains[kChains][kVectors] = {};
  const auto add = [&](int chain, int64_t i) {
    const T* const row = partner + sites[i] * width;
    REGDEEP_UNROLL for (int v = 0; v < kVectors; ++v) {
      chains[chain][v] += values[i] * load(row + v * kLanes<T>);
    }
  };
  int64_t i = 0;
  for (; i + kChains <= count; i += kChains) {
    REGDEEP_UNROLL for (int chain = 0; chain < kChains; ++chain) add(chain, i + chain);
  }
  for (; i < count; ++i) add(0, i);
  REGDEEP_UNROLL for (int v = 0; v < kVectors; ++v) {
    REGDEEP_UNROLL for (int chain = 0; chain < kChains; ++chain) sums[v] += chains[chain][v];
  }
}

template <class T>
void multiply_stored(const EntryProduct& a, Tasks& tasks) {
  static constexpr decltype(&add_entries<T, 1>) kAdd[] = {add_entries<T, 1>, add_entries<T, 2>,
                                                          add_entries<T, 3>, add_entries<T, 4>};
  const StoredMatrix& x = a.x;
  const PaddedRows<T> partner(a.partner, x.columns, a.atoms);
  const int64_t vectors = partner.width / kLanes<T>;
  int64_t span = greater<int64_t>(kPartnerBytes / (partner.width * sizeof(T)), 64);
  const int64_t spans = ceil_div(x.columns, span);
  const bool blocked = spans > 1 && x.count > 32 * spans * x.rows;
  if (!blocked) span = x.columns;
  constexpr int64_t kTogether = 64;
  const RowRuns runs(x, 8, blocked ? kTogether * x.count / x.rows : kFactorTask / vectors);
  tasks.share(runs.count(), [&] {
    [[maybe_unused]] const FlushDenormals flush;
    Scratch<T> sums(kTogether * partner.width);
    const int32_t* next[kTogether];
    const auto multiply = [&](int64_t first, int64_t rows) {
      std::fill_n(sums.vectors(), rows * vectors, Vec<T>{});
      for (int64_t r = 0; r < rows; ++r) next[r] = x.sites + x.starts[first + r];
      for (int64_t site = 0; site < x.columns; site += span) {
        if (blocked) tasks.check();
        for (int64_t r = 0; r < rows; ++r) {
          const int32_t *const begin = next[r], *const end = x.sites + x.starts[first + r + 1];
          next[r] = blocked ? std::lower_bound(begin, begin + lesser<int64_t>(end - begin, span),
                                               site + span)
                            : end;
          for (int64_t v = 0; v < vectors; v += 4) {
            kAdd[lesser<int64_t>(vectors - v, 4) - 1](
                begin, static_cast<const T*>(x.values) + (begin - x.sites), next[r] - begin,
                partner[0] + v * kLanes<T>, partner.width, sums.vectors() + r * vectors + v);
          }
        }
      }
      for (int64_t r = 0; r < rows; ++r) {
        std::copy_n(&sums[r * partner.width], a.atoms,
                    static_cast<T*>(a.result) + (first + r) * a.atoms);
      }
    };
    for (int64_t run; tasks.take(run);) {
      const int64_t end = runs.first_row(run + 1);
      for (int64_t row = runs.first_row(run); row < end; row += kTogether) {
        multiply(row, lesser(kTogether, end - row));
      }
    }
  });
}

template <class T>
void compress_row(const Compression& a, int64_t row) {
  const StoredMatrix& to = a.result;
  const int64_t columns = to.columns;
  const T* const dense = static_cast<const T*>(a.dense) + row * columns;
  const auto* const known =
      a.known ? reinterpret_cast<const uint8_t*>(a.known) + row * columns : nullptr;
  if (!to.sites) {
    int32_t count = 0;
    if (known) {
      for (int64_t j = 0; j < columns; ++j) count += known[j] != 0;
    } else {
      for (int64_t j = 0; j < columns; ++j) count += dense[j] != 0;
    }
    to.starts[row + 1] = count;
    return;
  }
  // Every value is written, and the place moves on only past those that are kept.
  for (int64_t j = 0, at = to.starts[row], end = to.starts[row + 1]; at < end && j < columns; ++j) {
    to.sites[at] = int32_t(j), static_cast<T*>(to.values)[at] = dense[j];
    at += known ? known[j] != 0 : dense[j] != 0;
  }
}

}  // namespace

void multiply_entries(const EntryProduct& a, const Context& context) {
  Tasks tasks(context);
  visit_math(a.x.dtype, [&](auto t) { multiply_stored<decltype(t)>(a, tasks); });
}

void compress_matrix(const Compression& a, const Context& context) {
  const StoredMatrix& to = a.result;
  const auto each = to.dtype == DType::kFloat64 ? compress_row<double> : compress_row<float>;
  Tasks(context).ranges(to.rows, ceil_div(4 * kFactorTask, to.columns),
                        [&](int64_t row, int64_t end) {
                          for (; row < end; ++row) each(a, row);
                        });
  if (to.sites) return;
  to.starts[0] = 0;
  std::partial_sum(to.starts, to.starts + to.rows + 1, to.starts);
}

void transpose_matrix(const Transposition& a, const Context& context) {
  Tasks tasks(context);
  const StoredMatrix &x = a.x, &to = a.result;
  // Place j + 1 holds the start of row j, and moves to its end as the row is filled.
  int64_t* const next = to.starts + 1;
  std::fill_n(to.starts, to.rows + 1, 0);
  for (int64_t i = 0; i < x.count; ++i) ++next[x.sites[i]];
  for (int64_t j = 0, start = 0; j < to.rows; ++j) start += std::exchange(next[j], start);
  visit_math(x.dtype, [&](auto t) {
    using T = decltype(t);
    for (int64_t row = 0; row < x.rows; ++row) {
      if (row % 64 == 0) tasks.check();
      for (int64_t i = x.starts[row], end = x.starts[row + 1]; i < end; ++i) {
        const int64_t at = next[x.sites[i]]++;
        to.sites[at] = int32_t(row), static_cast<T*>(to.values)[at] = static_cast<T*>(x.values)[i];
      }
    }
  });
}

}  // namespace regdeep::REGDEEP_ISA
