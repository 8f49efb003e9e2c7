// A matrix as lists of its entries that are not zero, and its product with a panel of weights.
//
// Training reads its batch in no other form, so its time and its memory traffic follow the units
// that are on.
#pragma once

#include <array>

#include "common/product.h"
#include "gibbs/bits.h"

namespace regdeep::REGDEEP_ISA {

template <class T>
class Lists {
 public:
  using V = Vec<T>;
  // A row's list is marked at every kMark columns.
  static constexpr int64_t kMark = 16, kMostTransposed = 1024;

  Lists(int64_t rows, int64_t width)
      : width_(width),
        marks_(ceil_div(width, kMark) + 1),
        stride_(width + kMark),
        bases_(rows),
        starts_(rows * marks_),
        columns_(rows * stride_),
        values_(rows * stride_) {}

  void find(int64_t row, const T* dense) {
    const int64_t base = row * stride_;
    uint32_t* start = &starts_[row * marks_];
    int64_t at = base, i = 0;
    for (; i + kMark <= width_; i += kMark) {
      *start++ = uint32_t(at - base);
      REGDEEP_UNROLL for (int j = 0; j < kMark; j += kLanes<T>) at = append(at, dense, i + j);
    }
    if (i < width_) *start++ = uint32_t(at - base);
    for (; i < width_; ++i) at = append_one(at, i, dense[i]);
    *start = uint32_t(at - base);
    bases_[row] = base;
  }

  // Takes a row from entries whose columns rise.
  void copy(int64_t row, const int64_t* columns, const T* values, int64_t count) {
    const int64_t base = bases_[row] = row * stride_, end = lesser(count, width_);
    for (int64_t mark = 0, at = base, e = 0; mark < marks_; ++mark) {
      starts_[row * marks_ + mark] = uint32_t(at - base);
      for (; e < end && columns[e] < (mark + 1) * kMark; ++e) {
        at = append_one(at, columns[e], values[e]);
      }
    }
  }

  // Asks for rows that another core has written, or with `ask` = claim, has read. Their lists are
  // too short for the CPU to foresee.
  template <void ask(const void*, int64_t) = prefetch>
  void fetch(int64_t begin, int64_t end) const {
    if (width_ > 4096) return;
    ask(&starts_[begin * marks_], (end - begin) * marks_ * sizeof(uint32_t));
    for (int64_t row = begin; row < end; ++row) {
      const int64_t count = starts_[(row + 1) * marks_ - 1];
      ask(&columns_[row * stride_], count * sizeof(uint32_t));
      ask(&values_[row * stride_], count * sizeof(T));
    }
  }

  // Calls visit(column, value) for a row's entries in columns [begin, end). Both are at marks, or
  // `end` is the width.
  template <class Visit>
  REGDEEP_INLINE void each(int64_t row, int64_t begin, int64_t end, Visit visit) const {
    for (int64_t at = place(row, begin), last = place(row, end); at < last; ++at) {
      visit(columns_[at], values_[at]);
    }
  }

  // Takes columns [begin, end) of the first `rows` rows of `from` as its rows, by a counting sort.
  void transpose(const Lists& from, int64_t rows, int64_t begin, int64_t end) {
    const int64_t count = end - begin;
    uint32_t next[kMostTransposed] = {};
    for (int64_t n = 0; n < rows; ++n) {
      from.each(n, begin, end, [&](int64_t i, T) { ++next[i - begin]; });
    }
    int64_t places[kMostTransposed];
    for (int64_t i = 0, at = 0; i < count; at += next[i++]) bases_[i] = places[i] = at;
    uint32_t* const columns = columns_.data();
    T* const values = values_.data();
    for (int64_t mark = 0; mark <= ceil_div(rows, kMark); ++mark) {
      for (int64_t i = 0; i < count; ++i)
        starts_[i * marks_ + mark] = uint32_t(places[i] - bases_[i]);
      for (int64_t n = mark * kMark; n < lesser((mark + 1) * kMark, rows); ++n) {
        from.each(n, begin, end, [&](int64_t i, T value) {
          const int64_t at = places[i - begin]++;
          columns[at] = uint32_t(n), values[at] = value;
        });
      }
    }
  }

  // A block of a panel's rows that fits the L2 cache.
  static constexpr int64_t kFar = 256 * 1024 / (Panels<T>::kVectors * sizeof(V));

  // How many of a panel's `inputs` rows `multiply` should take at a time for rows [begin, end). A
  // block that fits the L1 cache is read faster, but each piece of a list costs a missed branch.
  int64_t block(int64_t begin, int64_t end, int64_t inputs) const {
    constexpr int64_t kNear = kFar / 10 / kMark * kMark;
    int64_t entries = 0;
    for (int64_t row = begin; row < end; ++row) entries += place(row, inputs) - bases_[row];
    return entries * kNear >= 12 * (end - begin) * inputs && entries >= 4 * inputs ? kNear : kFar;
  }

  // Adds `scale` times the product of rows [begin, end) with a panel's first `inputs` rows to
  // `sums`, which starts at row `begin`. Only `block` decides the order of the additions.
  void multiply(int64_t begin, int64_t end, const Panels<T>& panels, int64_t panel, int64_t inputs,
                int64_t block, T scale, T* sums, int64_t stride) const {
    panels.visit_width(panel, [&](auto wide) {
      multiply<wide()>(begin, end, panels.row(panel, 0), inputs, block, scale, sums, stride);
    });
  }

 private:
  REGDEEP_INLINE int64_t place(int64_t row, uint64_t column) const {
    return bases_[row] + starts_[row * marks_ + (column + kMark - 1) / kMark];
  }

  template <int kWide>
  __attribute__((noinline)) void multiply(int64_t begin, int64_t end, const T* panel,
                                          int64_t inputs, int64_t block, T scale, T* sums,
                                          int64_t stride) const {
    constexpr int64_t kRow = kWide * kLanes<T>;
    const uint32_t* const columns = columns_.data();
    const T* const values = values_.data();
    for (int64_t first = 0; first < inputs; first += block) {
      const int64_t last = lesser(first + block, inputs);
      // Each row fetches a share of the next large block, if there are enough of them to use it.
      const int64_t share = ceil_div(lesser(block, inputs - last), end - begin);
      const int64_t ahead = block == kFar && share <= 16 ? share * kRow : 0;
      for (int64_t row = begin; row < end; ++row) {
        prefetch(panel + last * kRow + (row - begin) * ahead, ahead * sizeof(T));
        int64_t at = place(row, first);
        const int64_t stop = place(row, last);
        if (at == stop) continue;
        T* const to = sums + (row - begin) * stride;
        if (2 * (stop - at) > last - first && row + kTogether <= end) {
          const T* together[kTogether] = {values + at};
          int alike = 1;
          for (; alike < kTogether; ++alike) {
            const int64_t own = place(row + alike, first);
            if (place(row + alike, last) - own != stop - at) break;
            if (!std::equal(columns + at, columns + stop, columns + own)) break;
            together[alike] = values + own;
          }
          if (alike == kTogether) {
            multiply_together<kWide>(columns + at, together, stop - at, panel, scale, to, stride);
            row += kTogether - 1;
            continue;
          }
        }
        V sum[kWide] = {};
        for (; at < stop; ++at) {
          const T *const weights = panel + columns[at] * kRow, value = values[at];
          REGDEEP_UNROLL for (int k = 0; k < kWide; ++k) {
            sum[k] += load(weights + k * kLanes<T>) * value;
          }
        }
        REGDEEP_UNROLL for (int k = 0; k < kWide; ++k) {
          store(to + k * kLanes<T>, load(to + k * kLanes<T>) + sum[k] * scale);
        }
      }
    }
  }

  // Rows with the same columns, as dense data has, share each load of the weights. The additions
  // are those of each row alone.
  static constexpr int kTogether = 3;
  template <int kWide>
  static __attribute__((noinline)) void multiply_together(const uint32_t* columns,
                                                          const T* const* values, int64_t count,
                                                          const T* panel, T scale, T* sums,
                                                          int64_t stride) {
    constexpr int kStrip = kWide <= kRegisters / 4 ? kWide : kWide % 2 ? 1 : kWide / 2;
    for (int column = 0; column < kWide * kLanes<T>; column += kStrip * kLanes<T>) {
      V sum[kTogether][kStrip] = {};
      for (int64_t e = 0; e < count; ++e) {
        const T* const weights = panel + int64_t(columns[e]) * kWide * kLanes<T> + column;
        REGDEEP_UNROLL for (int k = 0; k < kStrip; ++k) {
          const V weight = load(weights + k * kLanes<T>);
          REGDEEP_UNROLL for (int r = 0; r < kTogether; ++r) sum[r][k] += weight * values[r][e];
        }
      }
      REGDEEP_UNROLL for (int r = 0; r < kTogether; ++r) {
        REGDEEP_UNROLL for (int k = 0; k < kStrip; ++k) {
          T* const to = sums + r * stride + column + k * kLanes<T>;
          store(to, load(to) + sum[r][k] * scale);
        }
      }
    }
  }

  REGDEEP_INLINE int64_t append_one(int64_t at, int64_t column, T value) {
    columns_[at] = uint32_t(column), values_[at] = value;
    return at + (value != 0);
  }

  // Appends the vector at column `first`. It may write a whole vector, which the stride allows for.
  REGDEEP_INLINE int64_t append(int64_t at, const T* dense, int64_t first) {
#if defined(__AVX512F__)
    if constexpr (sizeof(T) == 4) {
      constexpr Vec<uint32_t> kLane = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
      const V v = load(dense + first);
      const __mmask16 on = _mm512_cmp_ps_mask(v, V{}, _CMP_NEQ_UQ);
      // A zeroing compress waits for its register's last value on Zen 4, so these merge.
      const __m512i places = __m512i(kLane + uint32_t(first));
      store(&columns_[at], Vec<uint32_t>(_mm512_mask_compress_epi32(places, on, places)));
      store(&values_[at], V(_mm512_mask_compress_ps(v, on, v)));
      return at + __builtin_popcount(on);
    }
#elif defined(__AVX2__)
    if constexpr (sizeof(T) == 4) {
      static constexpr auto kLanesOn = [] {  // a byte for each bit that is set in the index
        std::array<uint64_t, 256> lanes = {};
        for (int on = 0; on < 256; ++on) {
          for (int l = 7; l >= 0; --l) lanes[on] = on >> l & 1 ? lanes[on] << 8 | l : lanes[on];
        }
        return lanes;
      }();
      const V v = load(dense + first);
      const int on = _mm256_movemask_ps(__m256(v != 0));
      const __m256i lanes = _mm256_cvtepu8_epi32(_mm_cvtsi64_si128(kLanesOn[on]));
      store(&columns_[at], Vec<uint32_t>(lanes) + uint32_t(first));
      store(&values_[at], V(_mm256_permutevar8x32_ps(v, lanes)));
      return at + __builtin_popcount(on);
    }
#endif
    for (int l = 0; l < kLanes<T>; ++l) at = append_one(at, first + l, dense[first + l]);
    return at;
  }

  const int64_t width_, marks_, stride_;
  Scratch<int64_t> bases_;  // where each row starts in the last two
  Zeros<uint32_t> starts_;  // (rows, marks): the entries before each mark
  Scratch<uint32_t> columns_;
  Scratch<T> values_;
};

}  // namespace regdeep::REGDEEP_ISA
